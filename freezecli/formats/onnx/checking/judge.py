"""Whether an operator's ONNX form and torch's kernel differ by more than rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from freezecli.formats.exported.graph.nodes import arguments_of, operator_name
from freezecli.formats.onnx.checking.operands import Operands, is_elementwise, is_float
from freezecli.formats.onnx.translating.zero_signs import stake_of
from freezecli.verify.compare import Tolerance, typical_magnitude
from freezecli.verify.watching.approximating import GATED, gated_size

# How many times further from the exact result than torch a form may be.
ROUNDING = 10
# onnxruntime's kernels approximate such functions as the sigmoid to this many epsilons of 1, however small the result.
APPROXIMATION = 4
# Its kernels for these compute exp(x) - 1, so that holds however small the operand too.
APPROXIMATE_NEAR_ZERO = {"aten::elu", "aten::selu", "aten::celu"}
# A whole result must be exact, since models round it down or compare it.
EXACT_WHEN_WHOLE = {"aten::log2", "aten::log10", "aten::sqrt", "aten::exp2", "aten::div", "aten::floor_divide"}
# Which of several equal values these point at is not defined.
ANY_OF_EQUALS = ("sort", "topk", "kthvalue", "median", "mode", "cummax", "cummin", "pool")
# For these the sign of a zero result is defined. For others it may depend on which of torch's kernels runs.
DEFINE_ZERO_SIGNS = {
    *("where", "masked_fill", "neg", "add", "sub", "mul", "div", "reciprocal", "sqrt", "copysign", "atan2"),
    *("floor", "ceil", "round", "trunc"),
}
# In standard errors, for the means of a random operator's draws.
BEYOND_CHANCE = 8


@dataclass(frozen=True)
class Run:
    node: fx.Node
    operands: Operands
    # Runs torch's kernel on other operands, with any dtype argument widened if asked.
    rerun: Callable[[Operands, bool], Sequence[Tensor] | None]

    @property
    def floats(self) -> list[Tensor]:
        return [each for each in self.operands.values() if is_float(each)]


def difference(run: Run, expected: Sequence[Tensor], actual: Sequence[Tensor]) -> str | None:
    """Completes "its ONNX form gives ..."."""
    for index, (wanted, found) in enumerate(zip(expected, actual, strict=True)):
        if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
            return f"{_type(found)} where torch gives {_type(wanted)}"
        if _must_keep_zero_signs(run.node) and wanted.is_floating_point():
            wrong = (wanted == 0) & (found == 0) & (wanted.signbit() != found.signbit())
            if wrong.any():
                return f"{_first(found, wrong)} where torch gives {_first(wanted, wrong)}{_place(run, wrong)}"
        if wanted.equal(found):
            continue
        if wanted.is_floating_point():
            wrong = _beyond_rounding(run, index, wanted, found)
        elif _may_pick_among_equals(run):
            continue
        else:
            wrong = wanted != found
        if wrong.any():
            return f"{_first(found, wrong)} where torch gives {_first(wanted, wrong)}{_place(run, wrong)}"
    return None


def _must_keep_zero_signs(node: fx.Node) -> bool:
    is_real = is_float(node.meta["val"]) and not node.meta["val"].is_complex()
    return bool(stake_of(node)) and is_real and operator_name(node).removeprefix("aten::") in DEFINE_ZERO_SIGNS


def difference_in_distribution(expected: Tensor, actual: Tensor) -> str | None:
    """For a random operator, whose draws are stacked along the first axis."""
    wanted, found = expected.double(), actual.double()
    error = ((wanted.var(0) + found.var(0)) / len(wanted)).sqrt()
    wrong = (wanted.mean(0) - found.mean(0)).abs() > BEYOND_CHANCE * error + 1e-4 * wanted.abs().mean(0)
    if wrong.any():
        return f"a mean of {found.mean(0)[wrong][0]:.3g} where torch gives {wanted.mean(0)[wrong][0]:.3g}"
    return None


def _beyond_rounding(run: Run, index: int, expected: Tensor, actual: Tensor) -> Tensor:
    wanted, found = expected.double(), actual.double()
    rtol, atol = Tolerance().for_dtype(expected.dtype)
    epsilon = max(torch.finfo(each.dtype).eps for each in [expected, *run.floats])
    size = wanted.abs().nan_to_num(0, 0, 0)
    allowed = rtol * size + _approximation(run, epsilon) + torch.finfo(expected.dtype).tiny
    is_exact_when_whole = operator_name(run.node) in EXACT_WHEN_WHOLE and not any(map(torch.is_complex, run.floats))
    if is_exact_when_whole:
        allowed = allowed.where((wanted != wanted.round()) | (size > 1 / epsilon) | (size == 0), 0)
    wrong = ~_is_within(found, wanted, allowed)
    if not wrong.any():
        return wrong
    if all(each.isfinite().all() for each in run.floats):
        # At the end of the range, rounding decides between the largest number and infinity.
        edge = torch.finfo(expected.dtype).max * (1 - rtol)
        wrong &= found.clamp(-edge, edge) != wanted.clamp(-edge, edge)
    if not is_exact_when_whole:
        allowed = allowed + atol * typical_magnitude(size.flatten())
    widened = {node: _as_float(value, _widened) for node, value in run.operands.items()}
    if exact := _result(run.rerun(widened, True), index, like=wanted):
        rounding = (wanted - exact[0]).abs().nan_to_num(0, 0, 0)
        allowed = allowed + ROUNDING * (rounding if is_elementwise(run.node) else rounding.max())
        # Where torch overflows on the way to a finite result, there is nothing to be faithful to.
        wrong &= ~_is_within(found, exact[0], allowed) & (wanted.isfinite() | ~exact[0].isfinite())
    if not is_elementwise(run.node):
        allowed = allowed + ROUNDING * _sensitivity(run, index, wanted, epsilon)
    return wrong & ~_is_within(found, wanted, allowed)


def _sensitivity(run: Run, index: int, wanted: Tensor, epsilon: float) -> Tensor:
    """How far the result moves when the operands move by their own rounding. Terms that cancel make that far."""
    generator, moved = torch.Generator().manual_seed(0), torch.zeros_like(wanted)

    def nudge(value: Tensor) -> Tensor:
        return (value * (1 + 2 * epsilon * torch.randn(value.shape, generator=generator).double())).to(value.dtype)

    for _ in range(3):
        nudged = {node: _as_float(value, nudge) for node, value in run.operands.items()}
        if result := _result(run.rerun(nudged, False), index, like=wanted):
            moved = moved.maximum((result[0] - wanted).abs().nan_to_num(0, 0, 0))
    return moved


def _approximation(run: Run, epsilon: float) -> float | Tensor:
    error = APPROXIMATION * max(epsilon, torch.finfo(torch.float32).eps)
    name = operator_name(run.node)
    if name not in APPROXIMATE_NEAR_ZERO:
        sizes = [float(operand.abs().nan_to_num(0, 0, 0).max()) for operand in run.floats if operand.numel()]
        error *= min(1.0, max(sizes, default=1.0))
    if name.removeprefix("aten::") in GATED:
        axis = arguments_of(run.node).get("dim", -1)
        return error * gated_size(name.removeprefix("aten::"), run.floats[0].double(), axis).clamp_min(1)
    return error


def _is_within(found: Tensor, wanted: Tensor, allowed: Tensor) -> Tensor:
    return (found == wanted) | (found.isnan() & wanted.isnan()) | ((found - wanted).abs() <= allowed)


def _as_float(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(value) if is_float(value) else value


def _widened(value: Tensor) -> Tensor:
    return value.to(torch.promote_types(value.dtype, torch.float64))


def _result(results: Sequence[Tensor] | None, index: int, like: Tensor) -> tuple[Tensor] | None:
    return (results[index].double(),) if results and results[index].shape == like.shape else None


def _may_pick_among_equals(run: Run) -> bool:
    if not any(word in operator_name(run.node) for word in ANY_OF_EQUALS) or run.node.kwargs.get("stable"):
        return False
    values = run.operands[run.node.all_input_nodes[0]]
    return bool(values.unique().numel() < values.numel() or values.isnan().sum() > 1)


def _type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _place(run: Run, wrong: Tensor) -> str:
    """The operands' values at the first wrong element, if the operator works element by element."""
    if not is_elementwise(run.node):
        return ""
    if is_float(result := run.node.meta["val"]) and result.is_complex():
        wrong = wrong.any(-1)  # of its two parts
    tensors = [each for each in run.operands.values() if isinstance(each, Tensor)]
    return f", for {' and '.join(_first(each.expand(wrong.shape), wrong) for each in tensors)}"


def _first(values: Tensor, wrong: Tensor) -> str:
    value = values[wrong][0].item()
    return f"{value:.{17 if values.dtype is torch.float64 else 9}g}" if isinstance(value, float) else str(value)
