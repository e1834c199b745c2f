"""Store weights as their layers read them."""

import onnx_ir as ir
from onnx_ir.tensor_adapters import TorchTensor

from freezecli.formats.onnx.passes.editing import Edit, remove_if_unread, twins
from freezecli.formats.onnx.passes.reading import fixed_tensor, operand, permutation
from freezecli.formats.onnx.tensors import StreamedTensor


def transpose_weights(model: ir.Model) -> int:
    """MatMul(x, Transpose(W))    ->    MatMul(x, W'), which quantizers and other runtimes know as a layer

    1. Every reader of the weight transposes it alike. A tied embedding is read both ways, and stays as it is.
    2. So does the weight at the same place in each other call of a function.
    3. The weight keeps its name, and is transposed only as it is written.
    """
    groups = [{operand(node) for node in group} for group in twins(model.graph) if group[0].op_type == "Transpose"]
    chosen = {weight for group in groups for weight in group if _is_only_read_transposed(weight)}
    while mixed := [group for group in groups if group & chosen and group - chosen]:
        chosen.difference_update(*mixed)
    changed = 0
    for weight in [each for each in model.graph.initializers.values() if each in chosen]:
        readers = weight.consumers()
        assert weight.const_value is not None
        weight.const_value = _lazily_transposed(weight.const_value, permutation(readers[0]) or [])
        weight.shape = ir.Shape(weight.const_value.shape.numpy())
        for node in readers:
            Edit(model, node).replace(node.outputs[0], weight)
        remove_if_unread(readers)
        changed += len(readers)
    return changed


def _is_only_read_transposed(weight: ir.Value) -> bool:
    if not weight.is_initializer() or weight.is_graph_output() or fixed_tensor(weight) is None:
        return False
    readers = weight.consumers()
    if any(reader.op_type != "Transpose" or reader.domain for reader in readers):
        return False
    return all(permutation(reader) == permutation(readers[0]) for reader in readers) and bool(permutation(readers[0]))


def _lazily_transposed(tensor: ir.TensorProtocol, order: list[int]) -> ir.TensorProtocol:
    if isinstance(tensor, TorchTensor):
        return StreamedTensor(tensor.raw.permute(order), name=tensor.name)
    shape = ir.Shape([tensor.shape.numpy()[axis] for axis in order])
    return ir.LazyTensor(
        lambda: ir.Tensor(tensor.numpy().transpose(order), tensor.dtype), tensor.dtype, shape, name=tensor.name
    )
