"""Run exported programs, and watch what happens inside them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.base.errors import is_out_of_memory
from freezecli.core.model import Results, Runner, Sample
from freezecli.core.results import fresh_copy, snapshot
from freezecli.core.steps import Observation
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nesting import compile_bodies
from freezecli.formats.exported.graph.nodes import all_calls, fetch, place_of, scope_of
from freezecli.formats.exported.graph.weights import weights_of
from freezecli.formats.exported.program import Program
from freezecli.passes.memory import storage_key


class ProgramRunner(Runner):
    """Interprets a program that is being worked on, over copies of its live weights."""

    def __init__(self, program: Program, device: torch.device) -> None:
        compile_bodies(program.module)
        self.program = program
        self.reached: set[tuple[fx.Node, bool]] = set()
        self.watched: dict[fx.Node, torch.Tensor | None] = {}
        self._device = device
        live = [target for target, weight in weights_of(program.module).items() if weight.live]
        self.live = _copies({target: fetch(program.module, target) for target in live})

    def call(self, method: str, sample: Sample) -> Results:
        values = fresh_copy(sample, self._device)
        arguments = [
            _as_expected(values.get(name, node.meta["val"]), node)
            for name, node in zip(self.program.input_names, self.program.placeholders, strict=True)
        ]
        with torch.no_grad():
            results = _Interpreter(self.program.module, self).run(*arguments)
        return Results(snapshot(zip(self.program.output_names, results, strict=True)))

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return {weights_of(self.program.module)[target].name: tensor for target, tensor in self.live.items()}


def _as_expected(value: Any, placeholder: fx.Node) -> Any:
    expected = placeholder.meta["val"]
    return torch.as_tensor(value, dtype=expected.dtype) if isinstance(expected, torch.Tensor) else value


def _copies(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies that share memory among themselves as the originals do."""
    storages = {storage_key(tensor): tensor.untyped_storage() for tensor in tensors.values()}
    storages = {key: storage.clone() for key, storage in storages.items()}
    return {
        name: old.new_empty(0).set_(storages[storage_key(old)], old.storage_offset(), old.shape, old.stride())
        for name, old in tensors.items()
    }


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, runner: ProgramRunner) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._runner = runner

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "get_attr" and self.module is self._runner.program.module and n.target in self._runner.live:
            return self._runner.live[str(n.target)]
        if n.target is _torch.COND or n.target is _torch.WHILE_LOOP:
            return self._control_flow(n)
        result = super().run_node(n)
        if n in self._runner.watched and isinstance(result, torch.Tensor):
            self._runner.watched[n] = result.to("cpu", copy=True)
        return result

    def _control_flow(self, node: fx.Node) -> Any:
        args: Any = self.fetch_args_kwargs_from_env(node)[0]
        if node.target is _torch.COND:
            self._runner.reached.add((node, bool(args[0])))
            return self._run(args[1] if args[0] else args[2], *args[3])
        condition, body, carried, operands = args
        while pytree.tree_leaves(self._run(condition, *carried, *operands))[0]:
            self._runner.reached.add((node, True))
            carried = self._run(body, *carried, *operands)
        return carried

    def _run(self, body: fx.GraphModule, *operands: Any) -> Any:
        return _Interpreter(body, self._runner).run(*operands)


def control_flow_nodes(module: fx.GraphModule) -> list[fx.Node]:
    nodes = [node for node in all_calls(module) if node.target is _torch.COND or node.target is _torch.WHILE_LOOP]
    return [node for node in nodes if not node.meta.get("custom", {}).get("ours")]


def last_nodes(module: fx.GraphModule) -> dict[str, fx.Node]:
    """The last tensor that each module call computes, by `path@key`, in the order in which the calls finish."""
    last: dict[str, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor):
            for key in [*(f"{call.path}@{call.key.partition('@')[2]}" for call in reversed(scope_of(node))), "@"]:
                last.pop(key, None)
                last[key] = node
    return last


def observe(program: Program, device: torch.device, samples: Sequence[Sample], *, outputs: bool) -> Observation:
    runner = ProgramRunner(program, device)
    last = last_nodes(program.module) if outputs else {}
    runner.watched = dict.fromkeys(last.values())
    try:
        for sample in samples[:1] if outputs else samples:
            runner.call("forward", sample)
    except Exception as error:  # whatever a kernel raises in a graph that a pass has broken
        # What ran before the fault is what blame needs.
        if not outputs or is_out_of_memory(error):
            raise
    arms: dict[str, bool] = {}
    for node in control_flow_nodes(program.module):
        labels = {True: "true arm", False: "false arm"} if node.target is _torch.COND else {True: "loop"}
        for taken, label in labels.items():
            description = f"the {label} in {place_of(node)}"
            arms[description] = arms.get(description, False) or (node, taken) in runner.reached
    values = {key: runner.watched[node] for key, node in last.items()}
    return Observation({key: value for key, value in values.items() if value is not None}, arms)
