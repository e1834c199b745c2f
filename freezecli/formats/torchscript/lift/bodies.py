"""Turn a region into the body of a `cond` or `while_loop`, which may neither write to nor return its operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from freezecli.base.names import unused
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.aliasing import viewed_by
from freezecli.formats.torchscript.lift.builder import Builder, Region, aten
from freezecli.formats.torchscript.lift.values import CannotLift, fake_of, is_tensor


def written_operands(regions: Sequence[Region]) -> list[fx.Node]:
    """The outer tensors that some region writes to in place. Bodies work on copies, which are then copied back."""
    operands = [node for node in operands_of(regions) if is_tensor(node)]
    written = [node for node in operands if any(region.writes_to(node) for region in regions)]
    if len({_torch.fake_storage(fake_of(node)) for node in written}) < len(written):
        raise CannotLift("a branch or loop writes in place to a tensor that it also reaches through another view")
    return written


def operands_of(regions: Sequence[Region]) -> list[fx.Node]:
    return list(dict.fromkeys(node for region in regions for node in region.captures))


def as_result(builder: Builder, value: Any) -> fx.Node:
    return builder.local(builder.as_tensor(value))


def finish(builder: Builder, region: Region, inputs: Sequence[fx.Node], results: Sequence[fx.Node]) -> fx.GraphModule:
    """Give the region's graph these placeholders, in this order, and these results."""
    graph = region.module.graph
    outputs: list[fx.Node] = []
    with builder.inside(region):
        for node in results:
            is_own = node.op == "call_function" and not viewed_by(node) and node not in outputs
            if not (is_own and _is_contiguous(fake_of(node))):
                node = builder.call(aten.clone.default, node, memory_format=torch.contiguous_format)
            outputs.append(node)
    graph.output(tuple(outputs))
    for node in reversed(inputs):
        first = next(iter(graph.nodes))
        if node is not first:
            first.prepend(node)
    for node in filter(region.writes_to, inputs):
        with graph.inserting_after(inputs[-1]):
            copy = graph.call_function(aten.clone.default, (node,))
        copy.meta.update(val=node.meta["val"], nn_module_stack=builder.stack)
        node.replace_all_uses_with(copy, delete_user_cb=lambda user, copy=copy: user is not copy)  # type: ignore[misc]
    region.module.recompile()
    return region.module


def placeholders_for(region: Region, operands: Sequence[fx.Node]) -> list[fx.Node]:
    return [region.captures.get(node) or region.placeholder(node.meta["val"]) for node in operands]


def attach(builder: Builder, body: fx.GraphModule, name: str) -> fx.Node:
    owner = builder.region.module
    name = unused(name, dict(owner.named_children()))
    setattr(owner, name, body)
    node = owner.graph.get_attr(name)
    node.meta["val"] = None
    return node


def fresh_like(builder: Builder, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """A fake tensor that stands for either: sizes that differ become unknown."""
    with _torch.faking(builder.mode):
        sizes = [
            ours if _torch.is_known(ours == theirs) else _torch.new_data_dependent_size(builder.mode)
            for ours, theirs in zip(first.shape, second.shape, strict=True)
        ]
        return first.new_empty(sizes)


def fresh_fake(builder: Builder, value: fx.Node | torch.Tensor) -> torch.Tensor:
    """A fake tensor of the same shape with memory of its own."""
    return fresh_like(builder, fake_of(value), fake_of(value))


def _is_contiguous(fake: torch.Tensor) -> bool:
    expected: Any = 1
    for size, stride in zip(reversed(fake.shape), reversed(fake.stride()), strict=True):
        if not _torch.is_known(stride == expected):
            return False
        expected *= size
    return True
