"""Find the sets of weights in a checkpoint that fit a model, under any key and any prefix."""

import collections
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from freezecli.base.errors import cause_of, is_out_of_memory
from freezecli.base.names import ancestors, is_within, join, listing
from freezecli.formats.python import _torch
from freezecli.formats.python.eager import copy_of

# What DistributedDataParallel and torch.compile put in front of each name.
WRAPPER_NAMES = {"module", "_orig_mod"}
AVERAGED = re.compile(r"(?<![a-z])(ema|swa)|shadow|averag|avg|polyak", re.IGNORECASE)


@dataclass(frozen=True)
class WeightSet:
    key: str  # dotted, and empty for the top of the file
    state: dict[str, Any]
    # Why it cannot be loaded, to follow its name.
    problem: str = ""
    # The pickled module that has these weights.
    module: nn.Module | None = None


class Contents:
    """A checkpoint with its keys and prefixes joined into dotted names."""

    def __init__(self, saved: object) -> None:
        self.values: dict[str, Tensor] = {}
        # All else, containers too: a module may keep anything in its state dict.
        self._others: dict[str, object] = {}
        self.modules: dict[str, nn.Module] = {}
        # The layers' versions, by which their hooks bring old names up to date.
        self._versions: dict[str, Any] = {}
        self._add("", saved, ())

    def _add(self, key: str, value: object, holders: tuple[int, ...]) -> None:
        if id(value) in holders:
            return
        holders = (*holders, id(value))
        if isinstance(value, nn.Module):
            if not _torch.is_torchscript(value):
                self.modules.update(value.named_modules(prefix=key))
            value = value.state_dict()
        if isinstance(value, Tensor):
            self.values[key] = value
            return
        self._others[key] = value
        if isinstance(value, Mapping):
            for path, version in _torch.versions_in(value).items():
                self._versions[join(key, path).rstrip(".")] = version
            for name, part in value.items():
                # An optimizer's moments have the shapes of the weights.
                if not (name == "state" and "param_groups" in value):
                    self._add(join(key, str(name)), part, holders)
        elif isinstance(value, list | tuple):
            for position, part in enumerate(value):
                self._add(join(key, str(position)), part, holders)
        elif AVERAGED.search(key) and hasattr(value, "__dict__") and not callable(value):
            self._add(key, vars(value), holders)

    def under(self, key: str, own: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors under a key, and whatever else has a name that is in the model's own state dict."""
        state = _under(self.values, key)
        own_names = set(map(_bare, own))
        for name, value in _under(self._others, key).items():
            if _bare(name) in own_names:
                state = {other: part for other, part in state.items() if not is_within(other, name)}
                state[name] = value
        return _torch.with_versions(state, _under(self._versions, key))


def _under(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    found = {}
    for name, value in values.items():
        if is_within(name, key):
            found[name.removeprefix(key).removeprefix(".")] = value
    return found


def weight_sets(contents: Contents, model: nn.Module) -> list[WeightSet]:
    """Each set that comes near the model, with its problem if it does not fit."""
    own = model.state_dict(keep_vars=True)
    sets: list[WeightSet] = []
    # The innermost first: a set may lie among the names of another, as `ema.weight` does beside `weight`.
    for key in sorted(_likely_keys(contents, model), key=len, reverse=True):
        state = contents.under(key, own)
        weights = _tried(key, state, model, own)
        if weights.problem and _drop_other_sets(state, key, sets, own):
            weights = _tried(key, state, model, own)
        sets.append(weights)
    fitting = [weights for weights in sets if not weights.problem]
    averages = list(_averages(contents, model, fitting))
    averaged_keys = {weights.key for weights in averages}
    return [weights for weights in reversed(sets) if weights.key not in averaged_keys] + averages


def is_average(weights: WeightSet) -> bool:
    return bool(AVERAGED.search(weights.key))


def _likely_keys(contents: Contents, model: nn.Module) -> list[str]:
    """Hooks may rename anything, so only the amount of weights under a key rules it out."""
    needed = sum(weight.numel() for weight in model.parameters() if _has_a_shape(weight))
    sizes = collections.Counter({"": needed})
    for name, value in contents.values.items():
        size = value.numel() if _has_a_shape(value) else 0
        for key in ancestors(name):
            sizes[key] += size
    own_names = set(map(_bare, model.state_dict()))
    named = set[str]()
    for name in contents.values:
        named.update(key for key in ancestors(name) if _bare(name.removeprefix(f"{key}.")) in own_names)
    return [key for key, size in sizes.items() if 2 * size >= needed or key in named]


def _drop_other_sets(state: dict[str, Any], key: str, sets: list[WeightSet], own: Mapping[str, Any]) -> bool:
    """Remove the names that belong to a further set of weights, and tell whether there were any."""
    own_heads = {name.partition(".")[0] for name in own}
    heads = set()
    for other in sets:
        if is_within(other.key, key) and (is_average(other) or not other.problem):
            heads.add(other.key.removeprefix(key).removeprefix(".").partition(".")[0])
    others = [name for name in state if name.partition(".")[0] in heads - own_heads]
    if len(others) == len(state):
        return False
    for name in others:
        del state[name]
    return bool(others)


def _tried(key: str, given: dict[str, Any], model: nn.Module, own: Mapping[str, Any]) -> WeightSet:
    state = _under_own_names(given, own)
    misshapen = []
    for name, tensor in own.items():
        if _has_a_shape(tensor) and _has_a_shape(state.get(name)) and state[name].shape != tensor.shape:
            misshapen.append(f"{name} ({list(state[name].shape)}, not {list(tensor.shape)})")
    try:
        # Without `strict`, torch returns the names that it would otherwise raise for.
        outcome = copy_of(model).load_state_dict(state, strict=False)
    except Exception as error:  # torch's for a wrong shape, or any of a hook that meets weights which are not its own
        if is_out_of_memory(error):
            raise
        if misshapen:
            return WeightSet(key, state, f"has another shape for {listing(misshapen)}")
        return WeightSet(key, state, f"cannot be loaded: {cause_of(error)}")
    problems = []
    if outcome is not None and outcome.missing_keys:
        problems.append(f"lacks {listing(outcome.missing_keys)}")
    if outcome is not None and outcome.unexpected_keys:
        problems.append(f"has no place in the model for {listing(outcome.unexpected_keys)}")
    return WeightSet(key, state, "; ".join(problems))


def _under_own_names(given: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A wrapper may be around any submodule, and the model may have one too."""
    own_names = {_bare(name): name for name in own}
    state = {}
    for name, value in given.items():
        own_name = own_names.get(_bare(name), _bare(name))
        if name in own or own_name in given or own_name in state:
            own_name = name
        state[own_name] = value
    # safetensors stores a tied weight under one of its names.
    tied = {id(tensor): state[name] for name, tensor in own.items() if name in state and isinstance(tensor, Tensor)}
    for name, tensor in own.items():
        if id(tensor) in tied:
            state.setdefault(name, tied[id(tensor)])
    versions = {_bare(path): version for path, version in _torch.versions_in(given).items()}
    return _torch.with_versions(state, versions | _torch.versions_in(given))


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def _has_a_shape(value: object) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _averages(contents: Contents, model: nn.Module, fitting: list[WeightSet]) -> Iterator[WeightSet]:
    """Averages are often kept of the parameters alone, in a list or under changed names. Buffers are the raw ones."""
    if not fitting:
        return
    raw = min(fitting, key=is_average).state
    taken: set[int] = set()
    for weights in fitting:
        taken.update(id(value) for value in weights.state.values())
    own = model.state_dict(keep_vars=True)
    own_shapes = collections.Counter(tensor.shape for tensor in own.values() if _has_a_shape(tensor))
    left = {name: value for name, value in contents.values.items() if _has_a_shape(value) and id(value) not in taken}
    found: list[str] = []
    keys = dict.fromkeys(key for name in left for key in ancestors(name))
    for key in sorted(keys, key=len, reverse=True):
        if any(is_within(inner, key) for inner in found):
            continue
        if shadows := _as_parameters(_under(left, key), model, may_be_some=bool(AVERAGED.search(key))):
            found.append(key)
            yield _tried(key, raw | _with_ties(shadows, own), model, own)
    for key in sorted(filter(AVERAGED.search, keys), key=len):
        if any(is_within(other, key) or is_within(key, other) for other in found):
            continue
        shapes = collections.Counter(value.shape for value in _under(left, key).values() if value.numel() > 1)
        if shapes and shapes <= own_shapes:
            found.append(key)
            yield WeightSet(key, {}, "holds averages that cannot be matched with the model's parameters")


def _as_parameters(shadows: dict[str, Tensor], model: nn.Module, *, may_be_some: bool) -> dict[str, Tensor]:
    """The tensors by the names of the weights that they stand for. Empty if they stand for none."""
    own = {name: tensor for name, tensor in model.state_dict().items() if _has_a_shape(tensor)}
    parameters = [name for name, _ in model.named_parameters() if name in own]
    trainable = [name for name in parameters if model.get_parameter(name).requires_grad]
    if all(map(str.isdigit, shadows)):
        ordered = [shadows[position] for position in sorted(shadows, key=int)]
        for names in (parameters, trainable, list(own)):
            if [own[name].shape for name in names] == [shadow.shape for shadow in ordered]:
                return dict(zip(names, ordered, strict=True))
        return {}
    # A buffer's name can have no dots, so they are dropped or replaced.
    own_names = {_letters(name): name for name in own}
    named = {}
    for name, shadow in shadows.items():
        own_name = name if name in own else own_names.get(_letters(name))
        if own_name and own[own_name].shape == shadow.shape:
            named[own_name] = shadow
        elif shadow.numel() > 1:
            return {}
    if may_be_some or named.keys() >= set(trainable):
        return named
    return {}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", _bare(name))


def _with_ties(shadows: dict[str, Tensor], own: Mapping[str, Any]) -> dict[str, Tensor]:
    by_weight = {id(own[name]): shadow for name, shadow in shadows.items()}
    return {name: by_weight[id(weight)] for name, weight in own.items() if id(weight) in by_weight}
