"""`torch.autograd.grad` inside `forward`: the operators that lead to the outputs are differentiated as a function."""

from typing import Any

import torch
from torch import fx

from freezecli.base.errors import cause_of
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.aliasing import written_by
from freezecli.formats.exported.graph.nodes import bodies_of, fetch, is_getitem, is_random, is_scalar, operator_name
from freezecli.formats.exported.passes.gradients import DETACHES, is_without_grad
from freezecli.formats.torchscript.lift.builder import Builder, GradMode
from freezecli.formats.torchscript.lift.values import CannotLift, fake_of, is_tensor


def gradients(
    builder: Builder, outputs: list[fx.Node], inputs: list[fx.Node], seeds: Any, _: Any, create_graph: bool, *__: Any
) -> list[Any]:
    """None for an input that no output depends on."""
    outputs = [builder.local(output) for output in outputs]
    inputs = [builder.local(node) for node in inputs]
    seeds = [seed and builder.local(seed) for seed in seeds or [None] * len(outputs)]
    steps = _steps_from(builder.region.module.graph, inputs)
    read = [each for step in steps for each in step.all_input_nodes]
    given = [each for each in dict.fromkeys([*inputs, *read, *outputs, *filter(None, seeds)]) if each not in steps]

    def differentiate(*values: Any) -> Any:
        known = dict(zip(given, values, strict=True))
        with torch.enable_grad():
            known |= {each: known[each].detach().requires_grad_() for each in inputs}
            for step in steps:
                args, kwargs = fx.node.map_arg((step.args, step.kwargs), known.get)
                with torch.set_grad_enabled(not is_without_grad(step)):
                    known[step] = step.target(*args, **kwargs)  # type: ignore[operator]
            pairs = [(known[each], known.get(seed)) for each, seed in zip(outputs, seeds, strict=True)]
            ends, weights = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            return torch.autograd.grad(ends, [known[each] for each in inputs], weights, allow_unused=True)

    try:
        backward = _torch.traced(builder.mode, differentiate, list(map(fake_of, given)))
    except Exception as error:  # whatever autograd or a kernel raises on fake tensors
        raise CannotLift(f"`torch.autograd.grad` cannot be recorded: {cause_of(error)}") from error
    mode = builder.grad_mode
    builder.grad_mode = GradMode(is_enabled=create_graph, is_switched_off=not create_graph)
    results = _replayed(builder, backward, given)
    builder.grad_mode = mode
    return results


def _steps_from(graph: fx.Graph, inputs: list[fx.Node]) -> dict[fx.Node, None]:
    """The calls that depend on the inputs, and those that make the tensors which they write to, in order."""
    reached, written = set(inputs), set[int]()
    while True:
        count = len(reached)
        for node in graph.nodes:
            is_written = is_tensor(node) and _torch.fake_storage(fake_of(node)) in written
            is_computed = node.op == "call_function" and not is_scalar(node) and node.meta["val"] is not None
            if is_written and not is_computed:
                raise CannotLift("`torch.autograd.grad` follows a write to an input or a weight")
            is_cut_off = operator_name(node) in DETACHES or (is_without_grad(node) and not written_by(node))
            follows = not is_cut_off and not reached.isdisjoint(node.all_input_nodes)
            if is_computed and (is_written or follows):
                reached.add(node)
                written.update(_torch.fake_storage(fake_of(each)) for each in written_by(node))
        if len(reached) == count:
            break
    steps = dict.fromkeys(node for node in graph.nodes if node in reached and node not in inputs)
    if any(bodies_of(step) or is_random(step) for step in steps):
        raise CannotLift("`torch.autograd.grad` goes back through a branch, a loop or a random operator")
    return steps


def _replayed(builder: Builder, module: fx.GraphModule, arguments: list[fx.Node]) -> list[Any]:
    known: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.get)
        if node.op == "get_attr":
            known[node] = builder.constant(fetch(module, node.target))
        elif is_getitem(node):
            known[node] = args[0][args[1]]
        elif operator_name(node) in DETACHES:
            known[node] = args[0]  # autograd's own, which would cut off the gradient of the gradient
        elif node.op == "call_function":
            known[node] = builder.call(node.target, *args, **kwargs)
    return list(fx.node.map_arg(module.graph.output_node().args[0], known.get))  # type: ignore[arg-type]
