"""Where a method turns gradients off and on. Moving work across such a place would change its gradient."""

from freezecli.formats.torchscript._torch import Graph, Node

# A `with` block may be `no_grad`.
SWITCHES = ("aten::set_grad_enabled", "prim::Enter", "prim::Exit")


class GradMode:
    def __init__(self, graph: Graph) -> None:
        self._switches = [node for kind in SWITCHES for node in graph.findAllNodes(kind)]

    def stretch_of(self, node: Node) -> int:
        """Equal for nodes with no switch between them."""
        return sum(switch.isBefore(node) for switch in self._switches)
