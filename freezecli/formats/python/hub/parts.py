"""The blueprints of a hub model: one for most, and an encoder and a decoder for those that have both."""

import functools
import itertools
from collections.abc import Callable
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
from freezecli.core.model import FreeAxes, Hints, Sample
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.eager import nested
from freezecli.formats.python.hub import caching, sidecars
from freezecli.formats.python.hub.examples import BATCH, CALIBRATED_TOKENS, PROSE, TEXTS_IN_A_CALL, Examples
from freezecli.formats.python.hub.loading import find_checkpoint, load_model
from freezecli.recipe.schema import Recipe

LENGTH, PAST, ENCODER_LENGTH = sympy.symbols("length past encoder_length")
PICTURE_SIDES = sympy.symbols("height width")
PROMPT_TOKENS = 16
VERIFIED_STEPS = 4
# Logits through the cache may differ this much from those without it, as a share of their largest.
CACHE_TOLERANCE = 1e-3


def hub_blueprints(name: Path, recipe: Recipe) -> list[Blueprint]:
    hub = _HubModel(name, recipe)
    with torch.no_grad():
        if not hub.model.can_generate():
            return [hub.whole()]
        try:
            return hub.encoder_and_decoder() if hub.model.config.is_encoder_decoder else [hub.decoder()]
        except Exception as error:
            if isinstance(error, FreezeError) or is_out_of_memory(error):
                raise
            raise _no_cache(name, cause_of(error)) from error


def _no_cache(name: Path, cause: str) -> UnsupportedError:
    hint = "Only a cache of keys and values can be written. `--task feature-extraction` writes the model without one."
    return UnsupportedError(f"{name} does not generate through a plain cache: {cause}", hint)


def _export(module: nn.Module, _: tuple[Any, ...], inputs: dict[str, Any], shapes: Any) -> ExportedProgram:
    config = DynamoConfig(dynamic_shapes=pytree.tree_map(shapes.__getitem__, inputs))
    return DynamoExporter().export_program(module, inputs, config)[0]  # type: ignore[no-any-return]


def _greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1, keepdim=True)


