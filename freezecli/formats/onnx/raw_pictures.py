"""Put --preprocess before an ONNX graph."""

import numpy
import onnx_ir as ir

from freezecli.core.raw_pictures import WHITE, RawPicture
from freezecli.formats.onnx.passes.editing import Edit


def take_raw(model: ir.Model, name: str, picture: RawPicture) -> None:
    """`name` is the input's in the graph."""
    graph = model.graph
    position = [value.name for value in graph.inputs].index(name)
    old = graph.inputs[position]
    assert old.dtype is not None
    shape = None if old.shape is None else ir.Shape([old.shape[axis] for axis in picture.model_axes])
    raw = ir.val(name, ir.DataType.UINT8 if picture.spec.is_uint8 else ir.DataType.FLOAT, shape)
    graph.inputs[position] = raw
    edit = Edit(model, graph[0])
    value = raw
    if picture.spec.is_uint8:
        value = edit.add("Cast", value, dtype=ir.DataType.FLOAT, to=ir.DataType.FLOAT)
    if picture.spec.is_channels_last:
        value = edit.add("Transpose", value, perm=picture.raw_axes)
    value = edit.add("Div", value, numpy.array(WHITE, numpy.float32))
    if picture.mean.any():
        value = edit.add("Sub", value, picture.mean.numpy())
    if (picture.std != 1).any():
        value = edit.add("Div", value, picture.std.numpy())
    if old.dtype != ir.DataType.FLOAT:
        value = edit.add("Cast", value, dtype=old.dtype, to=old.dtype)
    value.shape = old.shape
    old.replace_all_uses_with(value, replace_graph_outputs=True)
