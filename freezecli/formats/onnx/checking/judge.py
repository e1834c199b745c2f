"""Whether an operator's ONNX form and torch's kernel differ by more than rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from freezecli.formats.exported.graph.nodes import arguments_of, operator_name
from freezecli.formats.onnx.checking.operands import Operands, is_elementwise, is_float
from freezecli.formats.onnx.translating.zero_signs import stake_of
from freezecli.verify.compare import Tolerance, as_array, typical_magnitude
from freezecli.verify.inputs.samples import dtype_name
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
    # It is known that nothing rounds or compares the result.
    may_miss_whole: bool = False

    @property
    def floats(self) -> list[Tensor]:
        return [_computable(operand) for operand in self.operands.values() if is_float(operand)]


def difference(run: Run, expected: Sequence[Tensor], actual: Sequence[Tensor]) -> str | None:
    """The first difference that counts, in words that complete "its ONNX form gives ..."."""
    for index, (wanted, found) in enumerate(zip(expected, actual, strict=True)):
        if wanted.shape != found.shape or wanted.dtype != found.dtype:
            return f"{_type(found)} where torch gives {_type(wanted)}"
        if operator_name(run.node) == "aten::topk" and not (arguments := arguments_of(run.node))["sorted"]:
            # Their order is not defined.
            wanted = wanted.sort(arguments["dim"]).values
            found = found.sort(arguments["dim"]).values
        wrong = _wrong_elements(run, index, _computable(wanted), _computable(found))
        if wrong is not None and wrong.any():
            return f"{_first(found, wrong)} where torch gives {_first(wanted, wrong)}{_place(run, wrong)}"
    return None


def _computable(tensor: Tensor) -> Tensor:
    """torch has hardly a kernel for floats of one byte."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _wrong_elements(run: Run, index: int, wanted: Tensor, found: Tensor) -> Tensor | None:
    """A mask of the wrong elements in one result, or None if there is nothing to object to."""
    if _must_keep_zero_signs(run.node) and wanted.is_floating_point():
        wrong_signs = (wanted == 0) & (found == 0) & (wanted.signbit() != found.signbit())
        if wrong_signs.any():
            return wrong_signs
    if wanted.equal(found):
        return None
    if wanted.is_floating_point():
        return _beyond_rounding(run, index, wanted, found)
    if _may_pick_among_equals(run):
        return None
    return wanted != found


def _must_keep_zero_signs(node: fx.Node) -> bool:
    is_real = is_float(node.meta["val"]) and not node.meta["val"].is_complex()
    return bool(stake_of(node)) and is_real and operator_name(node).removeprefix("aten::") in DEFINE_ZERO_SIGNS


def difference_in_distribution(expected: Tensor, actual: Tensor) -> str | None:
    """Compare the means of a random operator's draws, which are stacked along the first axis."""
    wanted = expected.double()
    found = actual.double()
    error = ((wanted.var(0) + found.var(0)) / len(wanted)).sqrt()
    wrong = (wanted.mean(0) - found.mean(0)).abs() > BEYOND_CHANCE * error + 1e-4 * wanted.abs().mean(0)
    if wrong.any():
        return f"a mean of {found.mean(0)[wrong][0]:.3g} where torch gives {wanted.mean(0)[wrong][0]:.3g}"
    return None


