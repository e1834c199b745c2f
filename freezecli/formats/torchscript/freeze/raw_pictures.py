"""Put --preprocess before a TorchScript method."""

import torch

from freezecli.base.errors import UnsupportedError
from freezecli.core.raw_pictures import WHITE, RawPicture
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript.freeze.methods import Method

# Floats from 0 to 1, as the source took them, would pass for black pictures.
NORMALIZE = """
def normalize(raw: Tensor, mean: Tensor, std: Tensor):
    if raw.dtype != {raw_dtype}:
        raise Exception("the picture must be {raw_dtype}")
    pixels = raw.float().permute({axes}).contiguous()
    return ((pixels / {white} - mean) / std).to({dtype})
"""


def take_raw(method: Method, picture: RawPicture, device: torch.device) -> None:
    graph = method.graph
    names = [argument.name for argument in method.original.schema.arguments]
    if picture.name not in names:
        hint = "Write it with `convert` or `export-onnx`."
        raise UnsupportedError(
            f"a TorchScript file cannot preprocess '{picture.name}', which is part of an input", hint
        )
    raw = list(graph.inputs())[names.index(picture.name)]
    readers = [(use.user, use.offset) for use in raw.uses()]
    code = NORMALIZE.format(raw_dtype=picture.raw_dtype, axes=picture.raw_axes, white=WHITE, dtype=picture.dtype)
    with graph.insert_point_guard(next(iter(graph.nodes()), graph.return_node())):
        constants = [graph.insertConstant(tensor.to(device)) for tensor in (picture.mean, picture.std)]
        [normalized] = graph.insertGraph(_torch.compile_graph(code), [raw, *constants])
    for node, offset in readers:
        node.replaceInput(offset, normalized)
