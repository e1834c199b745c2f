"""The step that quantizes. Every layer starts in its narrowest form, and the most harmful are widened in turn."""

import copy
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from freezecli.base.errors import UnsupportedError, UsageError, VerificationError
from freezecli.base.mapping import trim_heap
from freezecli.base.names import listing, module_label
from freezecli.core.examples import Batches, real_tokens
from freezecli.core.results import Results
from freezecli.core.steps import Context, Draft, Step
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.quantizing.layers import Layer, find_layers
from freezecli.formats.onnx.quantizing.leftovers import left_in_float
from freezecli.formats.onnx.quantizing.pieces import MOST_ROWS
from freezecli.formats.onnx.quantizing.quantizer import Choice, Quantizer
from freezecli.formats.onnx.quantizing.schemes import Form
from freezecli.formats.onnx.running.runner import OnnxRunner
from freezecli.jobs.quantizing.harms import estimate_harms
from freezecli.jobs.quantizing.limits import Limits, Reading
from freezecli.jobs.quantizing.widening import Widening
from freezecli.report.data import LayerError, OutputMetrics, Quantization, WiderLayer
from freezecli.verify.inputs.holdout import Split
from freezecli.verify.metrics import measure

# The examples that steer a search also judge its result. So it goes past the gate, to this share of the loss allowed.
MARGIN = 0.8
MOST_ROUNDS_FOR_MARGIN = 2
MOST_BLAMED = 3
EXAMPLES_FOR_HARMS = 4
# Text calibrates until its tokens times the model's parameters come to this, if that is more than the rows kept.
CALIBRATION_WORK = 2e11
# Fixed ranges must have seen the rare large values too.
STATIC_TOKENS_FACTOR = 4
# Of max_size, for what later stages add: checks for NaN, and --preprocess.
RESERVED_BYTES = 4096


@dataclass(frozen=True)
class _Outcome:
    choice: Choice
    reading: Reading


def enough_to_calibrate(batches: Batches, mode: str | None, parameters: int) -> Batches:
    """Of text, the first batches. They are in no order, and more would only take longer."""
    wanted = max(MOST_ROWS, CALIBRATION_WORK / max(parameters, 1))
    if mode == "int8-static":
        wanted *= STATIC_TOKENS_FACTOR
    for count, sample in enumerate(batches, start=1):
        mask = real_tokens(sample)
        if mask is None:
            break
        wanted -= int(mask.sum())
        if wanted <= 0:
            return batches[:count]
    return batches


