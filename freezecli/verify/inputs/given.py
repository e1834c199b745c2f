"""Read --input and --input-file, and hold them against what the model's file records."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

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
        names = [argument.name for argument in arguments]
        if len(values) > len(names):
            hint = f"Its inputs: {', '.join(names) or 'none'}."
            raise UsageError(f"{path} holds {len(values)} inputs without names, which is more than the model has", hint)
        values = dict(zip(names, values, strict=False))
    sample = {}
    for key, value in values.items():
        for name, leaf in _leaves(str(key), value):
            sample[name] = _as_argument(name, leaf, argument_named(name, arguments, str(path)))
    return sample


def _read_values(path: Path) -> dict[str, object] | list[object]:
    """The values in a file, by name or by position."""
    saved = _load(path)
    if isinstance(saved, list | tuple):
        return list(saved)
    if not isinstance(saved, Mapping):
        return [saved]
    # What numpy.savez calls arrays that it was given without names.
    default_names = [f"arr_{index}" for index in range(len(saved))]
    if saved and saved.keys() == set(default_names):
        return [saved[name] for name in default_names]
    return dict(saved)


def _load(path: Path) -> object:
    """What torch.save, numpy.save or numpy.savez wrote."""
    entries = []
    if zipfile.is_zipfile(path):
        entries = [entry.filename for entry in checked_entries(path)]
    try:
        if any(name.endswith("/data.pkl") for name in entries):
            return torch.load(path, map_location="cpu", weights_only=True)
        with path.open("rb") as file:
            saved = numpy.load(file)
            if entries:
                return dict(saved)
            return saved
    except (*DAMAGE, pickle.UnpicklingError) as error:
        hint = 'Write it with numpy.savez("inputs.npz", NAME=array, ...), numpy.save, or torch.save of tensors.'
        raise UsageError(f"cannot read the input file {path}: {cause_of(error)}", hint) from error


def _leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _leaves(f"{name}.{key}", part)
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from _leaves(f"{name}.{index}", part)
    elif value is not None:
        yield name, value


def _as_argument(name: str, value: object, argument: Argument) -> object:
    """A value from a file, as the tensor or the scalar that the argument takes."""
    wants_tensor = argument.kind in ("tensor", "nested")
    if isinstance(value, torch.Tensor):
        if wants_tensor:
            return value.detach().contiguous()
        return _scalar(name, _as_text(value), argument)
    array = numpy.asarray(value)
    if not wants_tensor:
        return _scalar(name, _as_text(array), argument)
    try:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except TypeError as error:
        raise UsageError(f"input '{name}' holds {array.dtype} values", "The model wants a tensor there.") from error


def _as_text(array: torch.Tensor | numpy.ndarray) -> str:
    if array.ndim == 0:
        return str(array.item())
    return f"an array of shape {tuple(array.shape)}"


def _scalar(name: str, text: str, argument: Argument) -> object:
    """The value that a text stands for, in the type that the argument takes."""
    number: float
    try:
        if argument.kind == "bool":
            return BOOLEANS[text.lower()]
        if argument.kind == "str":
            return text
        looks_whole = text.lstrip("+-").isdigit()
        if argument.kind == "int":
            return int(text)
        number = float(text)
        if looks_whole and argument.kind != "float":
            number = int(text)
    except (KeyError, ValueError) as error:
        raise UsageError(f"input '{name}' is {text}", f"The model wants one {argument.kind} there.") from error
    if argument.kind == "tensor":
        return torch.tensor(number, dtype=argument.dtype)
    return number


@dataclass(frozen=True)
class SpecValue:
    value: object
    # Generated, rather than typed by the user or taken from the model's own example.
    is_made_up: bool = False


def value_for(spec: TensorSpec | ScalarSpec, argument: Argument, hints: Hints) -> SpecValue:
    """The value that an --input option stands for."""
    if isinstance(spec, ScalarSpec):
        return SpecValue(_scalar(spec.name, spec.text, argument))
    if argument.kind not in ("tensor", "nested"):
        raise UsageError(f"input '{spec.name}' is one {argument.kind}, not a tensor", f"Write {spec.name}=VALUE.")
    dtype = _dtype_for(spec, argument, hints)
    check_size(spec.name, spec.sizes, dtype)
    example = hints.sample.get(spec.name)
    if isinstance(example, torch.Tensor) and example.dim() == len(spec.sizes) and example.dtype == dtype:
        return SpecValue(resized(spec.name, example, dict(enumerate(spec.sizes))))
    return SpecValue(generate(spec.name, spec.sizes, dtype), is_made_up=True)


def _dtype_for(spec: TensorSpec, argument: Argument, hints: Hints) -> torch.dtype:
    """The dtype that the user named, or else that which the model records or probably wants."""
    if spec.dtype:
        named: torch.dtype = getattr(torch, spec.dtype)
        return named
    if argument.dtype:
        return argument.dtype
    candidates = hints.candidates.get(spec.name)
    if not candidates:
        return torch.float32
    _, dtype = candidates[0]
    return dtype


def check_agrees(spec: TensorSpec, value: object, path: Path) -> None:
    """Raise unless an input file's array fits the spec that names its free axes."""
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
    """Raise if a tensor has another shape or dtype than the model's file records."""
    for argument in arguments:
        value = sample.get(argument.name)
        if argument.shape is None or not isinstance(value, torch.Tensor):
            continue
        if not _has_shape(value, argument.shape) or argument.dtype not in (None, value.dtype):
            raise UsageError(
                f"input {describe({argument.name: value}, {})[0]} does not fit the model",
                f"For '{argument.name}' the model wants {wanted_by(argument)}.",
            )


def _has_shape(value: torch.Tensor, shape: Sequence[object]) -> bool:
    """Whether the rank and the fixed sizes agree."""
    if value.dim() != len(shape):
        return False
    return all(size == wanted for size, wanted in zip(value.shape, shape, strict=True) if isinstance(wanted, int))


def wanted_by(argument: Argument) -> str:
    if argument.shape is None or argument.dtype is None:
        return argument.kind
    return f"{dtype_name(argument.dtype)} of shape [{', '.join(map(str, argument.shape))}]"


def check_named_sizes(sample: Sample, free_axes: FreeAxes) -> None:
    """Raise if two axes of one name differ in size."""
    sizes: dict[sympy.Expr, tuple[str, int]] = {}
    for name, axes in free_axes.items():
        if name not in sample:
            continue
        for axis, symbol in axes.items():
            size = sample[name].shape[axis]
            other, other_size = sizes.setdefault(symbol, (name, size))
            if size != other_size:
                message = f"axis '{symbol}' is {other_size} in input '{other}' but {size} in input '{name}'"
                raise UsageError(message, "Axes of one name have one size.")
