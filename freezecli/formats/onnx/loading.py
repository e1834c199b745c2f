"""Load an ONNX file, whose external weights must lie in its own folder."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy
import onnx
import onnx_ir as ir
import torch

from freezecli.base.archives import FETCH_AGAIN
from freezecli.base.errors import UsageError, cause_of

# Types and shapes hold no tensors, and there are many of them.
WITHOUT_TENSORS = (onnx.ValueInfoProto, onnx.StringStringEntryProto)


def load_model(path: Path) -> tuple[ir.Model, list[Path]]:
    """The model, and the files that hold its external weights."""
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
        if not proto.HasField("graph") or not proto.opset_import:
            raise ValueError("it has no graph or no opset")
        ends: dict[str, int] = {}
        for tensor in _external_tensors(proto):
            for location in [entry.value for entry in tensor.external_data if entry.key == "location"] or [""]:
                end = sum(int(entry.value) for entry in tensor.external_data if entry.key in ("offset", "length"))
                ends[location] = max(ends.get(location, 0), end)
        files = [_weights_file(path, location, end) for location, end in sorted(ends.items())]
        folder = _follow_links(proto, path, files)
        model = ir.serde.deserialize_model(proto)
    except UsageError:
        raise
    except Exception as error:  # protobuf's and onnx-ir's errors for a damaged file share no class
        raise UsageError(f"{path} is truncated or damaged: {cause_of(error)}", FETCH_AGAIN) from error
    ir.external_data.set_base_dir(model.graph, folder)
    return model, files


def _follow_links(proto: onnx.ModelProto, path: Path, files: list[Path]) -> Path:
    """In a hub's cache the model and its weights are links into one folder. Returns the folder to read from."""
    if not any(each.is_symlink() for each in files):
        return path.parent
    folder = path.resolve().parent
    for tensor in _external_tensors(proto):
        for entry in (each for each in tensor.external_data if each.key == "location"):
            entry.value = (path.parent / entry.value).resolve().relative_to(folder).as_posix()
    return folder


def _external_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Wherever they are: weights, attributes, sparse tensors, and the graphs and functions inside."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
    elif not isinstance(message, WITHOUT_TENSORS):
        for field, value in message.ListFields():
            if field.message_type is None:
                continue
            parts = [value] if hasattr(value, "ListFields") else value
            for part in parts:
                yield from _external_tensors(part)


def _weights_file(model: Path, location: str, needed_bytes: int) -> Path:
    path, spelling = model.parent / location, PureWindowsPath(location)
    if spelling.anchor or ".." in spelling.parts or not path.resolve().is_relative_to(model.resolve().parent):
        hint = "Only files in the model's own folder are read. Save the model again with its weights beside it."
        raise UsageError(f"{model} takes weights from {location!r}, which lies outside its folder", hint)
    if not path.is_file():
        raise UsageError(f"{model} needs its weights file {path}", "Put that in the model's folder.")
    if path.stat().st_size < needed_bytes:
        raise UsageError(f"{path}, which holds the weights of {model}, is truncated", FETCH_AGAIN)
    return path


def as_torch(tensor: ir.TensorProtocol) -> torch.Tensor:
    """Types that numpy itself lacks, such as bfloat16, are widened."""
    array = tensor.numpy()
    return torch.from_numpy(array if array.dtype.isbuiltin == 1 else array.astype(numpy.float32))
