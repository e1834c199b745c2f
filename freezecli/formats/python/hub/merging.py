"""Load a base model with the head that its adapter was trained with, and fold that in. Only this imports peft."""

import contextlib
import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from freezecli.base.errors import UnsupportedError, UsageError, cause_of, is_out_of_memory
from freezecli.formats.python.hub import accounting, loading
from freezecli.formats.python.hub.checkpoint import CONFIG, Checkpoint
from freezecli.formats.python.hub.embedders import Embedder
from freezecli.formats.python.hub.examples import Examples
from freezecli.formats.python.hub.preprocessors import find_tokenizer
from freezecli.formats.python.hub.sizing import Destination

# By peft's task types.
HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# What a config.json beside the adapter says of its head.
HEAD_SETTINGS = ("id2label", "label2id", "problem_type", "pad_token_id")
PREFIX = "base_model.model."
# A size that no layer has, by which those are found that have one output for each label.
ODD_LABEL_COUNT = 7919
# As a share of a result's largest entry.
TOLERANCE = 1e-3
AS_CODE = "Write a function that loads it with peft, and name that as net.py:function with --input."


def merged_model(adapter: Checkpoint, base: Checkpoint, embedder: Embedder | None) -> tuple[Any, dict[str, Tensor]]:
    """Also returns its weights, without those that neither the base nor the adapter has."""
    with adapter.explaining_failures("the adapter of "):
        settings = peft.PeftConfig.from_pretrained(str(adapter.folder))
        weights = peft.load_peft_weights(str(adapter.folder), device="cpu")
    if settings.is_prompt_learning:
        message = f"the adapter of {adapter.name} is a learned prompt, which cannot be merged into weights"
        raise UnsupportedError(message, AS_CODE)
    with _base_alone(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = _first_that_fits(adapter, base, settings, weights, embedder)
        with adapter.explaining_failures("the adapter of "):
            model = _merge(adapter, base, adapted)
    trained = {name: weight for name, weight in model.state_dict().items() if not _is_untrained(weight)}
    return model, trained


def _base_alone() -> contextlib.AbstractContextManager[Any]:
    """transformers would itself apply an adapter that lies beside a model, without merging it."""
    return mock.patch.object(
        transformers.modeling_utils, "maybe_load_adapters", lambda name, *_, **__: (None, name, {})
    )


def _is_untrained(weight: Tensor) -> bool:
    return bool(weight.numel() and weight.flatten()[0].isnan())


def _first_that_fits(
    adapter: Checkpoint, base: Checkpoint, settings: Any, weights: dict[str, Tensor], embedder: Embedder | None
) -> Any:
    objections = []
    with base.explaining_failures():
        base_config = base.load(transformers.AutoConfig)
    for cls in dict.fromkeys(_classes(settings, base_config, embedder)):
        with base.explaining_failures():
            loaded = loading.load_as(base, cls, Destination(None, 0), _config(adapter, base, cls, base_config, weights))
        accounting.refuse_dropped_weights(base.name, loaded, head_is_chosen=True)
        try:
            _fit_vocabulary(loaded.model, weights)
            return peft.PeftModel.from_pretrained(
                loaded.model, str(adapter.folder), torch_device="cpu", strict_adapter_check="error"
            )
        except (ValueError, RuntimeError, KeyError) as error:  # peft's, for modules and weights that do not fit
            if is_out_of_memory(error):
                raise
            objections.append(cause_of(error))
    hint = "Check that base_model_name_or_path and task_type in its adapter_config.json are those of its training."
    raise UsageError(f"the adapter of {adapter.name} does not fit {base.name}: {objections[0]}", hint)


def _classes(settings: Any, config: Any, embedder: Embedder | None) -> Iterator[Any]:
    """An adapter need not say which class it was trained in, and its task type does not always decide that."""
    if embedder:
        yield loading.class_for_embedder(config, embedder.task)
    named = (settings.auto_mapping or {}).get("base_model_class", "")
    if hasattr(transformers, named):
        yield getattr(transformers, named)
    if settings.task_type in HEADS:
        auto = getattr(transformers, HEADS[settings.task_type])
        if auto.__name__ in getattr(config, "auto_map", {}) or type(config) in auto._model_mapping:
            yield auto
    yield loading.named_class(config)


def _config(adapter: Checkpoint, base: Checkpoint, cls: Any, config: Any, weights: dict[str, Tensor]) -> Any:
    """The base model's, with the labels of the adapter's head."""
    config = copy.deepcopy(config)
    if count := _label_count(cls, config, weights):
        config.num_labels = count
        # A decoder classifies by its last token before the padding.
        tokenizer = find_tokenizer(adapter, handles_text=True) or find_tokenizer(base, handles_text=True)
        if getattr(config, "pad_token_id", 0) is None and tokenizer is not None:
            config.pad_token_id = tokenizer.pad_token_id
    if adapter.present(CONFIG):
        own = adapter.load(transformers.AutoConfig)
        if count == own.num_labels:
            config.update({name: getattr(own, name) for name in HEAD_SETTINGS if getattr(own, name, None) is not None})
    if getattr(cls, "config_class", None) is type(config.get_text_config()):
        return config.get_text_config()
    return config


def _label_count(cls: Any, config: Any, weights: dict[str, Tensor]) -> int | None:
    """An adapter records it only in the shape of its head."""
    if "Classification" not in cls.__name__:
        return None
    odd = copy.deepcopy(config)
    odd.num_labels = ODD_LABEL_COUNT
    with torch.device("meta"):
        outline = cls(odd) if issubclass(cls, nn.Module) else cls.from_config(odd, trust_remote_code=False)
    for name, parameter in outline.named_parameters():
        if parameter.shape[:1] == (ODD_LABEL_COUNT,) and PREFIX + name in weights:
            return len(weights[PREFIX + name])
    return None


def _fit_vocabulary(model: Any, weights: dict[str, Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole embedding."""
    for path, module in model.named_modules():
        if not isinstance(module, nn.Embedding):
            continue
        names = [name for name in weights if name.startswith(f"{PREFIX}{path}.") and name.endswith(".weight")]
        if names and len(weights[names[0]]) != module.num_embeddings and module is model.get_input_embeddings():
            model.resize_token_embeddings(len(weights[names[0]]), mean_resizing=False)
            return


@torch.no_grad()
def _merge(adapter: Checkpoint, base: Checkpoint, adapted: Any) -> Any:
    """The file is compared with the merged model, so that in turn is compared with the one that peft runs."""
    model = adapted.eval().get_base_model()
    examples = Examples(base, model)
    sample = examples.to_verify()[0]
    sample = {name: value[:1] for name, value in sample.items()}
    if model.config.is_encoder_decoder and model.can_generate():
        sample["decoder_input_ids"] = torch.ones(1, 2, dtype=torch.int64)
    wanted = adapted(**sample)[0]
    _untie_adapted_weights(model)
    try:
        merged = adapted.merge_and_unload()
    except (
        NotImplementedError,
        AttributeError,
        ValueError,
        TypeError,
    ) as error:  # peft's, for a kind that has no merge
        raise UnsupportedError(f"the adapter of {adapter.name} cannot be merged: {cause_of(error)}", AS_CODE) from error
    allowed = TOLERANCE * float(wanted.nan_to_num(0, 0, 0).abs().max())
    if not torch.allclose(merged(**sample)[0], wanted, rtol=0, atol=allowed, equal_nan=True):
        raise UnsupportedError(f"the adapter of {adapter.name} gives other results once it is merged", AS_CODE)
    return merged


def _untie_adapted_weights(model: Any) -> None:
    """Merging into a head's weight would change the embedding that is tied to it."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            layer = module.get_base_layer()
            if uses[id(getattr(layer, "weight", None))] > 1:
                layer.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
