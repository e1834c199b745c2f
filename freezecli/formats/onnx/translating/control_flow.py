"""Branches and loops, as `If` and `Loop` nodes whose bodies read outer values directly."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.onnx.translating.lowering import NoTranslation

if TYPE_CHECKING:
    from freezecli.formats.onnx.translating.translator import Translator

# Translates a body on these operands, and returns its results.
Run = Callable[[fx.GraphModule, Sequence[Any]], list[Any]]


class ControlFlow:
    """One call of a higher-order operator."""

    def __init__(self, translator: "Translator", node: fx.Node, run: Run) -> None:
        self._translator = translator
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
        return [self._translator.describe(*pair) for pair in zip(results, self._fakes, strict=True)]

    @property
    def _fakes(self) -> Sequence[Any]:
        results = self._node.meta["val"]
        return results if isinstance(results, list | tuple) else [results]

    def _branch(self, condition: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Any) -> ir.Node:
        arms = {
            "then_branch": self._translator.body("then_branch", [], lambda: self._run(if_true, operands)),
            "else_branch": self._translator.body("else_branch", [], lambda: self._run(if_false, operands)),
        }
        return self._translator.emit("If", self._truth(condition), outputs=len(self._fakes), **arms)

    def _while(self, test: fx.GraphModule, step: fx.GraphModule, initial: Any, operands: Any) -> ir.Node:
        translator, inputs = self._translator, self._loop_inputs(len(initial))

        def turn() -> list[Any]:
            results = self._run(step, [*inputs[2:], *operands])
            return [self._truth(self._run(test, [*results, *operands])[0]), *results]

        starts = self._truth(translator.within(lambda: self._run(test, [*initial, *operands]))[0])
        body = translator.body("body", inputs, turn)
        return translator.emit(
            "Loop", None, starts, *map(translator.value_of, initial), outputs=len(initial), body=body
        )

    def _scan(self, step: fx.GraphModule, initial: Any, sequences: Any, operands: Any) -> ir.Node:
        """A turn for each row of the sequences. Results beyond the carried ones are stacked."""
        translator, inputs = self._translator, self._loop_inputs(len(initial))
        index, goes_on, *carried = inputs

        def turn() -> list[Any]:
            fakes = [node.meta["val"] for node in step.graph.find_nodes(op="placeholder")][len(carried) :]
            rows = [translator.emit("Gather", each, index).outputs[0] for each in sequences]
            for row, fake in zip(rows, fakes, strict=False):
                translator.describe(row, fake)
            return [goes_on, *self._run(step, [*carried, *rows, *operands])]

        sizes = translator.emit("Shape", sequences[0]).outputs[0]
        turns = translator.emit("Gather", sizes, translator.constant(torch.tensor(0))).outputs[0]
        body = translator.body("body", inputs, turn)
        starts = [translator.value_of(each) for each in (True, *initial)]
        return translator.emit("Loop", turns, *starts, outputs=len(self._fakes), body=body)

    def _loop_inputs(self, carried: int) -> list[ir.Value]:
        fakes = (0, True, *self._fakes[:carried])
        return [self._translator.describe(ir.Value(name=self._node.name), fake) for fake in fakes]

    def _truth(self, condition: Any) -> ir.Value:
        value = self._translator.value_of(condition)
        if value.dtype is ir.DataType.BOOL:
            return value
        return self._translator.describe(
            self._translator.emit("Cast", value, to=int(ir.DataType.BOOL)).outputs[0], True
        )
