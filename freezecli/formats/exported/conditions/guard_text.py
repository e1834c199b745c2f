"""Guards as a .pt2 holds them: Python text about `L`, the dictionary of `forward`'s arguments."""

import ast
import functools
import re
from collections.abc import Iterable

import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.formulas import Formula
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.program import Program

LAYOUT_METHODS = {"stride", "storage_offset"}


def input_paths(program: Program) -> dict[fx.Node, str]:
    """Such as `L['batch']['image']`, for each input."""
    args, kwargs = pytree.tree_unflatten(range(len(program.placeholders)), program.in_spec)
    names = program.argument_names or [f"arg_{position}" for position in range(len(args))]
    leaves = pytree.tree_flatten_with_path(dict(zip(names, args, strict=False)) | kwargs)[0]
    return {program.placeholders[position]: "L" + pytree.keystr(path) for path, position in leaves}


def write_guards(conditions: Iterable[Formula], program: Program, variables: Variables) -> list[str]:
    paths = input_paths(program)
    names = {
        label: paths[each.input] + ("" if each.axis is None else f".size()[{each.axis}]")
        for label, each in variables.by_name.items()
    }
    return [formulas.as_text(each, names) for each in conditions]


def is_about_layout(guard: str) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr in LAYOUT_METHODS for node in ast.walk(ast.parse(guard)))


def meanings(program: Program, variables: Variables) -> dict[str, Formula]:
    """What each piece of a guard that reads an input stands for."""
    labels = {(each.input, each.axis): label for label, each in variables.by_name.items()}
    positions = {node: position for position, node in enumerate(program.placeholders)}
    found: dict[str, Formula] = {}
    for node, path in input_paths(program).items():
        value = node.meta["val"]
        pieces: dict[str, Formula] = {}
        if isinstance(value, torch.Tensor):
            sizes: list[Formula] = [labels.get((node, axis)) or int(size) for axis, size in enumerate(value.shape)]
            pieces[".dim()"] = len(sizes)
            pieces[".numel()"] = functools.reduce(functools.partial(formulas.apply, "mul"), sizes or [1])
            for axis, size in enumerate(sizes):
                pieces[f".size()[{axis}]"] = pieces[f".size({axis})"] = pieces[f".shape[{axis}]"] = size
        elif isinstance(value, int | float | torch.SymInt):
            pieces[""] = labels.get((node, None)) or (int(value) if isinstance(value, torch.SymInt) else value)
        # The signature calls the parts of `*args` args_0 and so on, and strict export counts the flat inputs.
        starred = re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", path)
        for spelling in (starred, f"L['flat_args'][{positions[node]}]"):
            found = {spelling + piece: meaning for piece, meaning in pieces.items()} | found
        found |= {path + piece: meaning for piece, meaning in pieces.items()}
    return found