class Search:
    """The first file is not measured here. Mostly it holds the gates, which its own checks then show."""

    def __init__(self, split: Split, finishing: Sequence[Step], context: Context) -> None:
        """`finishing` are the steps after this one, which count towards the size."""
        self._split = split
        self._finishing = finishing
        self._context = context
        self._limits = Limits(context.recipe)
        decoder = context.source.decoder
        self._left_out = {*context.report.verification.random_outputs, *(decoder.cache_outputs if decoder else ())}

    def start(self, draft: OnnxDraft, context: Context) -> OnnxDraft:
        """Fit the layers. They stay in their narrowest forms, unless max_size leaves bytes to spend."""
        recipe = context.recipe
        assert recipe.quantize_mode is not None
        self._model = draft.model
        layers = _layers_of(draft, context)
        self._quantizer = Quantizer(draft, layers, recipe.quantize_mode, self._split.calibration, context.progress)
        self._narrowest: Choice = {layer: forms[0] for layer, forms in self._quantizer.ladders.items()}
        self._choice: Choice = self._narrowest
        if recipe.gates.max_size is not None and Form.INT4 in self._choice.values():
            self._choice = self._within_size(self._choice, functools.partial(self._widening.spending, self._choice))
        return self.chosen(draft, context)

    def chosen(self, _: OnnxDraft, context: Context) -> OnnxDraft:
        """The graph as it is chosen now, which is also put in the report."""
        choice = self._choice
        record = Quantization(str(context.recipe.quantize), "", self._limits.by_gate)
        record.layers = {str(form): count for form in Form if (count := list(choice.values()).count(form))}
        record.left_in_float = left_in_float(self._model, choice, context.recipe.keep_float32)
        context.report.quantization = record
        context.report.layer_errors = []
        for layer, form in choice.items():
            error = self._quantizer.error(layer, form) ** 0.5
            when_narrowest = self._quantizer.error(layer, self._narrowest[layer]) ** 0.5
            context.report.layer_errors.append(LayerError(layer.name, error, when_narrowest))
            if form is not self._narrowest[layer]:
                record.wider.append(
                    WiderLayer(layer.module, str(layer.weight.name), str(form), self._widening.harms[layer])
                )
        return self._quantizer.quantized(choice)

    def widen(self, measured: Sequence[OutputMetrics]) -> bool:
        """Go on until the gates hold, from the first file's metrics if any. Returns whether the choice changed."""
        first = self._choice
        reading = self._limits.worst(measured)
        outcome = self._judge(first, 1) if reading is None else _Outcome(first, reading)
        outcomes = []
        while outcome is not None:
            outcomes.append(outcome)
            self._choice = outcome.choice
            severity = outcome.reading.severity
            if severity <= MARGIN:
                break
            passing = [earlier for earlier in outcomes if earlier.reading.severity <= 1]
            # Doubling the least number of steps bounds the rounds, where the estimates are poor.
            widen = functools.partial(self._widening.widened, self._choice, MARGIN / severity, 2 ** len(outcomes) // 4)
            wider = self._choice if len(passing) > MOST_ROUNDS_FOR_MARGIN else self._within_size(self._choice, widen)
            if wider == self._choice:
                if not passing:
                    raise self._failure(min(outcomes, key=lambda earlier: earlier.reading.severity))
                self._choice = passing[0].choice
                break
            outcome = self._judge(wider, len(outcomes) + 1)
        return self._choice != first

    @functools.cached_property
    def _widening(self) -> Widening:
        errors = {layer: self._quantizer.error(layer, form) for layer, form in self._narrowest.items()}
        return Widening(self._quantizer, estimate_harms(errors, self._losses))

    def _losses(self, groups: Sequence[Sequence[Layer]]) -> list[float]:
        """On examples that calibration saw, a range that is too narrow would do no harm."""
        batches = _first_few(self._split.held_out or self._split.calibration)
        expected, *found = self._quantizer.answers(batches, groups, self._left_out, "measuring each layer's harm")
        return [self._limits.loss(measure(batches, expected, actual)) for actual in found]

    @functools.cached_property
    def _expected(self) -> list[Results]:
        return self._quantizer.answers(self._split.held_out, [], self._left_out, "running the float graph")[0]

    def _judge(self, choice: Choice, number: int) -> _Outcome | None:
        """None if there is nothing to measure."""
        held_out = self._split.held_out
        if not held_out:
            return None
        expected = self._expected
        trim_heap()
        attempt = self._quantizer.quantized(choice)
        # As outputs, the caches of all layers would be in memory at once.
        graph = attempt.model.graph
        graph.outputs[:] = [value for value in graph.outputs if value.name not in self._left_out]
        actual = self._results(attempt.runner(), f"measuring attempt {number}")
        reading = self._limits.worst(measure(held_out, expected, actual))
        return None if reading is None else _Outcome(choice, reading)

    def _results(self, runner: OnnxRunner, label: str) -> Iterator[Results]:
        for number, sample in enumerate(self._split.held_out, start=1):
            self._context.progress(f"quantizing: {label}: {number} of {len(self._split.held_out)}")
            trim_heap()
            yield self._to_measure(runner.call("forward", sample))

    def _to_measure(self, results: Results) -> Results:
        return Results({name: value for name, value in results.values.items() if name not in self._left_out})

    def _within_size(self, start: Choice, widen: Callable[[float], Choice]) -> Choice:
        """`widen` is told how many bytes it may add. Its estimates are checked against the written file."""
        limit = self._context.recipe.gates.max_size
        if limit is None:
            return widen(math.inf)
        budget = float(limit - RESERVED_BYTES)
        room = budget - self._file_bytes(start)
        while room > 0:
            choice = widen(room)
            excess = self._file_bytes(choice) - budget
            if excess <= 0:
                return choice
            room -= max(excess, room / 100)
        return widen(0)

    def _file_bytes(self, choice: Choice) -> int:
        aside = dataclasses.replace(self._context, report=copy.deepcopy(self._context.report))
        draft: Draft = self._quantizer.quantized(choice)
        for step in self._finishing:
            draft = step.run(draft, aside)
        with tempfile.TemporaryDirectory(dir=self._context.scratch) as folder:
            draft.write(Path(folder, "draft.onnx"))
            return sum(path.stat().st_size for path in Path(folder).iterdir())

    def _failure(self, best: _Outcome) -> VerificationError:
        quantized = {layer: form for layer, form in best.choice.items() if form is not Form.FLOAT}
        blamed = sorted(quantized, key=lambda layer: -self._widening.harm(layer, quantized[layer]))[:MOST_BLAMED]
        names = dict.fromkeys(module_label(layer.module) if layer.module else f"'{layer.name}'" for layer in blamed)
        record = self._context.report.quantization
        assert record is not None
        record.blamed = [layer.name for layer in blamed]
        effort = "with up to half the weights in float32"
        remedy = "Exempt them with --keep-float32, or ease the gate."
        if self._widening.widened(best.choice, 0, 1, math.inf) != best.choice and self._context.recipe.gates.max_size:
            effort = "within max_size"
            remedy = "Raise max_size, or ease the gate."
        if best.reading.lacks_examples:
            remedy = "The estimate is within the gate, but its bound is not. Give more examples with --data."
        return VerificationError(
            f"gate {best.reading.gate} failed: {effort}, the best is {best.reading}",
            remedy,
            place=f"most of the loss is in {listing(list(names))}",
        )


def _layers_of(draft: OnnxDraft, context: Context) -> list[Layer]:
    recipe = context.recipe
    layers = find_layers(draft.model, recipe.keep_float32)
    if not layers:
        hint = "It takes the constant float32 weights of linear, convolution, recurrent and embedding layers."
        error = UsageError if recipe.keep_float32 or recipe.preserve or recipe.preserve_parameters else UnsupportedError
        raise error(f"--quantize finds no layer to quantize in {context.source.path}", hint)
    return layers


def _first_few(batches: Batches) -> Batches:
    """Those that harms are measured on."""
    count = 1
    while count < len(batches) and batches[:count].examples < EXAMPLES_FOR_HARMS:
        count += 1
    return batches[:count]