class _HubModel:
    def __init__(self, name: Path, recipe: Recipe) -> None:
        self._checkpoint, self._recipe = find_checkpoint(name, trust=recipe.trust), recipe
        loaded = load_model(self._checkpoint, recipe.task)
        self.model, self._untrained, self._warnings = loaded.model, loaded.untrained, loaded.warnings
        self._examples = Examples(self._checkpoint, self.model)
        self._needs_calibration = bool(recipe.quantize) and not recipe.input_files

    def whole(self) -> Blueprint:
        # A checkpoint for masked words has no pooler, though the class without a head makes one.
        lacks_pooler = any(name.startswith("pooler.") for name in self._untrained)
        unwanted = {"past_key_values", "loss"} | ({"pooler_output"} if lacks_pooler else set())
        settings = {"use_cache": False} if "use_cache" in self._examples.accepted else {}

        def without_extras(forward: Callable[..., Any]) -> caching.Forward:
            return lambda **inputs: {
                name: value
                for name, value in forward(**inputs, **settings, return_dict=True).items()
                if name not in unwanted and isinstance(value, Tensor)
            }

        samples, calibration = self._examples.to_verify(), self._examples.to_calibrate()
        if self._untrained:
            self._refuse_if_untrained(*without_extras(self.model.forward)(**samples[0]).values())
        return self._blueprint(without_extras, samples, self._examples.free_axes(samples[0]), calibration)

    def decoder(self) -> Blueprint:
        step, examples = caching.decoder_forward(self.model.forward), self._examples
        empty = _emptied(caching.as_past(step(**examples.tokenized(PROSE[:1], PROMPT_TOKENS, "left"))))
        complete = functools.partial(_as_prompt, empty, "position_ids" in examples.accepted)
        # The first prompts differ in length, so one is padded.
        prompts = [examples.tokenized(texts, PROMPT_TOKENS, "left") for texts in (PROSE[:2], PROSE[2:3])]
        samples: list[Sample] = []
        for prompt in map(complete, prompts):
            calls, logits = zip(*itertools.islice(caching.generate(step, prompt, _greedy), VERIFIED_STEPS), strict=True)
            ids = torch.cat([call["input_ids"] for call in calls], 1)
            whole = complete({"input_ids": ids, "attention_mask": calls[-1]["attention_mask"]})
            plain = {name: value for name, value in whole.items() if name not in empty}
            self._check_cache(logits[-1], self.model(**plain, use_cache=False).logits[:, -1])
            samples += calls
        axes: FreeAxes = {name: {0: BATCH, 2: PAST} if name in empty else {0: BATCH, 1: LENGTH} for name in samples[0]}
        axes["attention_mask"] = {0: BATCH, 1: PAST + LENGTH}
        calibration = [complete({"input_ids": ids}) for ids in self._own_texts(step, complete)]
        shape = list(next(iter(empty.values())).shape)
        generating = sidecars.Generating(list(samples[0]), len(empty) // 2, shape[1], shape[3])
        return self._blueprint(caching.decoder_forward, samples, axes, calibration, complete, generating=generating)

    def _own_texts(self, step: caching.Forward, complete: Callable[[Sample], Sample]) -> list[Tensor]:
        """To calibrate on: the model's own continuations, which are in its language and style."""
        if not (self._needs_calibration and self._examples.is_real):
            return []
        prompts = self._examples.tokenized(PROSE, PROMPT_TOKENS // 2, "left")["input_ids"]
        chance = torch.Generator().manual_seed(0)
        calls = caching.generate(
            step, complete({"input_ids": prompts}), lambda logits: logits.softmax(-1).multinomial(1, generator=chance)
        )
        count = self._examples.longest(CALIBRATED_TOKENS) - prompts.shape[1] + 1
        ids = torch.cat([call["input_ids"] for call, _ in itertools.islice(calls, count)], 1)
        return list(ids.split(TEXTS_IN_A_CALL // 2))

    def encoder_and_decoder(self) -> list[Blueprint]:
        examples, encode = self._examples, caching.encoder_forward(self.model.forward)
        sources, calibration = examples.to_verify(), examples.to_calibrate() if self._needs_calibration else []
        width = encode(**sources[0])["last_hidden_state"].shape[-1]
        adapt = functools.partial(caching.crossing_decoder_forward, encoder_width=width)
        samples = [call for source in sources for call in self._decoding(source, encode, adapt, VERIFIED_STEPS)]
        axes: FreeAxes = {name: {0: BATCH, 2: PAST if ".decoder." in name else ENCODER_LENGTH} for name in samples[0]}
        axes["input_ids"] = {0: BATCH, 1: LENGTH}
        if "encoder_attention_mask" in axes:
            axes["encoder_attention_mask"] = {0: BATCH, 1: ENCODER_LENGTH}
        decoded = [self._decoding(source, encode, adapt, PROMPT_TOKENS) for source in calibration]
        at_once = [calls[0] | {"input_ids": torch.cat([call["input_ids"] for call in calls], 1)} for calls in decoded]
        return [
            self._blueprint(
                caching.encoder_forward, sources, examples.free_axes(sources[0]), calibration, part="encoder"
            ),
            self._blueprint(adapt, samples, axes, at_once, part="decoder"),
        ]

    def _decoding(self, source: Sample, encode: caching.Forward, adapt: Any, steps: int) -> list[Sample]:
        step, config = adapt(self.model.forward), self.model.generation_config
        crossing = {name: each for name, each in encode(**source).items() if name.startswith(caching.PAST)}
        start = next((each for each in (config.decoder_start_token_id, config.bos_token_id) if each is not None), 0)
        first: Sample = {"input_ids": torch.full((len(source[self._examples.main_input]), 1), start)}
        if "attention_mask" in source:
            first["encoder_attention_mask"] = source["attention_mask"]
        cache = _emptied(caching.as_past(step(**nested(first | crossing))), len(first["input_ids"])) | crossing
        first |= {name: cache[name] for name in sorted(cache, key=lambda name: int(name.split(".")[1]))}
        calls, logits = zip(*itertools.islice(caching.generate(step, first, _greedy), steps), strict=True)
        ids = torch.cat([call["input_ids"] for call in calls], 1)
        self._check_cache(logits[-1], self.model(**source, decoder_input_ids=ids, use_cache=False).logits[:, -1])
        return list(calls)

    def _refuse_if_untrained(self, *results: Tensor) -> None:
        """A missing weight does no harm if only training reads it."""
        if self._untrained and any(each.isnan().any() for each in results):
            message = (
                f"{self._checkpoint.name} lacks {listing(self._untrained)}, which {type(self.model).__name__} needs"
            )
            raise UsageError(message, "They would be random. Choose a --task that the model was trained for.")

    def _check_cache(self, through_cache: Tensor, without: Tensor) -> None:
        """The file is compared with the model that has our cache, so that in turn is compared with the plain one."""
        self._refuse_if_untrained(without)
        if not torch.allclose(through_cache, without, rtol=0, atol=CACHE_TOLERANCE * float(without.abs().max())):
            raise _no_cache(self._checkpoint.name, "its logits differ with and without one")

    def _blueprint(
        self,
        adapt: Callable[[Callable[..., Any]], caching.Forward],
        samples: list[Sample],
        free_axes: FreeAxes,
        calibration: list[Sample],
        complete: Callable[[Sample], Sample] | None = None,
        part: str = "",
        generating: sidecars.Generating | None = None,
    ) -> Blueprint:
        checkpoint, recipe, examples = self._checkpoint, self._recipe, self._examples

        def load() -> nn.Module:
            model: nn.Module = load_model(checkpoint, recipe.task).model
            forward = adapt(model.forward)
            model.forward = lambda **inputs: forward(**inputs)
            return model

        complete = complete or functools.partial(_with_text_defaults, list(samples[0]))
        hints = Hints(
            samples[0],
            free_axes,
            further=samples[1:],
            origin=examples.origin,
            calibration=calibration,
            complete=complete,
        )
        files = sorted(
            (path for path in checkpoint.folder.iterdir() if sidecars.is_the_models(path)),
            key=lambda path: path.name != "config.json",
        )
        savers = [
            self.model.config,
            self.model.can_generate() and self.model.generation_config,
            examples.tokenizer,
            examples.processor,
        ]
        write = sidecars.Sidecars(checkpoint.folder, savers, generating if recipe.runtime else None).write
        has_no_tokenizer = examples.main_input == "input_ids" and not examples.is_real
        warnings = [f"{checkpoint.name} has no tokenizer, so its tokens were made up"] if has_no_tokenizer else []
        warnings += self._warnings
        is_decoder = generating is not None
        return Blueprint(checkpoint.name, files, load, hints, _export, part, is_decoder, write, warnings, PICTURE_SIDES)


def _emptied(cache: Sample, batch: int = 1) -> Sample:
    return {name: each.new_zeros(batch, each.shape[1], 0, each.shape[3]) for name, each in cache.items()}


def _with_text_defaults(names: list[str], given: Sample) -> Sample:
    """What a tokenizer would add to a user's `input_ids`."""
    if "input_ids" not in given:
        return given
    defaults = {
        "attention_mask": torch.ones_like(given["input_ids"]),
        "token_type_ids": torch.zeros_like(given["input_ids"]),
    }
    return {name: value for name, value in defaults.items() if name in names} | given


def _as_prompt(empty: Sample, has_positions: bool, given: Sample) -> Sample:
    """A first call, but for what is given."""
    if "input_ids" not in given:
        return given
    ids = given["input_ids"]
    mask = given.get("attention_mask", torch.ones_like(ids))
    positions = {"position_ids": caching.positions_of(mask, ids.shape[1])} if has_positions else {}
    return {"input_ids": ids, "attention_mask": mask, **positions, **_emptied(empty, len(ids))} | given
