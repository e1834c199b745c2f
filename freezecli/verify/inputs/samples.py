"""Make, resize, describe and try the arguments of a call."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from freezecli.base import limits
from freezecli.base._torch import unoptimized
from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.core.model import Argument, FreeAxes, Runner, Sample, Source
from freezecli.verify.inputs.values import drawn_like, in_order_of, mask_levels, stretched
from freezecli.verify.watching.uses import Use, observe_uses

# Integer inputs are often indices into a table of unknown size: the widest range that the model accepts is used.
INTEGER_RANGES = (100, 10, 2)


def generator_for(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def check_size(name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
    if (size := math.prod(max(each, 1) for each in shape) * dtype.itemsize) > limits.GENERATED_INPUT_BYTES:
        raise UsageError(
            f"input '{name}' would take {size:,} bytes; the limit is {limits.GENERATED_INPUT_BYTES:,}",
            "Give smaller sizes with --input (a named axis stays free), or real inputs with --input-file.",
        )


def generate(name: str, shape: Sequence[int], dtype: torch.dtype, integer_range: int = 0) -> torch.Tensor:
    """Seeded values. Without a range, integers are all 1, which is a valid index, length and mask."""
    check_size(name, shape, dtype)
    generator = generator_for(name)
    if dtype is torch.bool:
        return _mask(name, shape, dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=dtype)
    if not integer_range:
        return torch.ones(shape, dtype=dtype)
    return torch.randint(integer_range, tuple(shape), generator=generator, dtype=dtype)


def _mask(name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Each row has a 1 and a 0: whichever of them hides a position, attention over no position is undefined."""
    mask = torch.randint(2, tuple(shape), generator=generator_for(name))
    if shape and shape[-1]:
        mask[..., -1] = 0
        mask[..., 0] = 1
    return mask.to(dtype)


