"""Make, resize, describe and try the arguments of a call."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from freezecli.base import limits
from freezecli.base._torch import unoptimized
from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.core.model import Argument, FreeAxes, Runner, Sample, Source
from freezecli.verify.inputs.values import drawn_like, in_order_of, mask_levels, stretched
from freezecli.verify.rejection import Rejection, as_rejection
from freezecli.verify.watching.uses import Use, observe_uses

# Integer inputs are often indices into a table of unknown size: the widest range that the model accepts is used.
INTEGER_RANGES = (100, 10, 2)


def generator_for(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def check_size(name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
    size = math.prod(max(length, 1) for length in shape) * dtype.itemsize
    if size > limits.GENERATED_INPUT_BYTES:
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
    if all(new <= old for old, new in zip(tensor.shape, shape, strict=True)):
        return in_order_of(tensor, tensor[shared].clone(memory_format=torch.contiguous_format))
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
        if name not in sample:
            continue
        for axis, expression in axes.items():
            symbols = list(expression.free_symbols)
            if len(symbols) != 1 or symbols[0] in sizes:
                continue
            size = _solved(expression, sample[name].shape[axis])
            if size is not None:
                sizes[symbols[0]] = size
    return sizes


def solved(axes: Iterable[tuple[sympy.Expr, int]]) -> dict[sympy.Symbol, int]:
    """The symbols that follow from the sizes of some axes, also one from another, as `past` from `past + length`."""
    sizes: dict[sympy.Symbol, int] = {}
    for expression, size in sorted(axes, key=lambda axis: len(axis[0].free_symbols)):
        rest = expression.subs(sizes)
        if len(rest.free_symbols) == 1 and (root := _solved(rest, size)) is not None:
            [symbol] = rest.free_symbols
            sizes[symbol] = root
    return sizes


def _solved(expression: sympy.Expr, size: int) -> int | None:
    """The whole value of its one symbol at which an expression has this size."""
    if expression.is_Symbol:
        return size
    for root in sympy.solve(expression - size):
        if root.is_Integer:
            return int(root)
    return None


def at_sizes(sample: Sample, free_axes: FreeAxes, sizes: Mapping[sympy.Symbol, int]) -> Sample:
    """The sample with its free axes resized, as far as the sizes decide them."""
    numbers = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
    result = dict(sample)
    for name, value in sample.items():
        axis_sizes = {}
        for axis, expression in free_axes.get(name, {}).items():
            size = expression.xreplace(numbers)
            if size.is_Integer:
                axis_sizes[axis] = max(int(size), 0)
        if axis_sizes:
            result[name] = resized(name, value, axis_sizes)
    return result


def fits(sample: Sample, example: Sample, free_axes: FreeAxes) -> bool:
    """Whether its tensors have the example's sizes on all axes that are not free."""
    for name, value in sample.items():
        if not (isinstance(value, torch.Tensor) and isinstance(example.get(name), torch.Tensor)):
            continue
        for axis, (size, wanted) in enumerate(zip(value.shape, example[name].shape, strict=False)):
            if size != wanted and axis not in free_axes.get(name, {}):
                return False
    return True


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(sample: Sample, free_axes: FreeAxes) -> list[str]:
    """Each argument as --input would take it."""
    return [_spec(name, value, free_axes.get(name, {})) for name, value in sample.items()]


def _spec(name: str, value: object, free: Mapping[int, sympy.Expr]) -> str:
    if not isinstance(value, torch.Tensor):
        return f"{name}={value}"
    axes = []
    for axis, size in enumerate(value.shape):
        if axis in free:
            axes.append(f"{free[axis]}={size}")
        else:
            axes.append(str(size))
    shape = ",".join(axes) or "[]"
    return f"{name}:{shape}:{dtype_name(value.dtype)}"


def belongs_to(name: str, argument: Argument) -> bool:
    return name == argument.name or (argument.kind == "nested" and name.startswith(argument.name + "."))


