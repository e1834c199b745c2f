"""Branches and loops, as `If` and `Loop` nodes whose bodies read outer values directly."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.onnx.translating.emitter import Emitter
from freezecli.formats.onnx.translating.lowering import NoTranslation

# Translates a body on these operands, and returns its results.
Run = Callable[[fx.GraphModule, Sequence[Any]], list[Any]]


class ControlFlow:
    """One call of a higher-order operator."""

    def __init__(self, emitter: Emitter, node: fx.Node, run: Run) -> None:
        self._emitter = emitter
        self._node = node
        self._run = run

    def translate(self, args: Any) -> list[ir.Value]:
        kinds: dict[Any, Callable[..., ir.Node]] = {
            _torch.COND: self._branch,
            _torch.WHILE_LOOP: self._while,
            _torch.SCAN: self._scan,
            _torch.MAP: lambda step, sequences, operands: self._scan(step, [], sequences, operands),
        }
        if self._node.target not in kinds:
            raise NoTranslation("has no ONNX translation")
        results = kinds[self._node.target](*args[:4]).outputs
        return [self._emitter.describe(*pair) for pair in zip(results, self._fakes, strict=True)]

    @property
    def _fakes(self) -> Sequence[Any]:
        results = self._node.meta["val"]
        return results if isinstance(results, list | tuple) else [results]

    def _branch(self, condition: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Any) -> ir.Node:
        arms = {
            "then_branch": self._emitter.body("then_branch", [], lambda: self._run(if_true, operands)),
            "else_branch": self._emitter.body("else_branch", [], lambda: self._run(if_false, operands)),
        }
        return self._emitter.emit("If", self._truth(condition), outputs=len(self._fakes), **arms)

    def _while(self, test: fx.GraphModule, step: fx.GraphModule, initial: Any, operands: Any) -> ir.Node:
        emitter = self._emitter
        inputs = self._loop_inputs(len(initial))

        def turn() -> list[Any]:
            results = self._run(step, [*inputs[2:], *operands])
            return [self._truth(self._run(test, [*results, *operands])[0]), *results]

        starts = self._truth(emitter.within(lambda: self._run(test, [*initial, *operands]))[0])
        body = emitter.body("body", inputs, turn)
        return emitter.emit("Loop", None, starts, *map(emitter.value_of, initial), outputs=len(initial), body=body)

    def _scan(self, step: fx.GraphModule, initial: Any, sequences: Any, operands: Any) -> ir.Node:
        """A turn for each row of the sequences. Results beyond the carried ones are stacked."""
        emitter = self._emitter
        inputs = self._loop_inputs(len(initial))
        index, goes_on, *carried = inputs

        def turn() -> list[Any]:
            fakes = [node.meta["val"] for node in step.graph.find_nodes(op="placeholder")][len(carried) :]
            rows = [emitter.emit("Gather", sequence, index).outputs[0] for sequence in sequences]
            for row, fake in zip(rows, fakes, strict=False):
                emitter.describe(row, fake)
            return [goes_on, *self._run(step, [*carried, *rows, *operands])]

        sizes = emitter.emit("Shape", sequences[0]).outputs[0]
        turns = emitter.emit("Gather", sizes, emitter.constant(torch.tensor(0))).outputs[0]
        body = emitter.body("body", inputs, turn)
        starts = [emitter.value_of(start) for start in (True, *initial)]
        return emitter.emit("Loop", turns, *starts, outputs=len(self._fakes), body=body)

    def _loop_inputs(self, carried: int) -> list[ir.Value]:
        fakes = (0, True, *self._fakes[:carried])
        return [self._emitter.describe(ir.Value(name=self._node.name), fake) for fake in fakes]

    def _truth(self, condition: Any) -> ir.Value:
        value = self._emitter.value_of(condition)
        if value.dtype is ir.DataType.BOOL:
            return value
        return self._emitter.describe(self._emitter.emit("Cast", value, to=int(ir.DataType.BOOL)).outputs[0], True)
