"""Choose the class of a model, and load it."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors
import torch
import transformers
from torch import nn

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean
from freezecli.base.room import memory_limit
from freezecli.formats.python.eager import copy_of
from freezecli.formats.python.hub import rotary
from freezecli.formats.python.hub.checkpoint import Checkpoint
from freezecli.formats.python.hub.embedders import Embedder
from freezecli.formats.python.hub.sizing import Destination, weight_file_for
from freezecli.formats.python.weight_file import WeightFile

FEATURE_EXTRACTION, TEXT_GENERATION = "feature-extraction", "text-generation"


@dataclass(frozen=True)
class Loaded:
    model: Any
    # Makes a further model as it was loaded, at no cost in memory for its weights.
    load_again: Callable[[], Any]
    weight_file: WeightFile
    # Weights that the checkpoint lacks. They are NaN, so that a result which depends on one shows it.
    untrained: list[str]
    # Weights of the checkpoint that the model has no place for.
    dropped: list[str]
    warnings: list[str] = field(default_factory=list)


def load_model(checkpoint: Checkpoint, task: str | None, embedder: Embedder | None, destination: Destination) -> Loaded:
    """The model in float32, with its weights mapped from a temporary file."""
    with checkpoint.explaining_failures():
        config = checkpoint.load(transformers.AutoConfig)
        if embedder:
            config.update(embedder.config_changes)
            return load_as(checkpoint, class_for_embedder(config, embedder.task), destination, config)
        if task:
            return load_as(checkpoint, _class_for_task(config, task), destination)
        loaded = load_as(checkpoint, named_class(config), destination)
        if not _lacks_its_head(loaded):
            return loaded
        # Many models still name the class that they were pretrained as.
        head = type(loaded.model).__name__
        del loaded
        bare = load_as(checkpoint, transformers.AutoModel, destination)
        bare.warnings.append(f"{checkpoint.name} has no weights for the head of {head}, so it is left out")
        return bare


def load_as(checkpoint: Checkpoint, cls: Any, destination: Destination, config: Any = None) -> Loaded:
    weight_file = weight_file_for(checkpoint, cls, config, destination)
    with _moving_weights_to(weight_file):
        model, report = _from_pretrained(checkpoint, cls, config)
    for parameter in model.parameters():
        weight_file.take(parameter)
    load_again: Callable[[], Any] = functools.partial(_mapped_copy, model, weight_file)
    try:
        first = load_again()
    except (TypeError, RuntimeError, copy.Error):  # it holds something that cannot be copied, such as a lock
        first = model
        load_again = lambda: _from_pretrained(checkpoint, cls, config)[0]  # noqa: E731
    return Loaded(first, load_again, weight_file, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))


def _mapped_copy(model: nn.Module, weight_file: WeightFile) -> nn.Module:
    return copy_of(model, weight_file.twins(model))


@contextlib.contextmanager
def _moving_weights_to(weight_file: WeightFile) -> Iterator[None]:
    """Each weight leaves memory as the model receives it, once transformers has widened, split or joined it."""

    def take(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        # The others are yet to be initialized, or to be replaced by a tied one.
        if parameter is not None and getattr(parameter, "_is_hf_initialized", False):
            weight_file.take(parameter)

    with (
        nn.modules.module.register_module_parameter_registration_hook(take),
        # Its threads would widen all weights ahead of their turn.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch.object(transformers.modeling_utils, "safe_open", _open_for_reading),
    ):
        yield


def _open_for_reading(path: str, **options: Any) -> Any:
    """safetensors maps a file in a way that Linux refuses if it is larger than the memory."""
    limit = memory_limit()
    if "backend" in options and limit is not None and Path(path).stat().st_size > limit / 2:
        options["backend"] = "pread"
    return safetensors.safe_open(path, **options)


def _from_pretrained(checkpoint: Checkpoint, cls: Any, config: Any) -> tuple[Any, dict[str, Any]]:
    model, report = checkpoint.load(cls, config=copy.deepcopy(config), dtype=torch.float32, output_loading_info=True)
    weights = model.state_dict()
    for name in report["missing_keys"]:
        if weights[name].is_floating_point():
            weights[name].fill_(torch.nan)
    rotary.forget_between_calls(model)
    return model.eval(), report


def _lacks_its_head(loaded: Loaded) -> bool:
    model = loaded.model
    if model.base_model is model:
        return False
    head = {name for name, _ in model.named_parameters() if not name.startswith(f"{model.base_model_prefix}.")}
    return bool(head) and head <= set(loaded.untrained)


def named_class(config: Any) -> Any:
    for name in config.architectures or ():
        for auto, code in getattr(config, "auto_map", {}).items():
            if str(code).endswith(f".{name}") and hasattr(transformers, auto):
                return getattr(transformers, auto)
        if hasattr(transformers, name):
            return getattr(transformers, name)
    # timm's configs name no class, only a number of labels.
    if config.model_type == "timm_wrapper" and config.num_labels:
        return transformers.AutoModelForImageClassification
    return transformers.AutoModel


def class_for_embedder(config: Any, task: str) -> Any:
    """sentence-transformers pays no heed to the class that the config names. Of T5 and its kin it takes the encoder."""
    if task != FEATURE_EXTRACTION:
        return _class_for_task(config, task)
    family = type(config).__name__.removesuffix("Config")
    encoder = getattr(transformers, f"{family}EncoderModel", None)
    if encoder is None:
        return transformers.AutoModel
    config.is_encoder_decoder = False
    return encoder


def _class_for_task(config: Any, task: str) -> Any:
    """The tasks are those of transformers' pipelines."""
    from transformers.pipelines import SUPPORTED_TASKS, TASK_ALIASES  # slow to import

    heads = {name: entry["pt"] for name, entry in SUPPORTED_TASKS.items()}
    heads |= {alias: heads[name] for alias, name in TASK_ALIASES.items()}
    heads["text2text-generation"] = (transformers.AutoModelForSeq2SeqLM,)
    heads["question-answering"] = (transformers.AutoModelForQuestionAnswering,)
    if task not in heads:
        hint = f"{did_you_mean(task, list(heads))}Tasks: {', '.join(sorted(heads))}."
        raise UsageError(f"unknown task '{task}'", hint)
    for auto in heads[task]:
        if auto.__name__ in getattr(config, "auto_map", {}):
            return auto
        with contextlib.suppress(ValueError), torch.device("meta"):
            auto.from_config(config, trust_remote_code=False)
            return auto
    # A model that also reads pictures or sounds has one class for all that it generates.
    named = named_class(config)
    if task == TEXT_GENERATION and issubclass(named, transformers.GenerationMixin) and not config.is_encoder_decoder:
        return named
    raise UsageError(f"a {config.model_type} model has no head for {task}", "Choose another --task, or leave it out.")


def kind_of_input(task: str) -> str:
    """What a task reads: "text", "image", "audio", "video" or "multimodal"."""
    from transformers.pipelines import SUPPORTED_TASKS  # slow to import

    if task not in SUPPORTED_TASKS:
        return "text"  # the aliases, and the tasks that we add
    return str(SUPPORTED_TASKS[task]["type"])
