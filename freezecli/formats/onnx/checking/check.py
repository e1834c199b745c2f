"""Check every distinct call of a translation, and say what follows for the file."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor, fx

from freezecli.base.counting import with_progress
from freezecli.base.errors import VerificationError, is_out_of_memory
from freezecli.base.names import listing
from freezecli.core.safeguards import CheckedOperands
from freezecli.core.steps import Condition
from freezecli.formats.exported.graph.nodes import is_random, module_path, operator_name, place_of, type_text
from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.checking import judge, sizes, values
from freezecli.formats.onnx.checking.operands import Filler, Operands, probes_for, takes_any_float
from freezecli.formats.onnx.checking.passed import PassedCalls
from freezecli.formats.onnx.checking.running import FormLoader, OnnxForm, as_tensors, in_onnxruntime, in_torch, model_of
from freezecli.formats.onnx.checking.sizes import Assignment
from freezecli.formats.onnx.checking.values import Probe
from freezecli.formats.onnx.translating.calls import call_key
from freezecli.formats.onnx.translating.finite import kept_away
from freezecli.formats.onnx.translating.lowering import Lowering
from freezecli.passes import finite
from freezecli.passes.effects import is_uninitialised
from freezecli.report.data import OperatorCheck
from freezecli.verify.calling import repeatable
from freezecli.verify.preconditions.table import is_safe_to_probe

# Operands with few elements are drawn several times, until about this many values have been seen.
ENOUGH_VALUES = 32
MOST_DRAWS = 4
RANDOM_DRAWS = 64


class WrongForm(VerificationError):
    """An ONNX form differs from torch's kernel on finite operands."""

    def __init__(self, node: fx.Node, operands: str, difference: str) -> None:
        super().__init__(
            f"`{operator_name(node)}` in {place_of(node)} is wrong in ONNX on {operands}: it gives {difference}",
            "This is a fault in freezecli or in onnxruntime: please report it. Until then, try another --opset, or "
            "replace the operator in the model or in a pass of your own.",
            place=place_of(node),
        )
        self.module = module_path(node)
        self.difference = f"on {operands}, it gives {difference}"


@dataclass(frozen=True)
class _Subject:
    """A call under check."""

    call: fx.Node
    # The model's own call, of which `call` may be a smaller copy.
    original: fx.Node
    form: OnnxForm
    filler: Filler
    # Those with finite values.
    probes: Sequence[Probe]
    may_miss_whole: bool


