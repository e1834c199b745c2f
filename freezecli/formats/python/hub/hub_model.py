"""A loaded hub model, with what all of its blueprints share."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from transformers import masking_utils
from transformers.exporters import DynamoConfig, DynamoExporter

from freezecli.base._torch import pytree
from freezecli.base.errors import UsageError
from freezecli.base.names import listing
from freezecli.base.origins import ENTRY_FILES
from freezecli.core.model import Decoder, FreeAxes, Hints, Sample
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.hub import accounting, caching, sidecars
from freezecli.formats.python.hub.adapters import with_adapter_merged
from freezecli.formats.python.hub.checkpoint import SMALL_FILES, WEIGHT_FILES, Checkpoint
from freezecli.formats.python.hub.embedders import find_embedder
from freezecli.formats.python.hub.examples import Examples
from freezecli.formats.python.hub.feeding import feeder_for
from freezecli.formats.python.hub.genai import GENAI_CONFIG, Generating
from freezecli.formats.python.hub.loading import load_model
from freezecli.formats.python.hub.size_shortcuts import without_size_shortcuts
from freezecli.formats.python.hub.sizing import Destination
from freezecli.recipe.input_spec import TensorSpec, parse_input_spec
from freezecli.recipe.schema import Recipe

PICTURE_SIDES = sympy.symbols("height width")

# Makes the `forward` that a file has, from the model that it is to call.
Adapt = Callable[[Any], caching.Forward]


def _export(module: nn.Module, _: tuple[Any, ...], inputs: dict[str, Any], shapes: Any) -> ExportedProgram:
    config = DynamoConfig(dynamic_shapes=pytree.tree_map(shapes.__getitem__, inputs))
    with _masks_by_broadcasting():
        return DynamoExporter().export_program(module, inputs, config)[0]  # type: ignore[no-any-return]


def _export_for_any_size(
    module: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any], shapes: Any
) -> ExportedProgram:
    with without_size_shortcuts():
        return _export(module, args, inputs, shapes)


@contextlib.contextmanager
def _masks_by_broadcasting() -> Iterator[None]:
    """A model's own rule for a mask goes through `vmap`, which a saved program cannot hold."""

    def broadcasting(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def mask(*ranges: Tensor) -> Tensor:
            batch, head, query, key = ranges
            allowed = rule(batch[:, None, None, None], head[:, None, None], query[:, None], key)
            return allowed.expand([numbers.shape[0] for numbers in ranges])

        return mask

    with mock.patch.multiple(
        masking_utils, _vmap_expansion_sdpa=broadcasting, TransformGetItemToIndex=contextlib.nullcontext
    ):
        yield


class HubModel:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, output: Path | None) -> None:
        self.recipe = recipe
        checkpoint, self.embedder = find_embedder(checkpoint, recipe.task)
        self.checkpoint = with_adapter_merged(checkpoint, self.embedder, output)
        self.checkpoint.fetch(*SMALL_FILES)
        self.loaded = load_model(self.checkpoint, recipe.task, self.embedder, Destination.of(recipe, output))
        self.model = self.loaded.model
        self.examples = Examples(self.checkpoint, self.model)
        self._cache_errors: list[float] = []
        is_lossy = bool(recipe.quantize) or recipe.dtype not in (None, "float32")
        self.needs_calibration = is_lossy and not (recipe.input_files or recipe.data)

    def refuse_leaving_out(self, sample: Sample) -> None:
        name = self.checkpoint.name
        task = self.recipe.task
        accounting.refuse_dropped_weights(name, self.loaded, head_is_chosen=bool(task or self.embedder))
        arguments = sample | without_cache(self.examples)
        if self.model.config.is_encoder_decoder and self.model.can_generate():
            arguments["decoder_input_ids"] = start_tokens(self.model, sample[self.examples.main_input])
        accounting.refuse_unread(name, self.model, list(sample), lambda: self.model(**arguments), task)

    def refuse_if_untrained(self, *results: Tensor) -> None:
        """A missing weight does no harm if only training reads it."""
        untrained = self.loaded.untrained
        if untrained and any(result.isnan().any() for result in results):
            message = f"{self.checkpoint.name} lacks {listing(untrained)}, which {type(self.model).__name__} needs"
            raise UsageError(message, "They would be random. Choose a --task that the model was trained for.")

    def measure_cache(self, through_cache: Tensor, without: Tensor) -> float:
        """The file is compared with the model that has our cache, so that in turn is compared with the plain one."""
        self.refuse_if_untrained(without)
        errors = torch.where(through_cache == without, 0, (through_cache - without).abs())
        largest = without.nan_to_num(0, 0, 0).abs().max().clamp_min(torch.finfo(without.dtype).tiny)
        self._cache_errors.append(float((errors.max() / largest).nan_to_num(math.inf)))
        return self._cache_errors[-1]

    def decoder_facts(self, sample: Sample, *, is_causal: bool) -> Decoder:
        pasts = [name for name in sample if name.startswith(caching.PAST)]
        presents = frozenset(caching.PRESENT + name.removeprefix(caching.PAST) for name in pasts)
        return Decoder(presents, is_causal, max(self._cache_errors))

    def hints(
        self,
        samples: list[Sample],
        free_axes: FreeAxes,
        calibration: list[Sample],
        defaults: Sample | None = None,
        *,
        takes_pairs: bool = True,
    ) -> Hints:
        complete = functools.partial(with_text_defaults, list(samples[0]))
        feeder = feeder_for(self.examples, lambda given: complete((defaults or {}) | given), takes_pairs=takes_pairs)
        return Hints(
            samples[0],
            free_axes,
            further=samples[1:],
            is_stock=not self.recipe.trust,
            origin=self.examples.origin,
            calibration=calibration,
            feeder=feeder,
            complete=complete,
            trained_sizes=self.examples.trained_sizes(samples[0]),
        )

    def loader(self, adapt: Adapt) -> Callable[[], nn.Module]:
        load_again = self.loaded.load_again

        def load() -> nn.Module:
            model: nn.Module = load_again()
            forward = adapt(model)
            model.forward = lambda **inputs: forward(**inputs)
            return model

        return load

    def blueprint(self, adapt: Adapt, hints: Hints, part: str = "", generating: Generating | None = None) -> Blueprint:
        checkpoint = self.checkpoint
        examples = self.examples
        is_decoder = generating is not None
        warnings = [*checkpoint.warnings, *self.loaded.warnings]
        if examples.main_input == "input_ids" and not examples.is_real:
            warnings.insert(0, f"{checkpoint.name} has no tokenizer, so its tokens were made up")
        if _narrows_the_interface(self.recipe):
            generating = None
        if generating and self.recipe.is_for_onnxruntime_alone:
            warnings += generating.warnings()
        if generating and (generating.objection() or not self.recipe.is_for_onnxruntime_alone):
            generating = None
        copied = sidecars.files_to_copy(
            checkpoint, self.model.config, examples.tokenizer, examples.processor, self.embedder
        )
        generation_config = self.model.generation_config if self.model.can_generate() else None
        beside = sidecars.Sidecars(checkpoint, copied, generation_config, examples.tokenizer, is_decoder, generating)
        return Blueprint(
            checkpoint.name,
            self._files_read(list(copied.values())),
            self.loader(adapt),
            hints,
            export=_export_for_any_size if hints.trained_sizes else _export,
            part=part,
            write_sidecars=beside.write,
            warnings=warnings,
            spare_axes=PICTURE_SIDES,
            weight_file=self.loaded.weight_file,
        )

    def _files_read(self, copied: list[Path]) -> list[Path]:
        """The first lies in the model's own folder, and stands for it in a report."""
        checkpoint = self.checkpoint
        if checkpoint.made_from:
            lasting = [path for path in copied if not path.is_relative_to(checkpoint.root)]
            return list(dict.fromkeys([*checkpoint.made_from, *lasting]))
        files = []
        for name in ENTRY_FILES:
            files += checkpoint.within("").present(name)
        files += checkpoint.present(*SMALL_FILES, *WEIGHT_FILES)
        return [path for path in dict.fromkeys([*files, *copied]) if path.name != GENAI_CONFIG]


def start_tokens(model: Any, source: Tensor) -> Tensor:
    config = model.generation_config
    start = config.decoder_start_token_id
    if start is None:
        start = config.bos_token_id or 0
    return torch.full((len(source), 1), start)


def _narrows_the_interface(recipe: Recipe) -> bool:
    """onnxruntime-genai needs all results, and tokens of any batch and length."""
    for spec in map(parse_input_spec, recipe.inputs):
        if isinstance(spec, TensorSpec) and spec.name == "input_ids" and len(spec.free_axes) < len(spec.sizes):
            return True
    return bool(recipe.keep_outputs)


def without_cache(examples: Examples) -> dict[str, bool]:
    if "use_cache" in examples.accepted:
        return {"use_cache": False}
    return {}


def with_text_defaults(names: list[str], given: Sample) -> Sample:
    """What a tokenizer would add to a user's `input_ids`."""
    if "input_ids" not in given:
        return given
    defaults = {
        "attention_mask": torch.ones_like(given["input_ids"]),
        "token_type_ids": torch.zeros_like(given["input_ids"]),
    }
    return {name: value for name, value in defaults.items() if name in names} | given
