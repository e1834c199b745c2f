"""An Editor over a program, with the bodies of its branches and loops."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import Schema, schema_of
from freezecli.formats.exported.conditions.input_types import Dtypes, require_rank
from freezecli.formats.exported.graph.aliasing import Aliases
from freezecli.formats.exported.graph.inference import Inference
from freezecli.formats.exported.graph.nesting import callers_in, handed_to, in_running_order, outermost, place_in_root
from freezecli.formats.exported.graph.nodes import (
    INPUT_NAME,
    arguments_of,
    fetch,
    insert_call,
    is_getitem,
    module_path,
    nodes_in,
    replace,
    set_argument,
)
from freezecli.formats.exported.graph.weights import (
    add_constant,
    constant_value,
    remove_weight,
    store,
    weight_of,
    weights_of,
)
from freezecli.formats.exported.passes.removal import remove_dead_code
from freezecli.formats.exported.safeguards import Assertions
from freezecli.passes.editor import Editor, Varies

SIZE_READERS = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)


class ProgramEditor(Editor):
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._graph = module.graph
        self._inference = Inference(module.meta["fake_mode"])
        self._dtypes = Dtypes(module)
        consuming, self._written = set(filter(self.consumes, self.calls())), set[fx.Node]()
        for each in [module.graph, *callers_in(module.graph)]:
            self._written.update(filter(Aliases(each, as_pure=consuming).writers, each.nodes))
        # By the id of each new constant's tensor: its node, and the node that it stands in for.
        self._constants: dict[int, tuple[fx.Node, fx.Node, torch.Tensor]] = {}

    def calls(self) -> list[fx.Node]:
        return [node for node in in_running_order(self._graph) if schema_of(node.target) and _is_tensor(node)]

    def schema(self, call: fx.Node) -> Schema | None:
        return schema_of(call.target)

    def operands(self, call: fx.Node) -> dict[str, list[fx.Node]]:
        found = {name: list(filter(_is_tensor, nodes_in(value))) for name, value in arguments_of(call).items()}
        return {name: values for name, values in found.items() if values}

    def settings(self, call: fx.Node) -> dict[str, Any]:
        return {name: Varies if nodes_in(value) else value for name, value in arguments_of(call).items()}

    def result(self, call: fx.Node) -> fx.Node:
        return call

    def producer(self, value: fx.Node) -> fx.Node | None:
        return value if value.op == "call_function" else None

    def origin(self, value: fx.Node) -> fx.Node | None:
        return self.producer(value.all_input_nodes[0] if is_getitem(value) else value)

    def readers(self, value: fx.Node) -> list[fx.Node]:
        users = (user for user in value.users if user.target not in SIZE_READERS)
        return [user for user in users for each in nodes_in((user.args, user.kwargs)) if each is value]

    def is_measured(self, value: fx.Node) -> bool:
        return any(user.target in SIZE_READERS for user in value.users)

    def constant(self, value: fx.Node) -> torch.Tensor | None:
        return constant_value(self._module, value)

    def dtype(self, value: fx.Node) -> torch.dtype:
        dtype: torch.dtype = value.meta["val"].dtype
        return dtype

    def rank(self, value: fx.Node) -> int:
        return int(value.meta["val"].dim())

    def rely_on_dtype(self, call: fx.Node, operands: Sequence[fx.Node]) -> None:
        # The layers take one dtype for all operands, so the source rejects any other than that of a certain one.
        if not any(map(self._dtypes.is_certain, operands)):
            for operand in operands:
                self._dtypes.require(operand, call)

    def rely_on_rank(self, value: fx.Node) -> None:
        require_rank(self._module, value)

    def is_written(self, value: fx.Node) -> bool:
        return value in self._written

    def region(self, call: fx.Node) -> Hashable:
        return call.meta.get("function") or ()

    def module_of(self, call: fx.Node) -> str:
        return module_path(call)

    def insert(self, beside: fx.Node, operator: str, *arguments: Any, after: bool = False) -> fx.Node:
        namespace, _, name = operator.partition("::")
        name, _, overload = name.partition(".")
        target = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
        with (beside.graph.inserting_after if after else beside.graph.inserting_before)(beside):
            node = insert_call(beside, target, arguments, None)
        node.meta["function"] = beside.meta.get("function", ())
        self._retype(node)
        return node

    def insert_constant(self, before: fx.Node, tensor: torch.Tensor, instead_of: fx.Node) -> fx.Node:
        if id(tensor) not in self._constants:
            old = weight_of(self._module, instead_of)
            assert old is not None
            with self._graph.inserting_before(place_in_root(self._module, before)):
                node = add_constant(self._module, old.name, tensor, named=old.named)
            self._constants[id(tensor)] = node, outermost(self._module, instead_of), tensor
        return handed_to(self._module, before.graph, self._constants[id(tensor)][0])

    def narrow_mask(self, before: fx.Node, mask: fx.Node, dtype: torch.dtype) -> fx.Node:
        if not self.dtype(mask).is_floating_point:
            return mask
        largest = min(torch.finfo(each).max for each in (dtype, self.dtype(mask)))
        limited = self.insert(before, "aten::clamp", mask, -largest, largest)
        chosen = self.insert(before, "aten::where.self", self.insert(before, "aten::isinf", mask), mask, limited)
        return self.insert(before, "aten::to.dtype", chosen, dtype)

    def update(self, call: fx.Node, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            set_argument(call, name, value[0] if isinstance(arguments_of(call)[name], fx.Node) else value)
        self._retype(call)

    def redirect(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new and user.target not in SIZE_READERS)
        if old in self._written:
            self._written.add(new)

    def replace(self, call: fx.Node, value: fx.Node) -> None:
        if call in self._written:
            self._written.add(value)
        replace(call, value)

    def require_finite(self, before: fx.Node, value: fx.Node, text: str) -> None:
        assertions = Assertions(self._module.meta["fake_mode"], before)
        assertions.require_false(assertions.is_not_finite(value), text)

    def input_name(self, value: fx.Node) -> str | None:
        if value.op != "placeholder" or value.graph is not self._graph:
            return None
        return str(value.meta.get(INPUT_NAME, value.name))

    def finish(self) -> None:
        """A new constant takes over the name of the one that it stands in for, if nothing reads that any more."""
        retired = {old.target: weights_of(self._module)[str(old.target)] for _, old, _ in self._constants.values()}
        remove_dead_code(self._module)
        weights = weights_of(self._module)
        for node, old, _ in self._constants.values():
            if node.users and old.target not in weights:
                tensor = fetch(self._module, node.target)
                remove_weight(self._module, str(node.target))
                weights[str(old.target)] = retired[old.target]
                node.target = old.target
                store(self._module, str(old.target), tensor)

    def _retype(self, node: fx.Node) -> None:
        node.meta["val"] = self._inference.result_of(node)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)