class Checker:
    def __init__(
        self,
        lowering: Lowering,
        passed: PassedCalls | None = None,
        load: FormLoader = in_onnxruntime,
        exact_calls: Collection[Hashable] | None = None,
    ) -> None:
        """Calls that have `passed` in an earlier job are not run again.

        `exact_calls` has the keys of those whose whole results must be exact, if that is not asked of all.
        """
        self._exact_calls = exact_calls
        self._passed = passed
        self._load = load
        self._finding_count = 0
        self.record = OperatorCheck()
        self._lowering = lowering
        self._assignments = sizes.Assignments(lowering.mode)
        self._seen: set[Hashable] = set()
        # For the calls that differ only on special values.
        self.safeguards: list[CheckedOperands] = []
        # The operators that fail on each kind of operand.
        self._failing: dict[str, set[str]] = defaultdict(set)

    def check_all(self, progress: Callable[[str], None] = lambda _: None) -> None:
        """Raises WrongForm at the first difference."""
        with repeatable(0), _torch.assuming_nothing(self._lowering.mode):
            for node in with_progress(list(self._lowering.calls.values()), "verifying each operator: call", progress):
                self.check(node)
        if self._passed is not None:
            self._passed.save()

    def conditions(self) -> list[Condition]:
        conditions = []
        for operands, names in sorted(self._failing.items()):
            conditions.append(Condition(f"the file fails if {operands} reach {listing(sorted(names), 12)}"))
        return conditions

    def check(self, node: fx.Node) -> None:
        """Check one call, at small sizes if it can be run at those."""
        name = operator_name(node)
        if is_uninitialised(name):
            return
        small = sizes.shrunk(node, self._lowering.mode)
        if is_safe_to_probe(name):
            for call in dict.fromkeys([small, node]):
                if self._check_as(call, node):
                    self.record.calls += 1
                    return
        if name not in self.record.unchecked:
            self.record.unchecked.append(name)

    def _check_as(self, call: fx.Node, original: fx.Node) -> bool:
        """Check a call in the original's stead. Returns whether it could be run at all."""
        key = call_key(call)
        may_miss_whole = self._exact_calls is not None and call_key(original) not in self._exact_calls
        if may_miss_whole:
            key = key, may_miss_whole
        if key in self._seen:
            return True
        assignments = self._assignments.for_call(call)
        if not assignments:
            return False
        try:
            model = model_of(original, self._lowering)
            # The nodes that the file has stand for all that translation depends on.
            description = repr((key, assignments)).encode() + ir.to_proto(model).SerializeToString()
            if self._recall(description):
                self._seen.add(key)
                return True
            if call is not original:
                model = model_of(call, self._lowering)
            form = OnnxForm(call, self._load(model, original))
        except Exception as error:  # translation and onnxruntime share no class of errors; the call is listed unchecked
            if is_out_of_memory(error):
                raise
            return False
        findings_before = self._finding_count
        subject = _Subject(call, original, form, Filler(call), probes_for(call), may_miss_whole)
        runs = self._run_probes(subject, assignments)
        if not runs:
            return False
        self._seen.add(key)
        if self._passed is not None and self._finding_count == findings_before:
            self._passed.add(description, runs)
        return True

    def _recall(self, description: bytes) -> bool:
        """Whether the call has passed in an earlier job. Its runs then count for this one."""
        if self._passed is None:
            return False
        runs = self._passed.runs_of(description)
        if runs is None:
            return False
        self.record.runs += runs
        self.record.remembered += 1
        return True

    def _run_probes(self, subject: _Subject, assignments: Sequence[Assignment]) -> int:
        """Returns how many runs were compared."""
        runs_before = self.record.runs
        for assignment in assignments:
            has_run = self.record.runs > runs_before
            for probe in _probes(subject, has_run=has_run):
                self._probe(subject, probe, assignment)
        return self.record.runs - runs_before

    def _probe(self, subject: _Subject, probe: Probe, assignment: Assignment) -> None:
        """Compare the form with torch on one probe's values, drawn several times if the operands are small."""
        call = subject.call
        name = operator_name(call).removeprefix("aten::")
        values_seen = 0
        for _ in range(MOST_DRAWS):
            accepted = _accepted(call, subject.filler, probe, assignment)
            if accepted is None:
                return
            operands, expected = accepted
            self.record.runs += 1
            tensors = [operand for operand in operands.values() if isinstance(operand, Tensor)]
            try:
                actual = subject.form.run(operands)
            except Exception:  # onnxruntime's errors share no class; the report states the failure as a condition
                self._failing[_kind_of(tensors, probe)].add(name)
                self._finding_count += 1
                return
            difference = _difference(subject, operands, expected, actual)
            if difference and probe.special is not None:
                self._need(CheckedOperands(name, probe.special, in_mask=probe is values.HIDDEN))
                return
            if difference:
                described = ", ".join(map(_described, operands.values()))
                raise WrongForm(subject.original, f"{probe.label} as {described}", difference)
            largest = max((tensor.numel() for tensor in tensors), default=0)
            values_seen += largest
            if not largest or values_seen >= ENOUGH_VALUES or len(subject.probes) == 1:
                return

    def _need(self, safeguard: CheckedOperands) -> None:
        self._finding_count += 1
        if safeguard not in self.safeguards:
            self.safeguards.append(safeguard)


def _probes(subject: _Subject, *, has_run: bool) -> list[Probe]:
    """All the probes for a call's first sizes, and two of them for each further size."""
    call = subject.call
    probes = list(subject.probes)
    if has_run:
        return [probe for probe in probes if probe in (probes[0], values.REPEATS)]
    if takes_any_float(call) and not is_random(call):
        probes += [probe for probe in values.NOT_FINITE if probe.special not in kept_away(subject.original)]
        if operator_name(call) == f"aten::{finite.ATTENTION}":
            probes.append(values.HIDDEN)
    return probes


def _accepted(
    call: fx.Node, filler: Filler, probe: Probe, assignment: Assignment
) -> tuple[Operands, list[Tensor]] | None:
    """Operands that torch accepts, with its results."""
    with contextlib.suppress(ArithmeticError, TypeError):  # a number that is undefined at these sizes
        for operands in filler.attempts(probe, assignment):
            result = in_torch(call, operands)
            if operator_name(call).endswith("_aa") and result is not None and result.shape[-1] == 1:
                return None  # torch's antialiasing repeats the first row of a result that is one column wide
            if result is not None and sizes.has_recorded_shape(result, call.meta["val"], assignment):
                return operands, as_tensors(call, result)
    return None


def _difference(
    subject: _Subject, operands: Operands, expected: Sequence[Tensor], actual: Sequence[Tensor]
) -> str | None:
    call = subject.call
    if is_random(call):
        wanted = [as_tensors(call, in_torch(call, operands))[0] for _ in range(RANDOM_DRAWS)]
        found = [subject.form.run(operands)[0] for _ in range(RANDOM_DRAWS)]
        return judge.difference_in_distribution(torch.stack(wanted), torch.stack(found))

    def rerun(others: Operands, widen: bool) -> list[Tensor] | None:
        result = in_torch(call, others, widen)
        if result is None:
            return None
        return as_tensors(call, result)

    return judge.difference(judge.Run(call, operands, rerun, subject.may_miss_whole), expected, actual)


def _kind_of(tensors: Sequence[Tensor], probe: Probe) -> str:
    if any(not tensor.numel() for tensor in tensors):
        return "empty tensors"
    return probe.label


def _described(operand: object) -> str:
    if isinstance(operand, Tensor):
        return type_text(operand)
    return str(operand)
