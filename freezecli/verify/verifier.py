"""The one verifier: two runners and a plan in, evidence out. Jobs, `diff`, tuning and blame all call it."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from freezecli.base._torch import unoptimized
from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.base.file_formats import Format
from freezecli.base.names import listing
from freezecli.core.model import Runner
from freezecli.core.results import Results, Sample
from freezecli.core.safeguards import ExactSigmoid, Safeguard
from freezecli.report.data import OutputRecord, Verification
from freezecli.verify.calling import make_call
from freezecli.verify.compare import Tolerance, compare, is_vacuous, mismatch_in_kind
from freezecli.verify.evidence import OUT_OF_SCALE, Evidence, Floors, fault, mismatch_in_form, with_nans_of
from freezecli.verify.inputs.samples import describe
from freezecli.verify.plan import Call, Kind, Plan
from freezecli.verify.probes.explore import Scope, explore
from freezecli.verify.recording import Recorder, Recording, find_random_results, record_again
from freezecli.verify.referee import Dispute, Referee
from freezecli.verify.reruns import Reruns
from freezecli.verify.scouting import fatal_calls

# Half precision overflows and underflows on these by design.
BEYOND_HALF_PRECISION = (Kind.SMALL, Kind.LARGE, Kind.NAN)
# On these, NaN is the source's answer, and not its way to reject an input.
EXPECTING_NAN = (Kind.EMPTY, Kind.NAN)


@dataclass
class _Reply:
    """What a candidate did with one call, before the referee has been asked."""

    call: Call
    rejection: str | None = None
    is_fatal: bool = False
    records: list[OutputRecord] = field(default_factory=list)
    disputes: list[Dispute] = field(default_factory=list)
    substantial: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Terms:
    tolerance: Tolerance
    up_to: Call | None
    leave_out: Collection[Call]
    can_add: Callable[[Safeguard], bool]


class Verifier:
    """Makes the plan's calls and the probes on the reference once, and holds any number of candidates to its answers.

    The reference and a candidate are never loaded together, so that a large model is in memory once at a time.
    `formats` are the reference's and the candidates'. Without a `scope` there are no probes. Without `same_form`,
    other names or containers only warn.
    """

    def __init__(
        self,
        load_reference: Callable[[], Runner],
        plan: Plan,
        formats: Sequence[Format],
        scope: Scope | None = None,
        *,
        same_form: bool = True,
        reclaim_memory: Callable[[], None] = lambda: None,
    ) -> None:
        self.plan = plan
        self._load_reference = load_reference
        self._reclaim_memory = reclaim_memory
        self._same_form = same_form
        self._formats = formats
        # torch's optimizer takes more than linear time, so a source goes through it only if a file differs without.
        self._source_mode: Callable[[], contextlib.AbstractContextManager[None]] = unoptimized
        with _blaming_the_source(), self._source_mode():
            self._recording = self._completed(self._record(scope))
        self._floors = Floors(self._recording)
        self._referee = self._referee_for(self._recording)

    @property
    def first_results(self) -> Results:
        return self._recording.answers[self.plan.calls[0]].results

    def answers_to(self, method: str) -> list[tuple[Sample, Results]]:
        return [(call.sample, each.results) for call, each in self._recording.answers.items() if call.method == method]

    def check(
        self,
        load: Callable[[], Runner],
        tolerance: Tolerance,
        *,
        up_to: Call | None = None,
        leave_out: Collection[Call] = (),
        can_add: Callable[[Safeguard], bool] = lambda _: False,
    ) -> Evidence:
        """Hold a candidate to the reference's answers, or only `up_to` one call, after those that lead to its state.

        A wrong answer is a failure, unless the job `can_add` a safeguard against it. The evidence then asks for that.
        """
        terms = _Terms(tolerance, up_to, leave_out, can_add)
        evidence = self._check(load, terms)
        differs_as_given = evidence.failed_call is not None and evidence.failed_call.kind is Kind.GIVEN
        if differs_as_given and self._source_mode is unoptimized and set(self._formats) == {Format.TORCHSCRIPT}:
            self._record_optimized()
            evidence = self._check(load, terms)
        return evidence

    def _record_optimized(self) -> None:
        """The optimizer may change what a model draws or how it rounds, and does so to both files alike."""
        self._source_mode, before = contextlib.nullcontext, self._recording
        with _blaming_the_source():
            self._recording = record_again(self._reference, list(before.answers), before.budget)
        self._recording.has_state = before.has_state
        self._floors, self._referee = Floors(self._recording), self._referee_for(self._recording)

    def _check(self, load: Callable[[], Runner], terms: _Terms) -> Evidence:
        tolerance = terms.tolerance
        calls = self._recording.leading_to(terms.up_to) if terms.up_to else list(self._recording.answers)
        calls = [call for call in calls if call not in terms.leave_out]
        if tolerance.is_widened:
            calls = [call for call in calls if call.kind not in BEYOND_HALF_PRECISION and not call.leaves_range]
        recording, referee = self._recording, self._referee
        rejected: list[_Reply] = []
        ambiguous: list[Call] = []
        safeguards: list[Safeguard] = []
        while True:
            if recording.has_state and calls != list(recording.answers)[: len(calls)]:
                # A call that is no evidence must not shape the state that later calls see, on either side.
                with _blaming_the_source(), self._source_mode():
                    recording = self._completed(record_again(self._reference, calls, recording.budget))
                referee = self._referee_for(recording)
                calls = list(recording.answers)
            evidence = Evidence(ambiguous=ambiguous, safeguards=safeguards)
            self._reclaim_memory()
            replies = list(self._replies(load(), calls, recording, tolerance, evidence))
            set_aside = self._settle(replies, referee, terms, evidence, rejected, recording.has_state)
            referee.rest()
            if set_aside is None or set_aside is calls[-1]:
                evidence.warnings += _rejections(rejected)
                evidence.rejected = [reply.call for reply in rejected]
                return evidence
            calls = [call for call in calls if call is not set_aside]

    def conclude(self, evidence: Evidence, dtype: str | None) -> Verification:
        """The evidence as the report has it."""
        plan = self.plan
        kinds = collections.Counter(str(call.kind) for call in evidence.answered if not call.must_be_answered)
        verification = Verification(
            inputs_from=plan.inputs.origin,
            inputs=describe(plan.inputs.samples[0], plan.inputs.free_axes),
            second_sizes=plan.second_sizes,
            calls=len(evidence.answered) + (not evidence.passed),
            outputs=evidence.outputs,
            unreached_methods=plan.unreached_methods,
            dtype=dtype,
            probes=dict(kinds),
            ambiguous_probes=[call.label for call in evidence.ambiguous],
            unprobed=plan.unprobed,
            referee=list(evidence.refereed.values()),
            within_a_step=sorted(evidence.stepped),
            random_outputs=sorted(evidence.random),
        )
        worst = verification.worst
        if worst and (evidence.substantial or not evidence.passed):
            verification.status = "passed" if evidence.passed else "failed"
            verification.tolerance = {"rtol": worst.rtol, "atol": worst.atol}
        elif evidence.random:
            verification.reason = "the model is random by design"
        elif worst:
            verification.reason = "every output is empty or NaN on all the inputs that were tried. Give real inputs."
        else:
            verification.reason = "the model returns nothing"
        return verification

    def limits(self, evidence: Evidence) -> Iterator[str]:
        """Warnings of what the calls cannot show."""
        if axes := self.plan.rigid_axes:
            yield f"compared at one size only of {listing(axes)}: no other that was tried is accepted"
        if methods := self.plan.unreached_methods:
            yield f"not verified, for want of inputs: {listing(methods)}"
        if evidence.random:
            yield f"random by design, so only shape and dtype were compared: {listing(sorted(evidence.random))}"
        elif self._recording.is_random and Format.ONNX not in self._formats:
            yield "the model is random by design; both files were run with the same seeds"
        vacuous = sorted(evidence.worst_by_output.keys() - evidence.substantial - evidence.random)
        if vacuous and evidence.substantial and evidence.passed:
            yield f"empty or NaN in every call, and so not verified: {listing(vacuous)}"

    def _reference(self) -> Runner:
        self._reclaim_memory()
        return self._load_reference()

    def _referee_for(self, recording: Recording) -> Referee:
        return Referee(Reruns(self._reference, recording), has_other_kernels=Format.ONNX in self._formats)

    def _record(self, scope: Scope | None) -> Recording:
        recorder = Recorder(self._reference())
        for call in self.plan.calls:
            recorder.make(call)
        if scope is None or not self.plan.calls:
            return Recording(recorder.answers, has_state=True)
        explore(self.plan, scope, recorder)
        recording = Recording(recorder.answers, recorder.budget)
        if not recorder.shows_state():
            return recording
        del recorder
        return record_again(self._reference, list(recording.answers), recording.budget)

    def _completed(self, recording: Recording) -> Recording:
        """Two torch files draw the same numbers from one seed, but onnxruntime has its own generator."""
        if recording.is_random and Format.ONNX in self._formats:
            find_random_results(self._reference(), recording)
        return recording

    def _replies(
        self, candidate: Runner, calls: list[Call], recording: Recording, tolerance: Tolerance, evidence: Evidence
    ) -> Iterator[_Reply]:
        fatal = fatal_calls(candidate, [call for call in calls if call.kind is Kind.EMPTY])
        for call in calls:
            reply = _Reply(call)
            if call in fatal:
                reply.is_fatal = True
                reply.rejection = "it ends the process"
                yield reply
                continue
            try:
                actual = make_call(candidate, call).results
            except Exception as error:
                if is_out_of_memory(error) and call.must_be_answered:
                    raise
                reply.rejection = cause_of(error)
            else:
                evidence.first_results = evidence.first_results or actual
                self._judge(reply, recording, actual, tolerance, evidence)
            yield reply
            is_beyond_appeal = not call.is_made_up and any(each.record.mismatch for each in reply.disputes)
            if is_beyond_appeal or (reply.rejection and (call.must_be_answered or recording.has_state)):
                return

    def _judge(
        self, reply: _Reply, recording: Recording, actual: Results, tolerance: Tolerance, evidence: Evidence
    ) -> None:
        call, expected = reply.call, recording.answers[reply.call].results
        if mismatch := mismatch_in_form(expected, actual, changes_format=len(set(self._formats)) > 1):
            if self._same_form or len(actual.values) != len(expected.values):
                reply.records.append(fault(call.method, mismatch, call, tolerance))
                return
            if call is self.plan.calls[0]:
                evidence.warnings.append(f"the results differ in form: {mismatch}")
        random = recording.random.get(call, frozenset())
        # Results pair by name, or else by position.
        names = expected.values if expected.values.keys() == actual.values.keys() else actual.values
        for (name, wanted), own_name in zip(expected.values.items(), names, strict=True):
            found = actual.values[own_name]
            label = name if call.method == "forward" else f"{call.method}: {name}"
            if random is None or name in random:
                evidence.random.add(label)
                has_fixed_shape = random and name not in expected.random_shapes and isinstance(wanted, torch.Tensor)
                if has_fixed_shape and (mismatch := mismatch_in_kind(wanted, found)):
                    reply.records.append(fault(label, mismatch, call, tolerance))
                continue
            if call.is_made_up and call.kind not in EXPECTING_NAN:
                found = with_nans_of(wanted, found)
            floor = self._floors.of(call, name, wanted)
            record = compare(label, wanted, found, tolerance, call.label, floor)
            if record.severity > 1:
                reply.disputes.append(Dispute(call, name, wanted, found, record, floor))
            else:
                reply.records.append(record)
            if not is_vacuous(wanted):
                reply.substantial.add(label)

    def _settle(
        self,
        replies: list[_Reply],
        referee: Referee,
        terms: _Terms,
        evidence: Evidence,
        rejected: list[_Reply],
        has_state: bool,
    ) -> Call | None:
        """Turn replies into evidence. For a model with state, stops at a call that is none, and returns it."""
        for reply in replies:
            call = reply.call
            if reply.rejection and call.must_be_answered:
                evidence.add(fault(call.method, f"it raises: {reply.rejection}", call, terms.tolerance), call)
            elif reply.is_fatal and call.safeguard is not None and terms.can_add(call.safeguard):
                evidence.need(call.safeguard)
            elif reply.rejection:
                rejected.append(reply)
            elif _weigh(reply, referee, terms, evidence) and evidence.failed_call is None:
                evidence.answered.append(call)
                continue
            if evidence.failed_call is not None or (evidence.safeguards and not call.is_made_up):
                break
            if has_state:
                return call
        return None


def _weigh(reply: _Reply, referee: Referee, terms: _Terms, evidence: Evidence) -> bool:
    """Add a reply to the evidence. False if it is none: the source is ambiguous there, or a safeguard is to come."""
    call = reply.call
    records = list(reply.records)
    refereed = []
    is_ambiguous = False
    for dispute in reply.disputes:
        can_be_rounding = terms.tolerance.allows_rounding and not dispute.record.mismatch
        if can_be_rounding and (ruling := referee.as_rounding(dispute)):
            records.append(ruling.record)
            refereed.append(ruling.distances)
        elif can_be_rounding and (stepped := referee.within_a_step(dispute)):
            records.append(stepped)
            evidence.stepped.add(stepped.name)
        elif _needs_exact_sigmoid(dispute, referee, terms):
            evidence.need(ExactSigmoid())
            return False
        elif call.is_made_up and referee.is_in_doubt(dispute, terms.tolerance):
            is_ambiguous = True
        else:
            records.append(dispute.record)
    is_wrong = any(record.severity > 1 for record in records)
    if is_wrong and call.safeguard is not None and terms.can_add(call.safeguard):
        evidence.need(call.safeguard)
        return False
    if is_ambiguous and not is_wrong:
        evidence.ambiguous.append(call)
        return False
    for record in records:
        evidence.add(record, call)
    for distances in refereed:
        evidence.refereed.setdefault(distances.name, distances)
    evidence.substantial |= reply.substantial
    return True


def _needs_exact_sigmoid(dispute: Dispute, referee: Referee, terms: _Terms) -> bool:
    """Not for values far out of scale: on those, any network with gates magnifies their error."""
    if dispute.call.kind in OUT_OF_SCALE or not terms.can_add(ExactSigmoid()):
        return False
    return referee.is_due_to_kernels(dispute)


def _rejections(rejected: list[_Reply]) -> list[str]:
    unannounced = [reply for reply in rejected if not reply.call.breaks_condition and reply.call.kind is not Kind.NAN]
    if not unannounced:
        return []
    first, more = unannounced[0], len(unannounced) - 1
    others = f" (and {more} more)" if more else ""
    return [f"the file rejects {first.call.label}{others}, which the source accepts: {first.rejection}"]


@contextlib.contextmanager
def _blaming_the_source() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        hint = "The model must accept its inputs several times in a row. Check them, or use --no-verify."
        raise UsageError(f"the source fails during the calls that verify it: {cause_of(error)}", hint) from error
