"""The one verifier: two runners and a plan in, evidence out. Jobs, `diff`, tuning and blame all call it."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.base.file_formats import Format
from freezecli.base.names import listing
from freezecli.core.model import Runner
from freezecli.core.results import Results, without_fields
from freezecli.report.data import OutputRecord, Verification
from freezecli.verify.calling import make_calls
from freezecli.verify.compare import Tolerance, compare, mismatch_in_kind
from freezecli.verify.inputs.samples import describe
from freezecli.verify.plan import Call, Plan

OTHER_SEEDS = (1000, 2000)


@dataclass
class Evidence:
    """How a candidate answered, up to the first call that it failed."""

    worst_by_output: dict[str, OutputRecord] = field(default_factory=dict)
    failed_call: Call | None = None
    first_results: Results | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.failed_call is None

    @property
    def outputs(self) -> list[OutputRecord]:
        return list(self.worst_by_output.values())

    def add(self, record: OutputRecord, call: Call) -> None:
        known = self.worst_by_output.get(record.name)
        if known is None or record.severity > known.severity:
            self.worst_by_output[record.name] = record
        if record.severity > 1:
            self.failed_call = call


class Verifier:
    """Makes the plan's calls on the reference once, and then holds any number of candidates to its answers.

    The reference is dropped before a candidate is loaded, so that a large model is in memory once at a time.
    `formats` are the reference's and the candidates'. Without `same_form`, other names or containers only warn.
    """

    def __init__(
        self, load_reference: Callable[[], Runner], plan: Plan, formats: Sequence[Format], *, same_form: bool = True
    ) -> None:
        self.plan = plan
        self._same_form = same_form
        self._changes_format = len(set(formats)) > 1
        # Outputs that depend on the seed, where the two cannot share one. Only shapes and dtypes are compared.
        self.random_outputs: set[str] = set()
        try:
            answers = list(make_calls(load_reference(), plan.calls))
            self.expected = [answer.results for answer in answers]
            self.is_random = any(answer.drew_random_numbers for answer in answers)
            if self.is_random and Format.ONNX in formats:
                for seed in OTHER_SEEDS:
                    self.random_outputs.update(self._changed_by(seed, load_reference()))
        except Exception as error:
            hint = "The model must accept its inputs several times in a row. Check them, or use --no-verify."
            raise UsageError(f"the source fails during the calls that verify it: {cause_of(error)}", hint) from error

    def check(self, candidate: Runner, tolerance: Tolerance) -> Evidence:
        evidence = Evidence()
        answers = make_calls(candidate, self.plan.calls)
        for call, expected in zip(self.plan.calls, self.expected, strict=True):
            try:
                actual = next(answers).results
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                if call.may_be_refused:
                    evidence.warnings.append(
                        f"the file rejects {call.label}, which the source accepts: {cause_of(error)}"
                    )
                else:
                    evidence.add(_fault(call.method, f"it raises: {cause_of(error)}", call, tolerance), call)
                break
            evidence.first_results = evidence.first_results or actual
            self._judge(call, expected, actual, tolerance, evidence)
            if not evidence.passed:
                break
        return evidence

    def conclude(self, evidence: Evidence, dtype: str | None) -> Verification:
        """The evidence as the report has it."""
        plan = self.plan
        verification = Verification(
            inputs_from=plan.inputs.origin,
            inputs=describe(plan.inputs.samples[0], plan.inputs.free_axes),
            second_sizes=plan.second_sizes,
            calls=len(plan.calls),
            outputs=evidence.outputs,
            unreached_methods=plan.unreached_methods,
            dtype=dtype,
        )
        if worst := verification.worst:
            verification.status = "passed" if evidence.passed else "failed"
            verification.tolerance = {"rtol": worst.rtol, "atol": worst.atol}
        else:
            verification.reason = "the model is random by design" if self.is_random else "the model returns nothing"
        return verification

    def limits(self) -> Iterator[str]:
        """Warnings of what the calls cannot show."""
        if axes := self.plan.rigid_axes:
            yield f"compared at one size only of {listing(axes)}: no other that was tried is accepted"
        if methods := self.plan.unreached_methods:
            yield f"not verified, for want of inputs: {listing(methods)}"
        if self.random_outputs:
            yield f"random by design, so only shape and dtype were compared: {listing(sorted(self.random_outputs))}"
        elif self.is_random:
            yield "the model is random by design; both files were run with the same seeds"

    def _changed_by(self, seed: int, reference: Runner) -> Iterator[str]:
        for first, second in zip(self.expected, make_calls(reference, self.plan.calls, seed), strict=True):
            for name, value in first.values.items():
                if compare(name, value, second.results.values.get(name), Tolerance(0, 0), "").severity:
                    yield name

    def _judge(self, call: Call, expected: Results, actual: Results, tolerance: Tolerance, evidence: Evidence) -> None:
        if mismatch := self._mismatch_in_form(expected, actual):
            if self._same_form or len(actual.values) != len(expected.values):
                evidence.add(_fault(call.method, mismatch, call, tolerance), call)
                return
            if call is self.plan.calls[0]:
                evidence.warnings.append(f"the results differ in form: {mismatch}")
        # Results pair by name, or else by position.
        names = expected.values if expected.values.keys() == actual.values.keys() else actual.values
        for (name, wanted), own_name in zip(expected.values.items(), names, strict=True):
            found = actual.values[own_name]
            label = name if call.method == "forward" else f"{call.method}: {name}"
            if name not in self.random_outputs:
                evidence.add(compare(label, wanted, found, tolerance, call.label), call)
            elif isinstance(wanted, torch.Tensor) and (mismatch := mismatch_in_kind(wanted, found)):
                evidence.add(_fault(label, mismatch, call, tolerance), call)

    def _mismatch_in_form(self, expected: Results, actual: Results) -> str | None:
        if len(actual.values) != len(expected.values):
            return f"it has {len(actual.values)} results, not {len(expected.values)}"
        if None not in (expected.structure, actual.structure) and actual.structure != expected.structure:
            # `convert` returns plain tuples for named ones, so that its file loads without the author's class.
            if self._changes_format and actual.structure == without_fields(expected.structure):
                return None
            return f"it returns {actual.structure}, not {expected.structure}".replace("Ellipsis", "...")
        for wanted, found in zip(expected.values, actual.values, strict=True):
            # In ONNX a result gets a suffix if an input or a weight has its name.
            if not re.fullmatch(re.escape(wanted.rstrip("_")) + r"(_*|_\d+)", found):
                return f"it has a result named '{found}' in the place of '{wanted}'"
        return None


def _fault(name: str, mismatch: str, call: Call, tolerance: Tolerance) -> OutputRecord:
    return OutputRecord(name, 0.0, 0.0, *tolerance.for_dtype(torch.float32), call.label, mismatch)