def resized(name: str, tensor: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """The tensor cut short, or extended with new values like its own: copied rows would tie with their originals."""
    shape = [sizes.get(axis, size) for axis, size in enumerate(tensor.shape)]
    if shape == list(tensor.shape):
        return tensor
    if not tensor.numel():
        return generate(name, shape, tensor.dtype)
    if mask_levels(tensor):
        return stretched(tensor, shape)
    shared = tuple(slice(min(old, new)) for old, new in zip(tensor.shape, shape, strict=True))
    result = drawn_like(tensor, shape, generator_for(f"{name}{shape}"))
    result[shared] = tensor[shared]
    return in_order_of(tensor, result)


def axis_symbol(name: str, axis: int) -> sympy.Symbol:
    """The symbol for a free axis that the user did not name."""
    return sympy.Symbol(f"{name.replace('.', '_')}_dim{axis}")


def symbol_sizes(sample: Sample, free_axes: FreeAxes) -> dict[sympy.Symbol, int]:
    """The size that a sample gives to each symbol."""
    sizes: dict[sympy.Symbol, int] = {}
    for name, axes in free_axes.items():
        for axis, expression in axes.items() if name in sample else ():
            size = sample[name].shape[axis]
            if expression.is_Symbol:
                sizes.setdefault(expression, size)
            elif len(symbols := list(expression.free_symbols)) == 1 and symbols[0] not in sizes:
                roots = [int(root) for root in sympy.solve(expression - size) if root.is_Integer]
                sizes.update(zip(symbols, roots, strict=False))
    return sizes


def at_sizes(sample: Sample, free_axes: FreeAxes, sizes: Mapping[sympy.Symbol, int]) -> Sample:
    numbers = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}

    def moved(name: str, value: Any) -> Any:
        wanted = {axis: expression.xreplace(numbers) for axis, expression in free_axes.get(name, {}).items()}
        known = {axis: max(int(size), 0) for axis, size in wanted.items() if size.is_Integer}
        return resized(name, value, known) if known else value

    return {name: moved(name, value) for name, value in sample.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(sample: Sample, free_axes: FreeAxes) -> list[str]:
    """Each argument as --input would take it."""
    return [_spec(name, value, free_axes.get(name, {})) for name, value in sample.items()]


def _spec(name: str, value: Any, free: Mapping[int, sympy.Expr]) -> str:
    if not isinstance(value, torch.Tensor):
        return f"{name}={value}"
    axes = [f"{free[axis]}={size}" if axis in free else str(size) for axis, size in enumerate(value.shape)]
    return f"{name}:{','.join(axes) or '[]'}:{dtype_name(value.dtype)}"


def belongs_to(name: str, argument: Argument) -> bool:
    return name == argument.name or (argument.kind == "nested" and name.startswith(argument.name + "."))


def missing_arguments(arguments: Sequence[Argument], sample: Sample) -> list[Argument]:
    unnamed = (each for each in arguments if each.required and each.name not in sample)
    return [each for each in unnamed if not any(belongs_to(name, each) for name in sample)]


@dataclass(frozen=True)
class Trial:
    """Tries samples on a load of the source that serves no other purpose."""

    runner: Runner
    signatures: Mapping[str, Sequence[Argument]]

    @classmethod
    def of(cls, source: Source, methods: Sequence[str], *, may_skip_running: bool = False) -> "Trial":
        runner = (source.checker() if may_skip_running else None) or source.runner()
        return cls(runner, {method: source.signature(method) or [] for method in methods})

    def objection(self, sample: Sample) -> str | None:
        """Why the model rejects the sample. Where there is no `forward`, every method that it can feed must run."""
        is_for_forward = "forward" in self.signatures
        for method, arguments in self.signatures.items():
            if is_for_forward and method != "forward":
                continue
            if not missing_arguments(arguments, sample):
                try:
                    with unoptimized():
                        self.runner.call(method, sample)
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    return cause_of(error)
        return None

    def accepts(self, sample: Sample) -> bool:
        return self.objection(sample) is None

    def with_fitting_values(self, sample: Sample, generated: Sequence[str]) -> Sample:
        """Give generated inputs zeros and ones if the model uses them as masks, and else integers of a wide range."""
        masks = self._masks(sample, generated)
        for name in generated:
            if name in masks:
                variations = iter([_mask(name, sample[name].shape, sample[name].dtype)])
            else:
                variations = _integer_variations(name, sample[name])
            sample = next(filter(self.accepts, (sample | {name: values} for values in variations)), sample)
        return sample

    def _masks(self, sample: Sample, generated: Sequence[str]) -> list[str]:
        """A mask hides parts of something else, so a model's only input is none."""
        methods = [method for method, own in self.signatures.items() if own and not missing_arguments(own, sample)]
        if len(sample) < 2 or not generated or not methods:
            return []
        uses = observe_uses(self.runner, methods[0], sample).by_input
        return [name for name in generated if _is_used_as_mask(sample[name], uses.get(name, set()))]


def _is_used_as_mask(value: torch.Tensor, uses: set[Use]) -> bool:
    if value.is_floating_point():
        # Any tensor may be a factor or a term, so those uses prove nothing about noise.
        return Use.SELECTS in uses and Use.DATA not in uses
    return bool(uses & {Use.SELECTS, Use.SCALES}) and not uses & {Use.INDEXES, Use.DATA}


def _integer_variations(name: str, tensor: Any) -> Iterator[torch.Tensor]:
    for limit in INTEGER_RANGES if isinstance(tensor, torch.Tensor) else ():
        varied = generate(name, tensor.shape, tensor.dtype, limit)
        if not varied.equal(tensor):
            yield varied


def methods_that_suit(source: Source, methods: Sequence[str], sample: Sample) -> list[str]:
    """Another method may name an argument as `forward` does and mean something else. Then one of the two fails."""
    others = [method for method in methods if method != "forward" and source.signature(method)]
    if "forward" not in methods or not others:
        return list(methods)
    unsuited = []
    for method in others:
        runner = source.runner()
        trials = (Trial(runner, {each: source.signature(each) or []}) for each in (method, "forward"))
        if not all(trial.accepts(sample) for trial in trials):
            unsuited.append(method)
    return [method for method in methods if method not in unsuited]
