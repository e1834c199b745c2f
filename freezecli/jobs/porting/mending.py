"""Find what makes a graph or an operator right in a runtime. A job then runs again with that, and verifies it anew."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir
from torch import fx

from freezecli.core.safeguards import CheckedOperands, OtherForm, OtherRoute, Route, Safeguard
from freezecli.formats.exported.graph.nodes import operator_name
from freezecli.formats.onnx.passes.reading import opset_of
from freezecli.formats.onnx.portable.forms import JOINED_LATER, forms_for, free_forms_of, use_forms
from freezecli.formats.onnx.translating.emitter import OPERATOR
from freezecli.formats.onnx.translating.lowering import Lowering
from freezecli.jobs.porting.locating import Fault, locate
from freezecli.jobs.porting.operators import CallsReport, check_calls, nodes_of, own_calls
from freezecli.jobs.porting.trials import Failure, Feeds, Symptom, Trials, difference_of
from freezecli.verify.compare import Tolerance


@dataclass
class Mender:
    all_trials: Sequence[Trials]
    # What the file has been written with already.
    in_force: Sequence[Safeguard]
    # What the file was translated with, if it was.
    lowering: Lowering | None = None
    needs: list[Safeguard] = field(default_factory=list)

    @property
    def forms(self) -> list[OtherForm]:
        return [safeguard for safeguard in (*self.in_force, *self.needs) if isinstance(safeguard, OtherForm)]

    def need(self, safeguard: Safeguard) -> None:
        if self._is_new(safeguard):
            self.needs.append(safeguard)

    def mend_graph(self, trials: Trials, model: ir.Model, feeds: Feeds, tolerance: Tolerance | None) -> Fault | None:
        """Swap forms in `model` until the runtime is right on `feeds`. Returns a fault that nothing mends."""
        use_forms(model, [safeguard for safeguard in self.needs if isinstance(safeguard, OtherForm)])
        while failure := trials.failure(model, feeds, tolerance):
            if failure.symptom is not Symptom.WRONG:
                tolerance = None  # whether a later difference is more than rounding is for verification to say
            fault = locate(trials, model, feeds, tolerance, failure)
            if fault is None:
                return None
            forms = self._forms_that_mend(trials, fault, tolerance)
            if not forms and fault.uncut is not None:
                # Cutting hides what a runtime knows of the sizes, and a form may rely on that.
                uncut = dataclasses.replace(fault, model=fault.uncut, feeds=feeds)
                forms = self._forms_that_mend(trials, uncut, tolerance, among=fault.model)
            if not forms and self._joining_later_helps(fault, model):
                forms = [JOINED_LATER]
            if not forms:
                return None if self._take_route_around(trials, fault) else fault
            self.needs += [form.because_of(trials.name) for form in forms]
            use_forms(model, forms)
        return None

    def mend_call(self, trials: Trials, call: fx.Node, model: ir.Model) -> bool:
        """For a call whose nodes, in `model`, give other results than torch's kernel."""
        assert self.lowering is not None
        for route, lowering in self._other_routes(operator_name(call)):
            if self._is_right_everywhere(trials, lowering, self._calls_of(route.operator), self.forms):
                self._take(route, lowering, trials)
                return True
        for form in filter(self._is_new, forms_for(model.graph.all_nodes(), opset_of(model))):
            if self._is_right_everywhere(trials, self.lowering, [call], [*self.forms, form]):
                self.needs.append(form.because_of(trials.name))
                return True
        return False

    def mend_special(self, trials: Trials, check: CheckedOperands) -> None:
        """For an operator that is wrong only on NaN or infinity: a form that costs nothing, or else the check."""
        assert self.lowering is not None
        calls = self._calls_of(f"aten::{check.operator}")
        operators = [name for call in calls for name in nodes_of(call, self.lowering) or ()]
        for form in free_forms_of(operators):
            report = check_calls(trials, self.lowering, calls, [*self.forms, form])
            if not (report.wrong or report.unanswered or check in report.safeguards):
                self.need(form.because_of(trials.name))
                return
        self.need(check)

    def _is_new(self, safeguard: Safeguard) -> bool:
        return safeguard not in self.in_force and safeguard not in self.needs

    def _forms_that_mend(
        self, trials: Trials, fault: Fault, tolerance: Tolerance | None, among: ir.Model | None = None
    ) -> list[OtherForm]:
        """One form, or two if the first only gets the runtime as far as another failure.

        With `among`, only the operators of that smaller graph are swapped, and one at a time.
        """
        for first, once in self._variants(fault.model, among or fault.model):
            failure = trials.failure(once, fault.feeds, tolerance)
            if failure is None and self._harms_nothing(trials, fault, once, tolerance):
                return [first]
            if among or failure is None or failure.is_like(fault.failure):
                continue
            for second, twice in self._variants(once, once):
                is_mended = trials.failure(twice, fault.feeds, tolerance) is None
                if is_mended and self._harms_nothing(trials, fault, twice, tolerance):
                    return [first, second]
        return []

    def _joining_later_helps(self, fault: Fault, model: ir.Model) -> bool:
        is_for_it = fault.node.op_type == JOINED_LATER.operator and self._is_new(JOINED_LATER)
        return is_for_it and use_forms(model.clone(), [JOINED_LATER]) > 0

    def _variants(self, model: ir.Model, among: ir.Model) -> Iterator[tuple[OtherForm, ir.Model]]:
        """The last node is the one at fault, so its forms come first."""
        operators = {node.op_type for node in among.graph.all_nodes()}
        nodes = reversed([node for node in model.graph.all_nodes() if node.op_type in operators])
        for form in filter(self._is_new, forms_for(nodes, opset_of(model))):
            variant = model.clone()
            if use_forms(variant, [form]):
                yield form, variant

    def _harms_nothing(self, trials: Trials, fault: Fault, variant: ir.Model, tolerance: Tolerance | None) -> bool:
        """onnxruntime answers as before, and no other runtime fails that did not."""
        before = trials.in_onnxruntime(fault.model, fault.feeds)
        after = trials.in_onnxruntime(variant, fault.feeds)
        if before is not None and (after is None or difference_of(before, after, tolerance or Tolerance())):
            return False
        return not any(
            other.failure(variant, fault.feeds, tolerance) and not other.failure(fault.model, fault.feeds, tolerance)
            for other in self.all_trials
            if other is not trials
        )

    def _take_route_around(self, trials: Trials, fault: Fault) -> bool:
        """Translate the operator that the node came from in a way that does without such a node."""
        operator = fault.node.meta.get(OPERATOR)
        if self.lowering is None or operator is None:
            return False
        calls = self._calls_of(operator)
        for route, lowering in self._other_routes(operator):
            avoids_it = all(fault.node.op_type not in (nodes_of(call, lowering) or ()) for call in calls)
            if avoids_it and self._is_right_everywhere(trials, lowering, calls, self.forms):
                self._take(route, lowering, trials)
                return True
        return False

    def _take(self, route: OtherRoute, lowering: Lowering, trials: Trials) -> None:
        self.needs.append(route.because_of(trials.name))
        self.lowering = lowering

    def _calls_of(self, operator: str) -> list[fx.Node]:
        assert self.lowering is not None
        return [call for call in own_calls(self.lowering) if operator_name(call) == operator]

    def _other_routes(self, operator: str) -> Iterator[tuple[OtherRoute, Lowering]]:
        """Those that can translate all of its calls, and give other nodes than the present one."""
        present = self.lowering
        assert present is not None
        calls = self._calls_of(operator)
        for route in filter(self._is_new, (OtherRoute(operator, route) for route in Route)):
            lowering = present.with_route(route)
            nodes = [nodes_of(call, lowering) for call in calls]
            if None not in nodes and nodes != [nodes_of(call, present) for call in calls]:
                yield route, lowering

    def _is_right_everywhere(
        self, trials: Trials, lowering: Lowering, calls: Sequence[fx.Node], forms: Sequence[OtherForm]
    ) -> bool:
        """In the runtime at fault and in onnxruntime, where the calls must also run, and in all others."""
        others = [other for other in self.all_trials if other is not trials]
        for place in [trials, None, *others]:
            report: CallsReport = check_calls(place, lowering, calls, forms)
            if report.wrong or report.is_objected_to or (report.unanswered and place not in others):
                return False
        return True


def as_fault(trials: Trials, report: CallsReport) -> Fault:
    """The smallest graph for a call that is wrong."""
    wrong = report.wrong
    assert wrong is not None
    failure = Failure(Symptom.WRONG, wrong.difference)
    # The operator check holds each element to its own size.
    fault = locate(trials, wrong.model, wrong.feeds, Tolerance(atol=0.0), failure)
    if fault is None:
        nodes = [node for node in wrong.model.graph if node.op_type != "Identity"] or list(wrong.model.graph)
        return Fault(trials.name, failure, wrong.model, wrong.feeds, nodes[-1])
    return Fault(trials.name, failure, fault.model, fault.feeds, fault.node)