def _beyond_rounding(run: Run, index: int, expected: Tensor, actual: Tensor) -> Tensor:
    """A mask of the elements that rounding does not explain. The costlier allowances are made only when needed."""
    wanted = expected.double()
    found = actual.double()
    rtol, atol = Tolerance().for_dtype(expected.dtype)
    epsilon = max(torch.finfo(tensor.dtype).eps for tensor in [expected, *run.floats])
    size = wanted.abs().nan_to_num(0, 0, 0)
    allowed = rtol * size + _approximation(run, epsilon) + torch.finfo(expected.dtype).tiny
    is_exact_when_whole = operator_name(run.node) in EXACT_WHEN_WHOLE and not any(map(torch.is_complex, run.floats))
    is_exact_when_whole &= not run.may_miss_whole
    if is_exact_when_whole:
        may_round = (wanted != wanted.round()) | (size > 1 / epsilon) | (size == 0)
        allowed = allowed.where(may_round, 0)
    wrong = ~_is_within(found, wanted, allowed)
    if not wrong.any():
        return wrong

    if all(operand.isfinite().all() for operand in run.floats):
        # At the end of the range, rounding decides between the largest number and infinity.
        edge = torch.finfo(expected.dtype).max * (1 - rtol)
        wrong &= found.clamp(-edge, edge) != wanted.clamp(-edge, edge)
    if not is_exact_when_whole:
        allowed = allowed + atol * typical_magnitude(as_array(size))
    exact = _result(run.rerun(_with_floats_changed(run.operands, _widened), True), index, like=wanted)
    if exact is not None:
        rounding = (wanted - exact).abs().nan_to_num(0, 0, 0)
        if not is_elementwise(run.node):
            rounding = rounding.max()
        allowed = allowed + ROUNDING * rounding
        # Where torch overflows on the way to a finite result, there is nothing to be faithful to.
        torch_overflows = ~wanted.isfinite() & exact.isfinite()
        wrong &= ~_is_within(found, exact, allowed) & ~torch_overflows
    if not is_elementwise(run.node):
        allowed = allowed + ROUNDING * _sensitivity(run, index, wanted, epsilon)
    return wrong & ~_is_within(found, wanted, allowed)


def _sensitivity(run: Run, index: int, wanted: Tensor, epsilon: float) -> Tensor:
    """How far the result moves when the operands move by their own rounding. Terms that cancel make that far."""
    generator = torch.Generator().manual_seed(0)

    def nudge(value: Tensor) -> Tensor:
        noise = torch.randn(value.shape, generator=generator).double()
        return (value * (1 + 2 * epsilon * noise)).to(value.dtype)

    moved = torch.zeros_like(wanted)
    for _ in range(3):
        result = _result(run.rerun(_with_floats_changed(run.operands, nudge), False), index, like=wanted)
        if result is not None:
            moved = moved.maximum((result - wanted).abs().nan_to_num(0, 0, 0))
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


def _with_floats_changed(operands: Operands, change: Callable[[Tensor], Tensor]) -> Operands:
    changed = dict(operands)
    for node, value in operands.items():
        if is_float(value):
            changed[node] = change(value)
    return changed


def _widened(value: Tensor) -> Tensor:
    return value.to(torch.promote_types(value.dtype, torch.float64))


def _result(results: Sequence[Tensor] | None, index: int, like: Tensor) -> Tensor | None:
    """One result of a rerun in float64, if there is one of the same shape."""
    if not results or results[index].shape != like.shape:
        return None
    return results[index].double()


def _may_pick_among_equals(run: Run) -> bool:
    if not any(word in operator_name(run.node) for word in ANY_OF_EQUALS) or run.node.kwargs.get("stable"):
        return False
    values = run.operands[run.node.all_input_nodes[0]]
    return bool(values.unique().numel() < values.numel() or values.isnan().sum() > 1)


def _type(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def _place(run: Run, wrong: Tensor) -> str:
    """The operands' values at the first wrong element, if the operator works element by element."""
    if not is_elementwise(run.node):
        return ""
    result = run.node.meta["val"]
    if is_float(result) and result.is_complex():
        wrong = wrong.any(-1)  # of its two parts
    tensors = [operand for operand in run.operands.values() if isinstance(operand, Tensor)]
    values = [_first(tensor.expand(wrong.shape), wrong) for tensor in tensors]
    return f", for {' and '.join(values)}"


def _first(values: Tensor, wrong: Tensor) -> str:
    """The value at the first wrong element, with all the digits of its dtype."""
    value = values[wrong][0].item()
    if not isinstance(value, float):
        return str(value)
    if values.dtype is torch.float64:
        return f"{value:.17g}"
    return f"{value:.9g}"
