"""What --preserve names in a TorchScript module."""

from dataclasses import dataclass, field

from freezecli.base.errors import UsageError
from freezecli.base.names import is_within, join, listing
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.formats.torchscript.tree import Holder, Slot
from freezecli.passes import preserve
from freezecli.recipe.schema import Recipe

# Every module has these; they are not the author's attributes.
BOOKKEEPING = ("training", "_is_full_backward_hook")


@dataclass
class Selection:
    slots: dict[Slot, str] = field(default_factory=dict)  # with the reason
    whole_modules: dict[Holder, str] = field(default_factory=dict)
    # Methods to freeze, by dotted name. Those of whole modules stay as they are.
    methods: dict[str, Holder] = field(default_factory=dict)
    # Methods that verification should call.
    callable: list[str] = field(default_factory=list)


def select(source: ScriptSource, recipe: Recipe) -> Selection:
    modules = dict(source.root.modules())
    attributes = {name: slot for name, slot in source.root.attributes() if name.rpartition(".")[2] not in BOOKKEEPING}
    methods = {
        join(path, name): holder
        for path, holder in modules.items()
        for name in _torch.methods(holder.handle)
        if not name.startswith("__")
    }
    _refuse_compiled_constants(modules, recipe)
    selection = Selection()
    for pattern in recipe.preserve:
        named = preserve.resolve_patterns([pattern], [*attributes, *filter(None, modules), *methods], source.path)
        # A glob that reaches into modules is meant for their attributes, not for each one's `forward`.
        is_for_methods = not any(name in attributes or name in modules for name in named)
        for name, reason in named.items():
            if name in methods and (is_for_methods or not name.endswith(".forward")):
                selection.callable.append(name)
            elif name in modules:
                selection.whole_modules |= {holder: reason for _, holder in modules[name].modules()}
            covered = (slot for each, slot in attributes.items() if name not in methods and is_within(each, name))
            selection.slots = dict.fromkeys(covered, reason) | selection.slots
    if recipe.preserve_parameters:
        tensors = (slot for slot in attributes.values() if slot.kind != "attribute" and slot.value is not None)
        selection.slots = dict.fromkeys(tensors, preserve.ALL_PARAMETERS) | selection.slots
    if "forward" in methods:
        selection.callable.insert(0, "forward")
    selection.callable = list(dict.fromkeys(selection.callable))
    if not selection.callable:
        hint = f"Name its entry points with --preserve: {listing([name for name in methods if '.' not in name])}."
        raise UsageError(f"{source.path} has no `forward` method", hint)
    selection.methods = {
        name: methods[name] for name in selection.callable if methods[name] not in selection.whole_modules
    }
    return selection


def _refuse_compiled_constants(modules: dict[str, Holder], recipe: Recipe) -> None:
    for name in recipe.preserve:
        path, _, leaf = name.rpartition(".")
        if path in modules and leaf in modules[path].constants:
            raise UsageError(
                f"'{name}' cannot be preserved: it was declared constant when the model was scripted",
                "Its value is already part of the code. To keep it live, script the model without marking it constant.",
            )
