"""Choose the class of a model, and load it."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.base.names import did_you_mean
from freezecli.formats.python.hub.checkpoint import ADAPTER_CONFIG, CONFIG, Checkpoint
from freezecli.formats.python.hub.embedders import Embedder

FEATURE_EXTRACTION, TEXT_GENERATION = "feature-extraction", "text-generation"


@dataclass(frozen=True)
class Loaded:
    model: Any
    # Weights that the checkpoint lacks. They are NaN, so that a result which depends on one shows it.
    untrained: list[str]
    # Weights of the checkpoint that the model has no place for.
    dropped: list[str]
    warnings: list[str] = field(default_factory=list)


def load_model(checkpoint: Checkpoint, task: str | None, embedder: Embedder | None) -> Loaded:
    """The model in float32."""
    has_adapter = bool(checkpoint.present(ADAPTER_CONFIG))
    # transformers applies an adapter if peft is installed, and otherwise passes it over in silence.
    if has_adapter and not (checkpoint.present(CONFIG) and transformers.utils.is_peft_available()):
        hint = "Merge it into its base model with peft's `merge_and_unload()`, save that, and name the new folder."
        raise UnsupportedError(f"the adapter of {checkpoint.name} ({ADAPTER_CONFIG}) would be left out", hint)
    with checkpoint.explaining_failures():
        config = checkpoint.load(transformers.AutoConfig)
        if embedder:
            config.update(embedder.config_changes)
            return _load(checkpoint, _class_for_embedder(config, embedder.task), config)
        if task:
            return _load(checkpoint, _class_for_task(config, task))
        loaded = _load(checkpoint, _named_class(config))
        if not _lacks_its_head(loaded):
            return loaded
        # Many models still name the class that they were pretrained as.
        bare = _load(checkpoint, transformers.AutoModel)
        head = type(loaded.model).__name__
        bare.warnings.append(f"{checkpoint.name} has no weights for the head of {head}, so it is left out")
        return bare


def _load(checkpoint: Checkpoint, cls: Any, config: Any = None) -> Loaded:
    model, report = checkpoint.load(cls, config=config, dtype=torch.float32, output_loading_info=True)
    missing = sorted(report["missing_keys"])
    weights = model.state_dict()
    for name in missing:
        if weights[name].is_floating_point():
            weights[name].fill_(torch.nan)
    return Loaded(model.eval(), missing, sorted(report["unexpected_keys"]))


def _lacks_its_head(loaded: Loaded) -> bool:
    model = loaded.model
    if model.base_model is model:
        return False
    head = {name for name, _ in model.named_parameters() if not name.startswith(f"{model.base_model_prefix}.")}
    return bool(head) and head <= set(loaded.untrained)


def _named_class(config: Any) -> Any:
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


def _class_for_embedder(config: Any, task: str) -> Any:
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
    named = _named_class(config)
    if task == TEXT_GENERATION and issubclass(named, transformers.GenerationMixin) and not config.is_encoder_decoder:
        return named
    raise UsageError(f"a {config.model_type} model has no head for {task}", "Choose another --task, or leave it out.")


def kind_of_input(task: str) -> str:
    """What a task reads: "text", "image", "audio", "video" or "multimodal"."""
    from transformers.pipelines import SUPPORTED_TASKS  # slow to import

    if task not in SUPPORTED_TASKS:
        return "text"  # the aliases, and the tasks that we add
    return str(SUPPORTED_TASKS[task]["type"])
