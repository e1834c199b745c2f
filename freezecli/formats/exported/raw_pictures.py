"""Put --preprocess before a program."""

import re
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.core.raw_pictures import WHITE, RawPicture
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import guard_text
from freezecli.formats.exported.graph.nodes import insert_call
from freezecli.formats.exported.graph.weights import add_constant
from freezecli.formats.exported.program import Program

aten = torch.ops.aten


def take_raw(program: Program, picture: RawPicture) -> None:
    position = program.input_names.index(picture.name)
    raw = program.placeholders[position]
    _move_guards(program, raw, picture)
    normalized = raw.meta["val"]
    readers = set(raw.users)
    shape = [normalized.shape[axis] for axis in picture.model_axes]
    raw.meta["val"] = _torch.new_fake(program.fake_mode, shape, picture.raw_dtype, normalized.device)
    raw.meta.pop("tensor_meta", None)

    shape_env = program.fake_mode.shape_env
    assert shape_env is not None

    def call(target: Any, value: fx.Node, *others: Any) -> fx.Node:
        operands = fx.node.map_arg((value, *others), lambda node: node.meta["val"])
        with _torch.faking(program.fake_mode), shape_env.suppress_guards():
            return insert_call(raw, target, (value, *others), target(*operands))

    graph = program.module.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        # Floats from 0 to 1, as the source took them, would pass for black pictures.
        insert_call(raw, _torch.ASSERT_METADATA, (raw, None, None, picture.raw_dtype), None)
        mean = add_constant(program.module, "picture_mean", picture.mean.to(normalized.device), named=False)
        std = add_constant(program.module, "picture_std", picture.std.to(normalized.device), named=False)
        value = raw
        if picture.spec.is_channels_last:
            value = call(aten.contiguous.default, call(aten.permute.default, value, picture.raw_axes))
        value = call(aten.div.Tensor, call(aten.to.dtype, value, torch.float32), WHITE)
        value = call(aten.div.Tensor, call(aten.sub.Tensor, value, mean), std)
        if picture.dtype is not torch.float32:
            value = call(aten.to.dtype, value, picture.dtype)
    raw.replace_all_uses_with(value, readers.__contains__)

    if program.example_inputs:
        examples = list(program.in_spec.flatten_up_to(program.example_inputs))
        examples[position] = picture.nearest_raw(examples[position])
        program.example_inputs = pytree.tree_unflatten(examples, program.in_spec)


def _move_guards(program: Program, raw: fx.Node, picture: RawPicture) -> None:
    """Guards name the input's axes by their numbers."""
    path = guard_text.input_paths(program)[raw]
    paths = [path, f"L['flat_args'][{program.placeholders.index(raw)}]"]
    size = re.compile(rf"((?:{'|'.join(map(re.escape, paths))})\.(?:size\(\)\[|size\(|shape\[))(\d+)")
    program.guards = [
        size.sub(lambda found: f"{found[1]}{picture.raw_axes[int(found[2])]}", guard) for guard in program.guards
    ]
