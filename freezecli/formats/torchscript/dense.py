"""Undo `torch.utils.mkldnn.to_mkldnn`, whose tensors have no memory that passes could read."""

from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Graph, Node, Value
from freezecli.formats.torchscript.loading import Loaded, modules_in

KINDS = ("aten::to_mkldnn", "aten::mkldnn_linear", "aten::mkldnn_convolution")


def make_dense(loaded: Loaded) -> None:
    for module in modules_in(loaded.module):
        for name, tensor in _torch.mkldnn_buffers(module).items():
            module.setattr(name, tensor.detach().to_dense())
    for function in loaded.functions.values():
        for node in [each for kind in KINDS for each in function.graph.findAllNodes(kind)]:
            with function.graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(_dense_form(function.graph, node))
            node.destroy()


def _dense_form(graph: Graph, node: Node) -> Value:
    operands = list(node.inputs())
    if node.kind() == "aten::to_mkldnn":
        return operands[0]
    if node.kind() == "aten::mkldnn_linear":
        return graph.insert("aten::linear", operands)
    x, weight, bias, padding, stride, dilation, groups = operands
    # The output padding counts only when a convolution is transposed.
    settings = [stride, padding, dilation, graph.insertConstant(False), graph.insertConstant([0]), groups]
    return graph.insert("aten::convolution", [x, weight, bias, *settings])
