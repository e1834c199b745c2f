"""Read --input and --input-file, and hold them against what the model's file records."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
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
    values = _read_values(path)
    if not isinstance(values, dict):
        if len(values) > len(arguments):
            hint = f"Its inputs: {', '.join(each.name for each in arguments) or 'none'}."
            raise UsageError(f"{path} holds {len(values)} inputs without names, which is more than the model has", hint)
        values = {argument.name: value for argument, value in zip(arguments, values, strict=False)}
    leaves = (leaf for name, value in values.items() for leaf in _leaves(str(name), value))
    return {name: _as_argument(name, value, argument_named(name, arguments, str(path))) for name, value in leaves}


def _read_values(path: Path) -> dict[str, Any] | list[Any]:
    """By name, or by position."""
    entries = [each.filename for each in checked_entries(path)] if zipfile.is_zipfile(path) else []
    try:
        if any(name.endswith("/data.pkl") for name in entries):
            saved = torch.load(path, map_location="cpu", weights_only=True)
        else:
            with path.open("rb") as file:
                saved = numpy.load(file)
                saved = dict(saved) if entries else saved
    except (*DAMAGE, pickle.UnpicklingError) as error:
        hint = 'Write it with numpy.savez("inputs.npz", NAME=array, ...), numpy.save, or torch.save of tensors.'
        raise UsageError(f"cannot read the input file {path}: {cause_of(error)}", hint) from error
    if not isinstance(saved, Mapping):
        return list(saved) if isinstance(saved, list | tuple) else [saved]
    unnamed = [f"arr_{index}" for index in range(len(saved))]
    return [saved[name] for name in unnamed] if saved and saved.keys() == set(unnamed) else dict(saved)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}", part)
    elif value is not None:
        yield name, value


def _as_argument(name: str, value: Any, argument: Argument) -> Any:
    value = value.detach() if isinstance(value, torch.Tensor) else numpy.asarray(value)
    if argument.kind not in ("tensor", "nested"):
        text = str(value.item()) if value.ndim == 0 else f"an array of shape {tuple(value.shape)}"
        return _scalar(name, text, argument)
    if isinstance(value, torch.Tensor):
        return value.contiguous()
    try:
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    except TypeError as error:
        raise UsageError(f"input '{name}' holds {value.dtype} values", "The model wants a tensor there.") from error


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
