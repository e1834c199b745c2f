"""The step that quantizes. Every layer starts in its narrowest form, and the most harmful are widened in turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from freezecli.base.errors import UnsupportedError, UsageError, VerificationError
from freezecli.base.names import listing, module_label
from freezecli.core.model import Sample
from freezecli.core.results import Results
from freezecli.core.steps import Context
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.quantizing.layers import Layer, find_layers
from freezecli.formats.onnx.quantizing.quantizer import SWITCH, Quantizer
from freezecli.formats.onnx.quantizing.schemes import Form
from freezecli.formats.onnx.running.runner import OnnxRunner
from freezecli.jobs.quantizing.limits import Limits, Reading
from freezecli.report.data import LayerError, Quantization, WiderLayer
from freezecli.verify.inputs.holdout import Split
from freezecli.verify.metrics import measure

# The held-out inputs are few, so the search goes on a little past the gate, to this share of the loss that it allows.
MARGIN = 0.8
MOST_ROUNDS_FOR_MARGIN = 2
# A file with more of its weights in float32 is not what was asked for.
MOST_FLOAT_SHARE = 0.5
MOST_CALLS_TO_JUDGE = 4
# What a step to each form costs in time or size, for each weight, relative to going from integers to floats.
STEP_COSTS = {Form.INT8_BY_ROW: 0.15, Form.WEIGHTS: 1.0, Form.FLOAT: 2.0}
MOST_BLAMED = 3


@dataclass(frozen=True)
class _Outcome:
    choice: dict[Layer, Form]
    held_out: Reading
    # The worse of the calibration inputs and the held-out ones.
    severity: float


def quantize(split: Split, draft: OnnxDraft, context: Context) -> OnnxDraft:
    recipe = context.recipe
    assert recipe.quantize is not None
    layers = find_layers(draft.model, recipe.keep_float32)
    if not layers:
        hint = "It takes the constant float32 weights of linear, convolution, recurrent and embedding layers."
        error = UsageError if recipe.keep_float32 or recipe.preserve or recipe.preserve_parameters else UnsupportedError
        raise error(f"--quantize finds no layer to quantize in {context.source.path}", hint)
    quantizer = Quantizer(draft, layers, recipe.quantize, split.calibration, context.progress)
    record = Quantization(recipe.quantize, "", Limits(recipe).by_gate)
    context.report.quantization = record
    search = _Search(quantizer, draft, split, context)
    choice = search.run()
    record.layers = {str(form): count for form in Form if (count := list(choice.values()).count(form))}
    context.report.layer_errors = [
        LayerError(layer.module or str(layer.weight.name), quantizer.error(layer, form) ** 0.5)
        for layer, form in choice.items()
    ]
    record.wider = [
        WiderLayer(layer.module, str(layer.weight.name), str(form), search.harms[layer])
        for layer, form in choice.items()
        if form is not quantizer.ladders[layer][0]
    ]
    return quantizer.quantized(choice)


class _Search:
    def __init__(self, quantizer: Quantizer, draft: OnnxDraft, split: Split, context: Context) -> None:
        self._quantizer = quantizer
        self._context = context
        self._limits = Limits(context.recipe)
        self._samples = split.calibration[:MOST_CALLS_TO_JUDGE] or split.held_out, split.held_out
        self._expected = self._results(draft) if self._limits.by_gate else []
        self._narrowest = {layer: forms[0] for layer, forms in quantizer.ladders.items()}
        # The loss when only that layer is quantized, in its narrowest form.
        self.harms: dict[Layer, float] = {}

    def run(self) -> dict[Layer, Form]:
        choice, outcomes = self._narrowest, list[_Outcome]()
        while self._limits.by_gate and (outcome := self._judge(choice, len(outcomes) + 1)):
            outcomes.append(outcome)
            passing = [each for each in outcomes if each.held_out.severity <= 1]
            if outcome in passing and outcome.severity <= MARGIN:
                break
            # Doubling the least number of steps bounds the rounds, where the estimates are poor.
            wider = self._widened(choice, MARGIN / outcome.severity, least_steps=2 ** len(outcomes) // 4)
            if len(passing) > MOST_ROUNDS_FOR_MARGIN or wider == choice:
                if not passing:
                    raise self._failure(min(outcomes, key=lambda each: each.held_out.severity))
                return passing[0].choice
            choice = wider
        return choice

    def _results(self, draft: OnnxDraft) -> list[list[Results]]:
        runner = draft.runner()
        return [list(_run(runner, samples)) for samples in self._samples]

    def _judge(self, choice: dict[Layer, Form], number: int) -> _Outcome | None:
        """None if every output is empty."""
        draft = self._quantizer.quantized(choice)
        self._context.progress(f"quantizing: measuring attempt {number}")
        runner = draft.runner()
        seen, held_out = (
            self._limits.worst(measure(samples, expected, _run(runner, samples), self._context.source.decoder))
            for samples, expected in zip(self._samples, self._expected, strict=True)
        )
        if held_out is None:
            return None
        return _Outcome(choice, held_out, max(held_out.severity, seen.severity if seen else 0))

    def _measure_harms(self) -> None:
        layers, sample = self._quantizer.layers, self._samples[0][0]
        runner = self._quantizer.switchable(self._narrowest).runner()
        for index, layer in enumerate(layers):
            self._context.progress(f"quantizing: the harm of layer {index + 1} of {len(layers)}")
            results = _run(runner, [sample | {SWITCH: torch.tensor(index)}])
            metrics = measure(self._samples[0][:1], self._expected[0][:1], results, self._context.source.decoder)
            self.harms[layer] = self._limits.loss(metrics)

    def _harm(self, layer: Layer, form: Form) -> float:
        """Estimated from the harm that was measured, and the error that each form leaves in the layer's own result."""
        error, measured = (self._quantizer.error(layer, each) for each in (form, self._narrowest[layer]))
        return self.harms[layer] * min(error / measured if measured else 0, 1)

    def _widened(self, start: dict[Layer, Form], share: float, least_steps: int) -> dict[Layer, Form]:
        """Widen where it buys most for its cost, until the harms add up to this share of what they were."""
        if not self.harms:
            self._measure_harms()
        choice = dict(start)
        harms = {layer: self._harm(layer, form) for layer, form in choice.items()}
        wanted, steps = sum(harms.values()) * max(share * 0.95, 0.25), 0
        while (sum(harms.values()) > wanted or steps < max(least_steps, 1)) and (options := self._next_forms(choice)):
            layer = max(options, key=lambda each: harms[each] / (STEP_COSTS[options[each]] * each.size**0.5))
            choice[layer], steps = options[layer], steps + 1
            harms[layer] = self._harm(layer, choice[layer])
        return choice

    def _next_forms(self, choice: dict[Layer, Form]) -> dict[Layer, Form]:
        room = MOST_FLOAT_SHARE * sum(layer.size for layer in choice)
        room -= sum(layer.size for layer, form in choice.items() if form is Form.FLOAT)
        options = {}
        for layer, form in choice.items():
            ladder = self._quantizer.ladders[layer]
            for wider in ladder[ladder.index(form) + 1 :][:1]:
                if wider is not Form.FLOAT or layer.size <= room:
                    options[layer] = wider
        return options

    def _failure(self, best: _Outcome) -> VerificationError:
        harms = {layer: self._harm(layer, form) for layer, form in best.choice.items() if form is not Form.FLOAT}
        blamed = sorted(harms, key=lambda layer: -harms[layer])[:MOST_BLAMED]
        names = dict.fromkeys(module_label(each.module) if each.module else f"'{each.weight.name}'" for each in blamed)
        record = self._context.report.quantization
        assert record is not None
        record.blamed = [each.module or str(each.weight.name) for each in blamed]
        return VerificationError(
            f"gate {best.held_out.gate} failed: with up to half the weights in float32, the best is {best.held_out}",
            f"Most of the loss is in {listing(list(names))}.\nExempt them with --keep-float32, or ease the gate.",
        )


def _run(runner: OnnxRunner, samples: Sequence[Sample]) -> Iterator[Results]:
    runner.reset()
    for sample in samples:
        yield runner.call("forward", sample)
