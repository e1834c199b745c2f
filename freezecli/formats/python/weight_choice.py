"""Choose the one set of weights, or the one pickled module, that a checkpoint has for a model. Never by guess."""

from pathlib import Path

import torch
from torch import Tensor, nn

from freezecli.base.errors import UsageError
from freezecli.base.names import ancestors, did_you_mean, is_within, listing
from freezecli.formats.python.weight_sets import WRAPPER_NAMES, Contents, WeightSet, is_average, weight_sets

# What --weights-key calls the weights that are under no key.
TOP = "."


def choose_weights(contents: Contents, model: nn.Module | None, cls: type, path: Path, key: str | None) -> WeightSet:
    """`model` is None if only its class is known. Then only a pickled module can serve."""
    sets = weight_sets(contents, model) if model is not None else []
    choices = _choices(contents, sets, cls)
    if key is not None:
        choices = _with_key(choices, key)
        sets = _with_key(sets, key)
        if not (choices or sets):
            raise _unknown_key(contents, path, key)
    choices = _distinct(choices)
    if not any(not choice.problem for choice in choices):
        raise _none_fits(choices or sets, path, model)
    if len(choices) > 1:
        keys = ", ".join(choice.key or f"{TOP} (under no key)" for choice in choices)
        raise UsageError(f"{path} holds several sets of weights: {keys}", "Choose one with --weights-key KEY.")
    return choices[0]


def _choices(contents: Contents, sets: list[WeightSet], cls: type) -> list[WeightSet]:
    """The pickled modules come first, since they are more than their weights."""
    fitting = [weights for weights in sets if not weights.problem]
    module_keys = [weights.key for weights in fitting if weights.key in contents.modules]
    # One that was changed after it was built need not fit any more.
    for key, module in contents.modules.items():
        is_another_network = type(module).__module__.startswith("torch.") and bool(fitting)
        if isinstance(module, cls) and not is_another_network:
            module_keys.append(key)
    if not (module_keys or fitting):
        module_keys = [key for key in contents.modules if not _holders(contents, key)]
    # One without weights, such as a loss, is no rival to one with them.
    module_keys = [key for key in module_keys if contents.modules[key].state_dict()] or module_keys
    module_keys = [key for key in module_keys if not set(_holders(contents, key)) & set(module_keys)]
    # A module around the model may be a part of it, such as one that scales its input.
    for key in list(module_keys):
        module_keys += [holder for holder in _holders(contents, key) if _adds_to_the_model(contents.modules[holder])]
    choices = []
    for key in dict.fromkeys(module_keys):
        module = _unwrapped(contents.modules[key])
        choices.append(WeightSet(key, module.state_dict(), module=module))
    choices += [weights for weights in fitting if weights.key not in contents.modules]
    return choices + [weights for weights in sets if is_average(weights) and not weights.state]


def _holders(contents: Contents, key: str) -> list[str]:
    return [outer for outer in ["", *ancestors(key)] if outer != key and outer in contents.modules]


def _is_wrapper(module: nn.Module) -> bool:
    children = [name for name, _ in module.named_children()]
    return type(module).__module__.startswith("torch.") and len(children) == 1 and children[0] in WRAPPER_NAMES


def _unwrapped(module: nn.Module) -> nn.Module:
    while _is_wrapper(module):
        [module] = module.children()
    return module


def _adds_to_the_model(module: nn.Module) -> bool:
    return not _is_wrapper(module) and type(module).forward is not nn.Module.forward


def _with_key(sets: list[WeightSet], key: str) -> list[WeightSet]:
    """Those with that key. If none of these fits, those below it too."""
    key = key.strip(".")
    exact = [weights for weights in sets if weights.key == key]
    if any(not weights.problem for weights in exact):
        return exact
    return [weights for weights in sets if is_within(weights.key, key)]


def _distinct(choices: list[WeightSet]) -> list[WeightSet]:
    kept: list[WeightSet] = []
    for choice in choices:
        if choice.problem or not any(_are_equal(choice, other) for other in kept):
            kept.append(choice)
    return kept


def _are_equal(first: WeightSet, second: WeightSet) -> bool:
    if first.state.keys() != second.state.keys():
        return False
    for name, value in first.state.items():
        other = second.state[name]
        if value is other:
            continue
        if isinstance(value, Tensor) and isinstance(other, Tensor):
            if not torch.equal(value, other):
                return False
        elif repr(value) != repr(other):
            return False
    return True


def _unknown_key(contents: Contents, path: Path, key: str) -> UsageError:
    keys = list(dict.fromkeys(outer for name in contents.values for outer in ancestors(name)))
    shortest = sorted(keys, key=lambda known: known.count("."))
    hint = f"{did_you_mean(key, keys)}It has tensors under: {listing(shortest) or TOP}."
    return UsageError(f"{path} has no weights for the model under '{key}'", hint)


def _none_fits(sets: list[WeightSet], path: Path, model: nn.Module | None) -> UsageError:
    if not any(weights.state or weights.key for weights in sets):
        return UsageError(f"{path} holds no weights", "Give safetensors, a state_dict, or a checkpoint that has one.")
    own_names = set(model.state_dict()) if model is not None else set()
    nearest = max(sets, key=lambda weights: (len(own_names & weights.state.keys()), -len(weights.key)))
    place = f"'{nearest.key}' in {path}" if nearest.key else str(path)
    return UsageError(f"{place} {nearest.problem}", "Check that --arg builds the model that was trained.")
