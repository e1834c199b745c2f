"""The operator check in another runtime: the same calls, values and judge as in onnxruntime."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy
import onnx_ir as ir
import torch
from torch import Tensor, fx

from freezecli.core.safeguards import CheckedOperands, OtherForm
from freezecli.formats.exported.graph.nodes import operator_name
from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.checking.check import Checker, WrongForm
from freezecli.formats.onnx.checking.running import FormRunner, in_onnxruntime, model_of
from freezecli.formats.onnx.flat import infer_shapes
from freezecli.formats.onnx.portable.forms import use_forms
from freezecli.formats.onnx.portable.plain import use_plain_nodes
from freezecli.formats.onnx.running.sessions import as_array
from freezecli.formats.onnx.translating.lowering import Lowering, NoTranslation
from freezecli.jobs.porting.exactness import exact_calls
from freezecli.jobs.porting.trials import Feeds, Trials, difference_of
from freezecli.report.data import OperatorCheck
from freezecli.runtimes.child.process import RuntimeFailure
from freezecli.runtimes.further import Array, Loading
from freezecli.verify.calling import repeatable
from freezecli.verify.compare import Tolerance

# float32 holds every integer up to this. Some runtimes compute all integers in it, or in 32 bits.
LARGEST_COMMON_INTEGER = 1 << 24
# A runtime that fails this often on a call, and has never answered it, cannot run it alone.
MOST_FAILURES = 3


class _NoEvidence(Exception):
    """The runtime's answer to these operands is not to be judged."""


@dataclass(frozen=True)
class WrongCall:
    call: fx.Node
    difference: str
    # Its nodes, and the operands that show it.
    model: ir.Model
    feeds: Feeds


@dataclass
class CallsReport:
    record: OperatorCheck = field(default_factory=OperatorCheck)
    # The first. The calls after it have not been checked.
    wrong: WrongCall | None = None
    # For the operators that differ only on NaN or infinity.
    safeguards: list[CheckedOperands] = field(default_factory=list)
    # The operators that are not exact on integers beyond LARGEST_COMMON_INTEGER.
    inexact: set[str] = field(default_factory=set)
    # The operators that the runtime does not run alone.
    unanswered: set[str] = field(default_factory=set)
    is_objected_to: bool = False


def own_calls(lowering: Lowering) -> list[fx.Node]:
    """Without the smaller copies that checking has made of them."""
    return [call for call in lowering.calls.values() if call.graph.owning_module is not None]


def nodes_of(call: fx.Node, lowering: Lowering) -> list[str] | None:
    """The ONNX operators that a call becomes, or None if it has no translation."""
    try:
        with _torch.assuming_nothing(lowering.mode):
            return [node.op_type for node in model_of(call, lowering).graph.all_nodes()]
    except NoTranslation:
        return None


def check_calls(
    trials: Trials | None,
    lowering: Lowering,
    calls: Iterable[fx.Node],
    forms: Sequence[OtherForm],
    report: CallsReport | None = None,
) -> CallsReport:
    """In one runtime or, without `trials`, in onnxruntime. It adds to an earlier `report`, up to a wrong call."""
    report = report or CallsReport()
    report.wrong = None
    loader = _Loader(trials, forms, report)
    exact = exact_calls({call.graph for call in own_calls(lowering)}) if trials else None
    checker = Checker(lowering, load=loader.load, exact_calls=exact)
    with repeatable(0), _torch.assuming_nothing(lowering.mode):
        for call in calls:
            loader.pins = False
            report.wrong = _check(checker, loader, call)
            if report.wrong and trials is not None:
                loader.pins = True
                report.wrong = _check(checker, loader, call, earlier=report.wrong)
            if report.wrong:
                break
    report.safeguards += checker.safeguards
    record = report.record
    record.unchecked = sorted({*record.unchecked, *checker.record.unchecked, *report.unanswered})
    return report


def _check(checker: Checker, loader: "_Loader", call: fx.Node, earlier: WrongCall | None = None) -> WrongCall | None:
    """`earlier` stands unless the runtime now answers."""
    record = loader.report.record
    runs_before = record.runs
    loader.model = None
    try:
        checker.check(call)
    except WrongForm as error:
        assert loader.model is not None
        return WrongCall(call, error.difference, loader.model, loader.feeds)
    if record.runs > runs_before:
        record.calls += 1
        return None
    if loader.model is not None and (loader.trials is None or loader.trials.can_run):
        loader.report.unanswered.add(operator_name(call))
    return earlier


