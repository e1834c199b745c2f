"""Refuse a model of which a file would leave out a weight or an input that the user did not ask to drop."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from freezecli.base._torch import pytree
from freezecli.base.errors import UnsupportedError, is_out_of_memory
from freezecli.base.names import join, listing
from freezecli.formats.python.hub.loading import Loaded, kind_of_input

# Parts of names. What only training reads, and the pooler, which most heads do without.
TRAINING_ONLY = re.compile(
    r"(^|\.)(pooler|aux(iliary)?(_\w+)?|mtp\w*|\w+_predictions|mask_token|masked_spec_embed|label_embs\w*"
    r"|embeddings_project|posterior_encoder|denoising_\w+|criterion|loss\w*)(\.|$)"
)
# Ends of names. Tables that follow from the config, which earlier releases of transformers saved with the weights.
COMPUTED = re.compile(
    r"(_ids|_index|_indices|_mask|_table|inv_freq|_cached|masked_bias|num_batches_tracked|_float_tensor|\.version"
    r"|embed_positions(\.weights?)?|final_logits_bias)$"
)
PRETRAINING_MAPPINGS = (
    "MODEL_FOR_PRETRAINING_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_MASKED_IMAGE_MODELING_MAPPING",
)
# Arguments that carry a kind of data of their own, and that some weights are there for.
DATA_INPUTS = re.compile(
    r"input_(ids|features|values|points|boxes)|entity_ids|\w*pixel_values\w*|\w+_patches|visual_(embeds|feats)"
    r"|audio_\w*(values|features)|images"
)
# Arguments for which a model makes up a value if it gets none, so that it reads all of its weights.
LAYOUT_INPUTS = ("bbox", "xpath_tags_seq", "xpath_subs_seq")


def refuse_dropped_weights(name: Path, loaded: Loaded, *, head_is_chosen: bool) -> None:
    """Weights of the checkpoint that the model's class has no place for. Choosing a head drops all others."""
    model = loaded.model
    lost = [key for key in loaded.dropped if not _is_leftover(model, key)]
    inner = [key for key in lost if _is_inside_a_layer(model, key)]
    if inner:
        hint = "Check that config.json belongs to these weights. If they hold an adapter, merge it first."
        raise UnsupportedError(f"{type(model).__name__} has no place for {listing(inner)} of {name}", hint)
    if not lost or head_is_chosen:
        return
    pretraining = _pretraining_heads(model)
    lost = [key for key in lost if key.partition(".")[0] not in pretraining]
    if lost:
        hint = "Name the head that they belong to with --task, or the one to write without them."
        raise UnsupportedError(f"{type(model).__name__} would leave out {listing(lost)} of {name}", hint)


def _is_leftover(model: Any, key: str) -> bool:
    if TRAINING_ONLY.search(key) or COMPUTED.search(key):
        return True
    # Layers after the last one, which were trained to predict further tokens.
    config = model.config.get_text_config()
    for extra in range(getattr(config, "num_nextn_predict_layers", None) or 0):
        if f".layers.{config.num_hidden_layers + extra}." in f".{key}":
            return True
    # An attention's `bias` is its causal mask.
    owners, rest = _modules_along(model, key)
    return rest == "bias" and any(owners[-1].children())


def _is_inside_a_layer(model: Any, key: str) -> bool:
    """Such a weight is no other head. Without it, the body computes something else than it was trained to."""
    owners, _ = _modules_along(model, key)
    return any(isinstance(owner, nn.ModuleList | nn.Linear | nn.Embedding) for owner in owners)


def _modules_along(model: Any, key: str) -> tuple[list[nn.Module], str]:
    """The modules that a weight's name leads through, with or without the body's prefix, and the rest of it."""
    parts = key.split(".")
    owners = [model]
    if parts[0] == model.base_model_prefix and model.base_model is model:
        del parts[0]
    elif parts[0] not in dict(model.named_children()):
        owners.append(model.base_model)
    while parts and parts[0] in (children := dict(owners[-1].named_children())):
        owners.append(children[parts.pop(0)])
    return owners, ".".join(parts)


