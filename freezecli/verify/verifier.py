"""The one verifier: two runners and a plan in, evidence out. Jobs, `diff`, tuning and blame all call it."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from freezecli.base._torch import unoptimized
from freezecli.base.counting import with_progress
from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.base.names import listing
from freezecli.core.model import Engine, Runner
from freezecli.core.results import Results, Sample
from freezecli.core.safeguards import Safeguard
from freezecli.report.data import CheckRecord, Verification
from freezecli.report.verdict import conclude_comparison
from freezecli.verify.calling import make_call
from freezecli.verify.compare import Tolerance, compare, is_vacuous, mismatch_in_kind
from freezecli.verify.evidence import Evidence, Floors, fault, mismatch_in_form, with_nans_of
from freezecli.verify.inputs.samples import describe
from freezecli.verify.plan import CALLS_IN_A_ROW, Call, Kind, Plan
from freezecli.verify.probes.explore import Scope, explore
from freezecli.verify.recording import Recorder, Recording, find_random_results, record_again
from freezecli.verify.referee import Dispute, Referee
from freezecli.verify.reruns import Reruns
from freezecli.verify.scouting import fatal_calls
from freezecli.verify.shelf import Shelf
from freezecli.verify.weighing import Reply, Scales, is_announced, warnings_for

EQUIVALENCE = "equivalence"
# Half precision overflows and underflows on these by design.
BEYOND_HALF_PRECISION = (Kind.SMALL, Kind.LARGE, Kind.NAN)
# On these, NaN is the source's answer, and not its way to reject an input.
EXPECTING_NAN = (Kind.EMPTY, Kind.NAN)


@dataclass(frozen=True)
class _Terms:
    tolerance: Tolerance
    up_to: Call | None
    leave_out: Collection[Call]
    can_add: Callable[[Safeguard], bool]


class Verifier:
    """Makes the plan's calls and the probes on the reference once, and holds any number of candidates to its answers.

    The reference and a candidate are never loaded together, so that a large model is in memory once at a time.
    `engines` run the reference and the candidates. Without a `scope` there are no probes. Without `same_form`,
    other names or containers only warn. Large answers are kept in `scratch`.
    """

    def __init__(
        self,
        load_reference: Callable[[], Runner],
        plan: Plan,
        engines: Sequence[Engine],
        scope: Scope | None = None,
        *,
        same_form: bool = True,
        reclaim_memory: Callable[[], None] = lambda: None,
        scratch: Path | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.plan = plan
        self._shelf = Shelf(scratch)
        self._progress = progress
        self._is_large = scope is not None and scope.is_large
        # TorchScript answers its first calls in another way than the later ones.
        self._spares_repeats = self._is_large and not engines[-1].optimizes_late
        self._load_reference = load_reference
        self._reclaim_memory = reclaim_memory
        self._same_form = same_form
        self._has_other_kernels = not all(engine.has_torch_kernels for engine in engines)
        self._changes_engine = len(set(engines)) > 1
        self._all_optimize_late = all(engine.optimizes_late for engine in engines)
        # torch's optimizer takes more than linear time, so a source goes through it only if a file differs without.
        self._source_mode: Callable[[], contextlib.AbstractContextManager[None]] = unoptimized
        with _blaming_the_source(), self._source_mode():
            self._use(self._completed(self._record(scope)))
        # For a second recording, should a candidate not take the small sizes.
        self._scope_at_given_sizes = None
        if scope is not None and plan.small_sizes:
            self._scope_at_given_sizes = dataclasses.replace(scope, may_shrink=False)

    @property
    def first_results(self) -> Results:
        return self._recording.answers[self.plan.calls[0]].results

    def answers_to(self, method: str) -> list[tuple[Sample, Results]]:
        answers = self._recording.answers
        return [(call.sample, answer.results) for call, answer in answers.items() if call.method == method]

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
        if differs_as_given and self._source_mode is unoptimized and self._all_optimize_late:
            self._record_optimized()
            evidence = self._check(load, terms)
        has_lost_probes = any(call.kind is not Kind.EMPTY and not is_announced(call) for call in evidence.rejected)
        names_calls = up_to is not None or bool(leave_out)  # which another recording would not have
        if evidence.passed and has_lost_probes and self._scope_at_given_sizes is not None and not names_calls:
            self._record_at_given_sizes()
            evidence = self._check(load, terms)
        return evidence

    def _use(self, recording: Recording) -> None:
        self._recording = recording
        self._floors = Floors(recording)
        self._referee = self._referee_for(recording)

    def _record_at_given_sizes(self) -> None:
        """A file that rejects the small sizes without saying so would escape every probe that starts from them."""
        scope = self._scope_at_given_sizes
        self._scope_at_given_sizes = None
        self.plan.small_sizes = {}
        self.plan.unprobed.clear()
        with _blaming_the_source(), self._source_mode():
            self._use(self._completed(self._record(scope)))

    def _record_optimized(self) -> None:
        """The optimizer may change what a model draws or how it rounds, and does so to both files alike."""
        self._source_mode = contextlib.nullcontext
        before = self._recording
        with _blaming_the_source():
            recording = record_again(self._recorder, list(before.answers), before.budget)
        recording.has_state = before.has_state
        self._use(recording)

    def _check(self, load: Callable[[], Runner], terms: _Terms) -> Evidence:
        tolerance = terms.tolerance
        calls = self._recording.leading_to(terms.up_to) if terms.up_to else list(self._recording.answers)
        calls = [call for call in calls if call not in terms.leave_out]
        if tolerance.is_widened:
            calls = [call for call in calls if call.kind not in BEYOND_HALF_PRECISION and not call.leaves_range]
        recording = self._recording
        referee = self._referee
        rejected: list[Reply] = []
        ambiguous: list[Call] = []
        safeguards: list[Safeguard] = []
        while True:
            if recording.has_state and calls != list(recording.answers)[: len(calls)]:
                # A call that is no evidence must not shape the state that later calls see, on either side.
                with _blaming_the_source(), self._source_mode():
                    recording = self._completed(record_again(self._recorder, calls, recording.budget))
                referee = self._referee_for(recording)
                calls = list(recording.answers)
            evidence = Evidence(ambiguous=ambiguous, safeguards=safeguards)
            self._reclaim_memory()
            replies = list(self._replies(load(), calls, recording, tolerance, evidence))
            scales = Scales(referee, tolerance, terms.can_add, evidence, rejected)
            referee.begin_with_smallest([dispute for reply in replies for dispute in reply.disputes])
            in_turn = with_progress(replies, "verifying: judging call", self._progress)
            set_aside = scales.settle(in_turn, has_state=recording.has_state)
            referee.rest()
            if set_aside is None or set_aside is calls[-1]:
                evidence.warnings += warnings_for(rejected)
                evidence.rejected = [reply.call for reply in rejected]
                return evidence
            calls = [call for call in calls if call is not set_aside]

    def conclude(self, evidence: Evidence, dtype: str | None) -> Verification:
        """The account with a verdict, for a comparison that has no other check."""
        verification = self.account(evidence, dtype)
        if not evidence.passed:
            verification.checks.append(CheckRecord(EQUIVALENCE, "failed"))
        elif reason := evidence.why_no_proof():
            verification.checks.append(CheckRecord(EQUIVALENCE, "not_run", reason))
        else:
            verification.checks.append(CheckRecord(EQUIVALENCE, "passed"))
        conclude_comparison(verification)
        return verification

    def account(self, evidence: Evidence, dtype: str | None) -> Verification:
        """The evidence as the report has it."""
        plan = self.plan
        kinds = collections.Counter(str(call.kind) for call in evidence.answered if not call.must_be_answered)
        verification = Verification(
            inputs_from=plan.inputs.origin,
            inputs=describe(plan.inputs.samples[0], plan.inputs.free_axes),
            second_sizes=plan.second_sizes,
            small_sizes=plan.small_sizes,
            calls=len(evidence.answered) + (not evidence.passed),
            outputs=evidence.outputs,
            unreached_methods=plan.unreached_methods,
            dtype=dtype,
            probes=dict(kinds),
            ambiguous_probes=[call.label for call in evidence.ambiguous],
            unprobed=plan.unprobed,
            referee=list(evidence.refereed.values()),
            by_precedent=[call.label for call in evidence.by_precedent],
            within_a_step=sorted(evidence.stepped),
            random_outputs=sorted(evidence.random),
        )
        worst = verification.worst
        if worst and (evidence.substantial or not evidence.passed):
            verification.tolerance = {"rtol": worst.rtol, "atol": worst.atol}
        return verification

    def limits(self, evidence: Evidence) -> Iterator[str]:
        """Warnings of what the calls cannot show."""
        if axes := self.plan.rigid_axes:
            yield f"compared at one size only of {listing(axes)}: no other that was tried is accepted"
        if methods := self.plan.unreached_methods:
            yield f"not verified, for want of inputs: {listing(methods)}"
        if never_by_value := sorted(evidence.random - evidence.substantial):
            yield f"random by design, so only shape and dtype were compared: {listing(never_by_value)}"
        if sometimes_by_value := sorted(evidence.random & evidence.substantial):
            yield f"random by design, so compared by value only in calls without noise: {listing(sometimes_by_value)}"
        if self._recording.is_random and not self._has_other_kernels and not evidence.random:
            yield "the model is random by design; both files were run with the same seeds"
        vacuous = sorted(evidence.worst_by_output.keys() - evidence.substantial - evidence.random)
        if vacuous and evidence.substantial and evidence.passed:
            yield f"empty or NaN in every call, and so not verified: {listing(vacuous)}"

    def _reference(self) -> Runner:
        self._reclaim_memory()
        return self._load_reference()

    def _recorder(self) -> Recorder:
        return Recorder(self._reference(), self._shelf)

    def _referee_for(self, recording: Recording) -> Referee:
        reruns = Reruns(self._reference, recording, self._shelf)
        return Referee(reruns, has_other_kernels=self._has_other_kernels, is_for_large_model=self._is_large)

    def _record(self, scope: Scope | None) -> Recording:
        is_stateless = scope is not None and self._spares_repeats and not scope.may_have_state
        recorder = self._recorder()
        calls = self._given_calls(is_stateless=is_stateless)
        for call in with_progress(calls, "verifying: the source's call", self._progress):
            # A watcher may change how torch rounds, which two torch files would otherwise do alike.
            if is_stateless and self._has_other_kernels and call is calls[0]:
                recorder.make_watched(call)
            else:
                recorder.make(call)
        if scope is None or not calls:
            return Recording(recorder.answers, has_state=True)
        explore(self.plan, scope, recorder, self._progress)
        recording = Recording(recorder.answers, recorder.budget)
        probes = [call for call in recording.answers if call.is_made_up]
        if recording.is_random or (not is_stateless and recorder.shows_state()):  # draws would hide it
            del recorder
            return record_again(self._recorder, [*self.plan.calls, *probes], recording.budget)
        if self._spares_repeats and len(probes) >= CALLS_IN_A_ROW:
            # State that only a candidate has shows in the probes.
            recording.answers = {call: answer for call, answer in recording.answers.items() if not call.is_repeat}
        return recording

    def _given_calls(self, *, is_stateless: bool) -> list[Call]:
        calls = self.plan.calls
        if is_stateless:
            return [call for call in calls if not call.is_repeat]
        if self._spares_repeats:
            # The first input's repeats are enough to tell whether there is state.
            return [call for call in calls if not call.is_repeat or call.sample is calls[0].sample]
        return calls

    def _completed(self, recording: Recording) -> Recording:
        """Two torch files draw the same numbers from one seed, but onnxruntime has its own generator."""
        if recording.is_random and self._has_other_kernels:
            find_random_results(self._reference(), recording)
        return recording

    def _replies(
        self, candidate: Runner, calls: list[Call], recording: Recording, tolerance: Tolerance, evidence: Evidence
    ) -> Iterator[Reply]:
        fatal = fatal_calls(candidate, [call for call in calls if call.kind is Kind.EMPTY])
        for call in with_progress(calls, "verifying: the file's call", self._progress):
            reply = Reply(call)
            if call in fatal:
                reply.is_fatal = True
                reply.rejection = "it ends the process"
                yield reply
                continue
            try:
                actual = make_call(candidate, call).results
            except Exception as error:  # a file rejects an input with whatever its runtime raises
                if is_out_of_memory(error) and call.must_be_answered:
                    raise
                reply.rejection = cause_of(error)
            else:
                evidence.first_results = evidence.first_results or actual
                self._judge(reply, recording, actual, tolerance, evidence)
            yield reply
            is_beyond_appeal = not call.is_made_up and any(dispute.record.mismatch for dispute in reply.disputes)
            if is_beyond_appeal or (reply.rejection and (call.must_be_answered or recording.has_state)):
                return

    def _judge(
        self, reply: Reply, recording: Recording, actual: Results, tolerance: Tolerance, evidence: Evidence
    ) -> None:
        call = reply.call
        expected = recording.answers[call].results
        if mismatch := mismatch_in_form(expected, actual, changes_format=self._changes_engine):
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
                reply.disputes.append(Dispute(call, name, wanted, self._shelf.keep_value(found), record, floor))
            else:
                reply.records.append(record)
            if not is_vacuous(wanted):
                reply.substantial.add(label)


@contextlib.contextmanager
def _blaming_the_source() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the model's own, of any class
        if is_out_of_memory(error):
            raise
        hint = "The model must accept its inputs several times in a row. Check them, or use --no-verify."
        raise UsageError(f"the source fails during the calls that verify it: {cause_of(error)}", hint) from error