@dataclass
class _Loader:
    """Gives the checker each call's nodes, as the file will have them, to run in one runtime."""

    trials: Trials | None
    forms: Sequence[OtherForm]
    report: CallsReport
    # Whether weights and numbers are constants, as in a file. That takes a load for each run, so it is the second try.
    pins: bool = False
    # The last graph that was loaded, and the last operands that it answered.
    model: ir.Model | None = None
    feeds: Feeds = field(default_factory=dict)

    def load(self, model: ir.Model, call: fx.Node) -> FormRunner:
        use_plain_nodes(model)
        use_forms(model, self.forms)
        infer_shapes(model)
        self.model = model
        if self.trials is None:
            return functools.partial(self._counted, in_onnxruntime(model, call))
        if self.trials.objected_node(model):
            self.report.is_objected_to = True
        if not self.trials.can_run:
            raise _NoEvidence
        return _InChild(self, self.trials, model, call).run

    def _counted(self, run: FormRunner, operands: Mapping[str, Tensor]) -> Sequence[Tensor]:
        results = run(operands)
        self.report.record.runs += 1
        return results


class _InChild:
    def __init__(self, loader: _Loader, trials: Trials, model: ir.Model, call: fx.Node) -> None:
        self._loader = loader
        self._trials = trials
        self._model = model
        self._call = call
        self._general = None if loader.pins else self._loaded(model)
        self._has_answered = False
        self._failures = 0

    def run(self, operands: Mapping[str, Tensor]) -> list[Tensor]:
        if self._failures >= MOST_FAILURES and not self._has_answered:
            raise _NoEvidence
        arrays = {name: as_array(value) for name, value in operands.items()}
        try:
            model, feeds, results = self._answer(arrays)
        except RuntimeFailure:
            self._failures += 1
            if not self._has_answered:
                self._general = None
            raise
        self._has_answered = True
        if any(map(_has_large_integers, arrays.values())):
            self._excuse_inexact_integers(model, feeds, results)
        self._loader.model = model
        self._loader.feeds = feeds
        self._loader.report.record.runs += 1
        return list(map(torch.from_numpy, results))

    def _answer(self, arrays: Feeds) -> tuple[ir.Model, Feeds, list[Array]]:
        if self._general is not None:
            return self._model, arrays, self._trials.child.run(self._general, arrays)
        model = self._pinned(arrays)
        with self._trials.written(model) as loading:
            feeds = {name: arrays[name] for name in loading.inputs}
            return model, feeds, self._trials.child.run(loading, feeds)

    def _loaded(self, model: ir.Model) -> Loading | None:
        loading = self._trials.write(model)
        try:
            self._trials.child.load(loading)
        except RuntimeFailure:
            return None
        return loading

    def _pinned(self, feeds: Feeds) -> ir.Model:
        """With every size fixed, and with constants for the operands that are weights or numbers in the model."""
        model = self._model.clone()
        graph = model.graph
        for value, operand in zip(list(graph.inputs), self._call.all_input_nodes, strict=True):
            array = feeds[str(value.name)]
            value.shape = ir.Shape(array.shape)
            is_known = operand.op == "get_attr" or not isinstance(operand.meta["val"], Tensor)
            if is_known and len(graph.inputs) > 1:
                graph.inputs.remove(value)
                value.const_value = ir.tensor(array, name=value.name)
                graph.register_initializer(value)
        for value in [value for node in graph for value in node.outputs]:
            value.shape = None
        infer_shapes(model)
        return model

    def _excuse_inexact_integers(self, model: ir.Model, feeds: Feeds, results: list[Array]) -> None:
        expected = self._trials.in_onnxruntime(model, feeds)
        if expected and difference_of(expected, results, Tolerance(atol=0.0)):
            self._loader.report.inexact.add(operator_name(self._call).removeprefix("aten::"))
            raise _NoEvidence


def _has_large_integers(array: Array) -> bool:
    return array.dtype.kind in "iu" and bool((numpy.abs(array) > LARGEST_COMMON_INTEGER).any())