def _pretraining_heads(model: Any) -> set[str]:
    """The names of what transformers' classes for pretraining this architecture add to its body."""
    mappings = list(PRETRAINING_MAPPINGS)
    if model.base_model is not model:
        mappings.append("MODEL_FOR_CAUSAL_LM_MAPPING")  # it was tuned for the head that it has now
    heads = set()
    for mapping in mappings:
        cls = getattr(transformers, mapping).get(type(model.config), None)
        if not isinstance(cls, type) or cls.config_class is not type(model.config):  # type: ignore[attr-defined]
            continue
        with torch.device("meta"):
            pretraining = cls(model.config)
        for path, child in pretraining.named_children():
            if child is not pretraining.base_model and not _is_tower(child):
                heads.add(path)
    return heads


def refuse_unread(name: Path, model: Any, given: Collection[str], run: Callable[[], object], task: str | None) -> None:
    """Parts of the model that the `given` inputs never reach. `run` calls it with those."""
    accepted = inspect.signature(model.forward).parameters
    omitted = [argument for argument in accepted if DATA_INPUTS.fullmatch(argument) and argument not in given]
    if layout := [argument for argument in LAYOUT_INPUTS if argument in accepted and argument not in given]:
        raise _left_out(name, model, [], layout)
    if task and _serves(task, given):
        return
    if getattr(model.config, "add_cross_attention", False) and not model.config.is_encoder_decoder:
        raise _left_out(name, model, [], ["encoder_hidden_states"])
    try:
        unread = _unread_modules(model, run)
    except Exception as error:  # whatever a model raises when it misses an input
        if omitted and not is_out_of_memory(error):
            raise _left_out(name, model, [], omitted) from error
        raise
    towers = [path for path in unread if _is_idle_tower(model, path)]
    if towers or (unread and omitted):
        raise _left_out(name, model, unread, omitted)


def _serves(task: str, given: Collection[str]) -> bool:
    """Whether these inputs are all that the task is about."""
    kind = kind_of_input(task)
    return kind == "text" or (kind != "multimodal" and "input_ids" not in given)


def _is_tower(module: nn.Module) -> bool:
    return any(isinstance(part, transformers.PreTrainedModel | nn.ModuleList) for part in module.modules())


def _is_idle_tower(model: nn.Module, path: str) -> bool:
    """A stack that lies inside a layer which did run is that layer's arm for training, as in a normalizing flow."""
    module = model.get_submodule(path)
    holder = model.get_submodule(path.rpartition(".")[0])
    if isinstance(holder, transformers.PreTrainedModel):
        return _is_tower(module)
    return any(isinstance(part, transformers.PreTrainedModel) for part in module.modules())


def _left_out(name: Path, model: Any, modules: Sequence[str], inputs: Sequence[str]) -> UnsupportedError:
    parts = []
    if modules:
        parts.append(f"the weights of {listing(modules)}")
    if inputs:
        parts.append(f"the input {listing(inputs)}")
    hint = "Write a function that builds it, and name that as net.py:function with --input."
    if modules and model.can_generate() and not model.config.is_encoder_decoder:
        hint = "`--task text-generation` writes it for text alone."
    return UnsupportedError(f"a file of {name} would leave out {', and '.join(parts)}", hint)


class _Reads(TorchFunctionMode):
    """Notes the tensors that others are computed from. Asking for a dtype or a device is no reading."""

    def __init__(self, watched: set[int]) -> None:
        super().__init__()
        self.unread = watched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple | list) and not isinstance(result, torch.Size):
            self.unread -= {id(operand) for operand in pytree.tree_leaves((args, kwargs))}
        return result


def _unread_modules(model: nn.Module, run: Callable[[], object]) -> list[str]:
    """The outermost modules of which no weight is read."""
    with _Reads({id(weight) for weight in model.parameters()}) as reads:
        run()
    return list(_unread_below(model, "", reads.unread))


def _unread_below(parent: nn.Module, parent_path: str, unread: set[int]) -> Iterator[str]:
    # In a stack that runs, an idle layer is an expert that these inputs did not pick, or a head for training.
    if isinstance(parent, nn.ModuleDict | nn.ModuleList):
        return
    for name, module in parent.named_children():
        path = join(parent_path, name)
        weights = {id(weight) for weight in module.parameters()}
        if not weights or TRAINING_ONLY.search(path):
            continue
        if weights <= unread:
            yield path
        else:
            yield from _unread_below(module, path, unread)
