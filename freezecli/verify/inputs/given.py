"""Read --input and --input-file, and hold them against what the model's file records."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import sympy
import torch

from freezecli.base.archives import DAMAGE, checked_entries
from freezecli.base.errors import UsageError, cause_of
from freezecli.base.names import did_you_mean
from freezecli.core.model import Argument, FreeAxes, Hints, Sample
from freezecli.recipe.input_spec import ScalarSpec, TensorSpec
from freezecli.verify.inputs.samples import belongs_to, check_size, describe, dtype_name, generate, resized

BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def argument_named(name: str, arguments: Sequence[Argument], where: str) -> Argument:
    for argument in arguments:
        if belongs_to(name, argument):
            return argument
    names = list(dict.fromkeys(argument.name for argument in arguments))
    hint = f"{did_you_mean(name, names)}Its inputs: {', '.join(names) or 'none'}."
    raise UsageError(f"the model has no input '{name}' (given by {where})", hint)


def read_input_file(path: Path, arguments: Sequence[Argument]) -> Sample:
    if zipfile.is_zipfile(path):
        checked_entries(path)
    try:
        with path.open("rb") as file, numpy.lib.npyio.NpzFile(file) as archive:
            arrays = {name: numpy.asarray(archive[name]) for name in archive.files}
    except DAMAGE as error:
        hint = 'Write it with numpy.savez("inputs.npz", NAME=array, ...), one array per argument.'
        raise UsageError(f"cannot read the input file {path}: {cause_of(error)}", hint) from error
    return {
        name: _from_array(name, array, argument_named(name, arguments, str(path))) for name, array in arrays.items()
    }


def _from_array(name: str, array: numpy.ndarray[Any, Any], argument: Argument) -> Any:
    if argument.kind not in ("tensor", "nested"):
        return _scalar(name, str(array.item()) if array.ndim == 0 else f"an array of shape {array.shape}", argument)
    try:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except TypeError as error:
        raise UsageError(f"input '{name}' holds {array.dtype} values", "The model wants a tensor there.") from error


def _scalar(name: str, text: str, argument: Argument) -> Any:
    try:
        if argument.kind == "bool":
            return BOOLEANS[text.lower()]
        if argument.kind == "str":
            return text
        if argument.kind == "int":
            return int(text)
        number = float(text) if argument.kind == "float" or not text.lstrip("+-").isdigit() else int(text)
    except (KeyError, ValueError) as error:
        raise UsageError(f"input '{name}' is {text}", f"The model wants one {argument.kind} there.") from error
    return torch.tensor(number, dtype=argument.dtype) if argument.kind == "tensor" else number


def value_for(spec: TensorSpec | ScalarSpec, argument: Argument, hints: Hints) -> tuple[Any, bool]:
    """The value that a spec stands for, and whether it was made up."""
    if isinstance(spec, ScalarSpec):
        return _scalar(spec.name, spec.text, argument), False
    if argument.kind not in ("tensor", "nested"):
        raise UsageError(f"input '{spec.name}' is one {argument.kind}, not a tensor", f"Write {spec.name}=VALUE.")
    example = hints.sample.get(spec.name)
    dtype = getattr(torch, spec.dtype) if spec.dtype else _likely_dtype(spec.name, argument, hints)
    check_size(spec.name, spec.sizes, dtype)
    if isinstance(example, torch.Tensor) and example.dim() == len(spec.sizes) and example.dtype == dtype:
        return resized(spec.name, example, dict(enumerate(spec.sizes))), False
    return generate(spec.name, spec.sizes, dtype), True


def _likely_dtype(name: str, argument: Argument, hints: Hints) -> torch.dtype:
    return argument.dtype or next((dtype for _, dtype in hints.candidates.get(name, [])), torch.float32)


def check_agrees(spec: TensorSpec, value: Any, path: Path) -> None:
    """An input file's array must fit the spec that names its free axes."""
    fits = (
        isinstance(value, torch.Tensor)
        and value.dim() == len(spec.sizes)
        and all(axis in spec.free_axes or size == value.shape[axis] for axis, size in enumerate(spec.sizes))
        and spec.dtype in (None, dtype_name(value.dtype))
    )
    if not fits:
        found = describe({spec.name: value}, {})[0]
        raise UsageError(f"{path} holds {found}, which does not fit --input for '{spec.name}'", "Make them agree.")


def check_against_file(sample: Sample, arguments: Sequence[Argument]) -> None:
    for argument in arguments:
        value = sample.get(argument.name)
        if argument.shape is None or not isinstance(value, torch.Tensor):
            continue
        fits = value.dim() == len(argument.shape) and all(
            size == wanted for size, wanted in zip(value.shape, argument.shape, strict=True) if isinstance(wanted, int)
        )
        if not fits or argument.dtype not in (None, value.dtype):
            raise UsageError(
                f"input {describe({argument.name: value}, {})[0]} does not fit the model",
                f"For '{argument.name}' the model wants {wanted_by(argument)}.",
            )


def wanted_by(argument: Argument) -> str:
    if argument.shape is None or argument.dtype is None:
        return argument.kind
    return f"{dtype_name(argument.dtype)} of shape [{', '.join(map(str, argument.shape))}]"


def check_named_sizes(sample: Sample, free_axes: FreeAxes) -> None:
    """One name is one size."""
    sizes: dict[sympy.Expr, tuple[str, int]] = {}
    for name, axes in free_axes.items():
        for axis, symbol in axes.items() if name in sample else ():
            size = sample[name].shape[axis]
            other, other_size = sizes.setdefault(symbol, (name, size))
            if size != other_size:
                message = f"axis '{symbol}' is {other_size} in input '{other}' but {size} in input '{name}'"
                raise UsageError(message, "Axes of one name have one size.")