def missing_arguments(arguments: Sequence[Argument], sample: Sample) -> list[Argument]:
    """The required arguments that the sample has neither whole nor in parts."""
    missing = []
    for argument in arguments:
        if not argument.required or argument.name in sample:
            continue
        if not any(belongs_to(name, argument) for name in sample):
            missing.append(argument)
    return missing


@dataclass(frozen=True)
class Trial:
    """Tries samples on a load of the source that serves no other purpose."""

    runner: Runner
    signatures: Mapping[str, Sequence[Argument]]

    @classmethod
    def of(cls, source: Source, methods: Sequence[str], *, may_skip_running: bool = False) -> "Trial":
        runner = None
        if may_skip_running:
            runner = source.checker()
        if runner is None:
            runner = source.runner()
        return cls(runner, {method: source.signature(method) or [] for method in methods})

    def objection(self, sample: Sample) -> str | None:
        """Why the model rejects the sample. Where there is no `forward`, every method that it can feed must run."""
        methods = list(self.signatures)
        if "forward" in methods:
            methods = ["forward"]
        for method in methods:
            if missing_arguments(self.signatures[method], sample):
                continue
            try:
                with unoptimized(), as_rejection():
                    self.runner.call(method, sample)
            except Rejection as rejection:
                error = rejection.error
            else:
                continue
            if is_out_of_memory(error):
                raise error
            return cause_of(error)
        return None

    def accepts(self, sample: Sample) -> bool:
        return self.objection(sample) is None

    def with_fitting_values(self, sample: Sample, generated: Sequence[str]) -> Sample:
        """Give generated inputs zeros and ones if the model uses them as masks, and else integers of a wide range."""
        masks = self._masks(sample, generated)
        for name in generated:
            variations: Iterable[torch.Tensor]
            if name in masks:
                variations = [_mask(name, sample[name].shape, sample[name].dtype)]
            else:
                variations = _integer_variations(name, sample[name])
            for values in variations:
                varied = sample | {name: values}
                if self.accepts(varied):
                    sample = varied
                    break
        return sample

    def _masks(self, sample: Sample, generated: Sequence[str]) -> list[str]:
        """The generated inputs that are used as masks. A mask hides parts of something else, so is never alone."""
        if len(sample) < 2 or not generated:
            return []
        for method, arguments in self.signatures.items():
            if arguments and not missing_arguments(arguments, sample):
                uses = observe_uses(self.runner, method, sample).by_input
                return [name for name in generated if _is_used_as_mask(sample[name], uses.get(name, set()))]
        return []


def _is_used_as_mask(value: torch.Tensor, uses: set[Use]) -> bool:
    if value.is_floating_point():
        # Any tensor may be a factor or a term, so those uses prove nothing about noise.
        return Use.SELECTS in uses and Use.DATA not in uses
    return bool(uses & {Use.SELECTS, Use.SCALES}) and not uses & {Use.INDEXES, Use.DATA}


def _integer_variations(name: str, tensor: object) -> Iterator[torch.Tensor]:
    if not isinstance(tensor, torch.Tensor):
        return
    for limit in INTEGER_RANGES:
        varied = generate(name, tensor.shape, tensor.dtype, limit)
        if not varied.equal(tensor):
            yield varied


def methods_that_suit(source: Source, methods: Sequence[str], sample: Sample) -> list[str]:
    """The methods that can be called on the sample.

    Another method may name an argument as `forward` does and mean something else. Then one of the two fails.
    """
    if "forward" not in methods:
        return list(methods)
    return [method for method in methods if method == "forward" or _runs_before_forward(source, method, sample)]


def _runs_before_forward(source: Source, method: str, sample: Sample) -> bool:
    arguments = source.signature(method)
    if not arguments:
        return True
    runner = source.runner()
    if not Trial(runner, {method: arguments}).accepts(sample):
        return False
    return Trial(runner, {"forward": source.signature("forward") or []}).accepts(sample)
