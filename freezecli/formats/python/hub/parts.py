"""The blueprints of a hub model: one for most, and an encoder and a decoder for those that have both."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from transformers.exporters import DynamoConfig, DynamoExporter

from freezecli.base._torch import pytree
from freezecli.base.errors import FreezeError, UnsupportedError, UsageError, cause_of, is_out_of_memory
from freezecli.base.names import listing
from freezecli.base.origins import ENTRY_FILES
from freezecli.core.model import Decoder, FreeAxes, Hints, Sample
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.eager import nested
from freezecli.formats.python.hub import accounting, caching, sidecars
from freezecli.formats.python.hub.checkpoint import SMALL_FILES, WEIGHT_FILES, find_checkpoint
from freezecli.formats.python.hub.embedders import find_embedder
from freezecli.formats.python.hub.examples import BATCH, OPENINGS, PROSE, TEXTS_IN_A_CALL, Examples
from freezecli.formats.python.hub.feeding import Decoding, feeder_for
from freezecli.formats.python.hub.genai import GENAI_CONFIG, Generating
from freezecli.formats.python.hub.loading import load_model
from freezecli.formats.python.hub.sizing import Destination
from freezecli.formats.python.hub.stages import PROMPT_LENGTH
from freezecli.recipe.input_spec import TensorSpec, parse_input_spec
from freezecli.recipe.schema import Recipe

LENGTH, PAST, ENCODER_LENGTH = sympy.symbols("length past encoder_length")
PICTURE_SIDES = sympy.symbols("height width")
PROMPT_TOKENS = 16
OWN_TEXT_TOKENS = 96
VERIFIED_STEPS = 4

# Makes the `forward` that a file has, from the model that it is to call.
Adapt = Callable[[Any], caching.Forward]


def hub_blueprints(name: Path, recipe: Recipe, output: Path | None = None) -> list[Blueprint]:
    """`output` is where a job is going to write the model."""
    hub = _HubModel(name, recipe, output)
    with torch.no_grad():
        with _failing_as(functools.partial(_cannot_run, name)):
            hub.refuse_leaving_out()
            if hub.embedder or not hub.model.can_generate():
                return [hub.whole()]
        with _failing_as(functools.partial(_no_cache, name)):
            if hub.model.config.is_encoder_decoder:
                return hub.encoder_and_decoder()
            return [hub.decoder()]


@contextlib.contextmanager
def _failing_as(refusal: Callable[[str], UnsupportedError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever the model raises when it is called in a way that it is not made for
        if isinstance(error, FreezeError) or is_out_of_memory(error):
            raise
        raise refusal(cause_of(error)) from error


def _cannot_run(name: Path, cause: str) -> UnsupportedError:
    hint = "Write a function that builds it, and name that as net.py:function with --input."
    return UnsupportedError(f"{name} does not run on the inputs that are usual for its kind: {cause}", hint)


def _no_cache(name: Path, cause: str) -> UnsupportedError:
    hint = "Only a cache of keys and values can be written. `--task feature-extraction` writes the model without one."
    return UnsupportedError(f"{name} does not generate through a plain cache: {cause}", hint)


def _export(module: nn.Module, _: tuple[Any, ...], inputs: dict[str, Any], shapes: Any) -> ExportedProgram:
    config = DynamoConfig(dynamic_shapes=pytree.tree_map(shapes.__getitem__, inputs))
    return DynamoExporter().export_program(module, inputs, config)[0]  # type: ignore[no-any-return]


class _HubModel:
    def __init__(self, name: Path, recipe: Recipe, output: Path | None) -> None:
        self._recipe = recipe
        self._checkpoint, self.embedder = find_embedder(find_checkpoint(name, trust=recipe.trust), recipe.task)
        self._checkpoint.fetch(*SMALL_FILES)
        self._loaded = load_model(self._checkpoint, recipe.task, self.embedder, Destination.of(recipe, output))
        self.model = self._loaded.model
        self._examples = Examples(self._checkpoint, self.model)
        self._cache_errors: list[float] = []
        is_lossy = bool(recipe.quantize) or recipe.dtype not in (None, "float32")
        self._needs_calibration = is_lossy and not (recipe.input_files or recipe.data)

    def refuse_leaving_out(self) -> None:
        name = self._checkpoint.name
        task = self._recipe.task
        accounting.refuse_dropped_weights(name, self._loaded, head_is_chosen=bool(task or self.embedder))
        sample = self._examples.to_verify()[0]
        arguments = sample | _without_cache(self._examples)
        if self.model.config.is_encoder_decoder and self.model.can_generate():
            arguments["decoder_input_ids"] = _start_tokens(self.model, sample[self._examples.main_input])
        accounting.refuse_unread(name, self.model, list(sample), lambda: self.model(**arguments), task)

    def whole(self) -> Blueprint:
        examples = self._examples
        samples = examples.to_verify()
        free_axes = examples.free_axes(samples[0])
        calibration = examples.to_calibrate()
        defaults: Sample = {}
        if self.embedder and self.embedder.excludes_prompts:
            defaults[PROMPT_LENGTH] = torch.tensor([examples.prompt_length(self.embedder.default_prompt)])
            calibration = [sample | defaults for sample in calibration]
            # As if the first two tokens were a prompt.
            prompted = [sample | {PROMPT_LENGTH: torch.tensor([2])} for sample in samples]
            samples = [samples[0] | defaults, *prompted]
        if self.embedder:
            adapt = functools.partial(self.embedder.forward, settings=_without_cache(examples))
        else:
            # A checkpoint for masked words has no pooler, though the class without a head makes one.
            has_pooler = not any(name.startswith("pooler.") for name in self._loaded.untrained)
            adapt = functools.partial(_plain_forward, settings=_without_cache(examples), has_pooler=has_pooler)
        if self._loaded.untrained or self.embedder:
            self._refuse_if_untrained(*adapt(self.model)(**samples[0]).values())
        hints = self._hints(samples, free_axes, calibration, defaults)
        return dataclasses.replace(self._blueprint(adapt, hints), defaults=defaults)

    def decoder(self) -> Blueprint:
        examples = self._examples
        step = caching.decoder_forward(self.model)
        empty = caching.emptied(caching.as_past(step(**examples.tokenized(PROSE[:1], PROMPT_TOKENS, "left"))))
        complete = functools.partial(caching.as_prompt, empty, "position_ids" in examples.accepted)
        samples: list[Sample] = []
        # The first prompts differ in length, so one is padded.
        for texts in (PROSE[:2], PROSE[2:3]):
            prompt = complete(examples.tokenized(texts, min(PROMPT_TOKENS, self._longest_prompt()), "left"))
            generation = caching.generate(step, prompt, VERIFIED_STEPS)
            whole = complete({"input_ids": generation.ids, "attention_mask": generation.calls[-1]["attention_mask"]})
            plain = {name: value for name, value in whole.items() if name not in empty}
            self._measure_cache(generation.logits, self.model(**plain, use_cache=False).logits[:, -1])
            samples += generation.calls
        axes: FreeAxes = {name: {0: BATCH, 1: LENGTH} for name in samples[0]}
        axes |= {name: {0: BATCH, 2: PAST} for name in empty}
        axes["attention_mask"] = {0: BATCH, 1: PAST + LENGTH}
        calibration = [complete({"input_ids": ids}) for ids in self._own_texts(step, complete)]
        load = self._loader(caching.decoder_forward)
        hints = dataclasses.replace(
            self._hints(samples, axes, calibration),
            complete=complete,
            feeder=feeder_for(examples, complete, side="left"),
            steps_after=functools.partial(_steps_after, load, self._longest_prompt(), samples[1:VERIFIED_STEPS]),
        )
        generating = Generating(self.model.config, self.model.generation_config, examples.tokenizer, samples[0])
        blueprint = self._blueprint(caching.decoder_forward, hints, generating=generating)
        return dataclasses.replace(blueprint, decoder=self._decoder(samples[0], is_causal=True))

    def _longest_prompt(self) -> int:
        """One that leaves room for the verified steps."""
        context = self._examples.context
        if context is None:
            return torch.iinfo(torch.int64).max
        return max(context - VERIFIED_STEPS, 1)

    def _own_texts(self, step: caching.Forward, complete: Callable[[Sample], Sample]) -> list[Tensor]:
        """To calibrate on: the model's own continuations, which are in its language and style."""
        if not (self._needs_calibration and self._examples.is_real):
            return []
        prompts = self._examples.tokenized(OPENINGS, PROMPT_TOKENS // 2, "left")["input_ids"]
        chance = torch.Generator().manual_seed(0)

        def draw(logits: Tensor) -> Tensor:
            return logits.softmax(-1).multinomial(1, generator=chance)

        count = self._examples.longest(OWN_TEXT_TOKENS) - prompts.shape[1] + 1
        generation = caching.generate(step, complete({"input_ids": prompts}), count, draw, keeps_calls=False)
        return list(generation.ids.split(TEXTS_IN_A_CALL // 2))

    def encoder_and_decoder(self) -> list[Blueprint]:
        examples = self._examples
        sources = examples.to_verify()
        calibration = examples.to_calibrate() if self._needs_calibration else []
        encoder_hints = self._hints(sources, examples.free_axes(sources[0]), calibration, takes_pairs=False)

        width = caching.encoder_forward(self.model)(**sources[0])["last_hidden_state"].shape[-1]
        adapt = functools.partial(caching.crossing_decoder_forward, encoder_width=width)
        samples: list[Sample] = []
        for source in sources:
            samples += self._decoding(source, adapt, VERIFIED_STEPS).calls
        axes: FreeAxes = {}
        for name in samples[0]:
            if ".decoder." in name:
                axes[name] = {0: BATCH, 2: PAST}
            else:
                axes[name] = {0: BATCH, 2: ENCODER_LENGTH}
        axes["input_ids"] = {0: BATCH, 1: LENGTH}
        if "encoder_attention_mask" in axes:
            axes["encoder_attention_mask"] = {0: BATCH, 1: ENCODER_LENGTH}
        first_call = functools.partial(_first_call, adapt, examples.main_input)
        at_once = list(map(Decoding(lambda: self.model, first_call), calibration))
        decode = Decoding(self._loaded.load_again, first_call)
        complete = functools.partial(_with_text_defaults, list(sources[0]))
        feeder = feeder_for(examples, lambda source: decode(complete(source)), takes_pairs=False)
        feeder = dataclasses.replace(feeder, earlier_inputs=list(sources[0]))
        decoder_hints = dataclasses.replace(self._hints(samples, axes, at_once), feeder=feeder)
        encoder = self._blueprint(caching.encoder_forward, encoder_hints, part="encoder")
        decoder = self._blueprint(adapt, decoder_hints, part="decoder")
        return [encoder, dataclasses.replace(decoder, decoder=self._decoder(samples[0], is_causal=False))]

    def _decoding(self, source: Sample, adapt: Adapt, steps: int) -> caching.Generation:
        step, first = _first_call(adapt, self._examples.main_input, self.model, source)
        generation = caching.generate(step, first, steps)
        without = self.model(**source, decoder_input_ids=generation.ids, use_cache=False).logits[:, -1]
        self._measure_cache(generation.logits, without)
        return generation

    def _refuse_if_untrained(self, *results: Tensor) -> None:
        """A missing weight does no harm if only training reads it."""
        untrained = self._loaded.untrained
        if untrained and any(result.isnan().any() for result in results):
            message = f"{self._checkpoint.name} lacks {listing(untrained)}, which {type(self.model).__name__} needs"
            raise UsageError(message, "They would be random. Choose a --task that the model was trained for.")

    def _measure_cache(self, through_cache: Tensor, without: Tensor) -> None:
        """The file is compared with the model that has our cache, so that in turn is compared with the plain one."""
        self._refuse_if_untrained(without)
        errors = torch.where(through_cache == without, 0, (through_cache - without).abs())
        largest = without.nan_to_num(0, 0, 0).abs().max().clamp_min(torch.finfo(without.dtype).tiny)
        self._cache_errors.append(float((errors.max() / largest).nan_to_num(math.inf)))

    def _decoder(self, sample: Sample, *, is_causal: bool) -> Decoder:
        pasts = [name for name in sample if name.startswith(caching.PAST)]
        presents = frozenset(caching.PRESENT + name.removeprefix(caching.PAST) for name in pasts)
        return Decoder(presents, is_causal, max(self._cache_errors))

    def _hints(
        self,
        samples: list[Sample],
        free_axes: FreeAxes,
        calibration: list[Sample],
        defaults: Sample | None = None,
        *,
        takes_pairs: bool = True,
    ) -> Hints:
        complete = functools.partial(_with_text_defaults, list(samples[0]))
        feeder = feeder_for(self._examples, lambda given: complete((defaults or {}) | given), takes_pairs=takes_pairs)
        return Hints(
            samples[0],
            free_axes,
            further=samples[1:],
            is_stock=not self._recipe.trust,
            origin=self._examples.origin,
            calibration=calibration,
            feeder=feeder,
            complete=complete,
        )

    def _loader(self, adapt: Adapt) -> Callable[[], nn.Module]:
        load_again = self._loaded.load_again

        def load() -> nn.Module:
            model: nn.Module = load_again()
            forward = adapt(model)
            model.forward = lambda **inputs: forward(**inputs)
            return model

        return load

    def _blueprint(self, adapt: Adapt, hints: Hints, part: str = "", generating: Generating | None = None) -> Blueprint:
        checkpoint = self._checkpoint
        examples = self._examples
        is_decoder = generating is not None
        warnings = [*checkpoint.warnings, *self._loaded.warnings]
        if examples.main_input == "input_ids" and not examples.is_real:
            warnings.insert(0, f"{checkpoint.name} has no tokenizer, so its tokens were made up")
        if _narrows_the_interface(self._recipe):
            generating = None
        if generating and self._recipe.is_for_onnxruntime_alone:
            warnings += generating.warnings()
        if generating and (generating.objection() or not self._recipe.is_for_onnxruntime_alone):
            generating = None
        copied = sidecars.files_to_copy(
            checkpoint, self.model.config, examples.tokenizer, examples.processor, self.embedder
        )
        generation_config = self.model.generation_config if self.model.can_generate() else None
        beside = sidecars.Sidecars(checkpoint, copied, generation_config, examples.tokenizer, is_decoder, generating)
        return Blueprint(
            checkpoint.name,
            self._files_read(list(copied.values())),
            self._loader(adapt),
            hints,
            export=_export,
            part=part,
            write_sidecars=beside.write,
            warnings=warnings,
            spare_axes=PICTURE_SIDES,
            weight_file=self._loaded.weight_file,
        )

    def _files_read(self, copied: list[Path]) -> list[Path]:
        """The first lies in the model's own folder, and stands for it in a report."""
        checkpoint = self._checkpoint
        files = []
        for name in ENTRY_FILES:
            files += checkpoint.within("").present(name)
        files += checkpoint.present(*SMALL_FILES, *WEIGHT_FILES)
        return [path for path in dict.fromkeys([*files, *copied]) if path.name != GENAI_CONFIG]


def _start_tokens(model: Any, source: Tensor) -> Tensor:
    config = model.generation_config
    start = config.decoder_start_token_id
    if start is None:
        start = config.bos_token_id or 0
    return torch.full((len(source), 1), start)


def _first_call(adapt: Adapt, main_input: str, model: Any, source: Sample) -> tuple[caching.Forward, Sample]:
    """An encoder-decoder's step, and the arguments of its first call for these of the encoder."""
    step = adapt(model)
    encoded = caching.encoder_forward(model)(**source)
    crossing = {name: tensor for name, tensor in encoded.items() if name.startswith(caching.PAST)}
    first: Sample = {"input_ids": _start_tokens(model, source[main_input])}
    if "attention_mask" in source:
        first["encoder_attention_mask"] = source["attention_mask"]
    cache = caching.emptied(caching.as_past(step(**nested(first | crossing))), len(first["input_ids"])) | crossing
    first |= {name: cache[name] for name in sorted(cache, key=lambda name: int(name.split(".")[1]))}
    return step, first


def _narrows_the_interface(recipe: Recipe) -> bool:
    """onnxruntime-genai needs all results, and tokens of any batch and length."""
    for spec in map(parse_input_spec, recipe.inputs):
        if isinstance(spec, TensorSpec) and spec.name == "input_ids" and len(spec.free_axes) < len(spec.sizes):
            return True
    return bool(recipe.keep_outputs)


def _without_cache(examples: Examples) -> dict[str, bool]:
    if "use_cache" in examples.accepted:
        return {"use_cache": False}
    return {}


def _plain_forward(model: Any, settings: dict[str, bool], has_pooler: bool) -> caching.Forward:
    forward = model.forward
    unwanted = {"past_key_values", "loss"}
    if not has_pooler:
        unwanted.add("pooler_output")

    def run(**inputs: Tensor) -> dict[str, Tensor]:
        outputs = forward(**inputs, **settings, return_dict=True)
        return {name: value for name, value in outputs.items() if name not in unwanted and isinstance(value, Tensor)}

    return run


def _steps_after(load: Callable[[], nn.Module], longest: int, own_steps: list[Sample], prompt: Sample) -> list[Sample]:
    """The calls that go on from a user's prompt, or from ours if that fills the model's context."""
    if prompt["attention_mask"].shape[1] > longest:
        return own_steps
    with torch.no_grad():
        return caching.generate(load(), prompt, VERIFIED_STEPS).calls[1:]


def _with_text_defaults(names: list[str], given: Sample) -> Sample:
    """What a tokenizer would add to a user's `input_ids`."""
    if "input_ids" not in given:
        return given
    defaults = {
        "attention_mask": torch.ones_like(given["input_ids"]),
        "token_type_ids": torch.zeros_like(given["input_ids"]),
    }
    return {name: value for name, value in defaults.items() if name in names} | given
