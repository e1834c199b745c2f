"""The free sizes and integers among a program's inputs, as the variables of formulas."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from freezecli.core.model import FreeAxes
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import formulas, solving
from freezecli.formats.exported.conditions.formulas import Formula, Inexpressible, Operation, Point, apply

SMALL = range(1, 41)
LARGE = [size + step for size in (48, 64, 96, 128, 256, 512, 1024, 4096, 65536) for step in (-1, 0, 1)]
MIXED_POINTS = 200
# An equation between several sizes is solved for each, with the others at these.
STARTS = (*range(1, 9), 16, 32, 64)
MOST_SOLVED_TOGETHER = 6
MOST_MENDED = 8


@dataclass(frozen=True)
class Variable:
    input: fx.Node
    axis: int | None  # None for an input that is an integer
    size: torch.SymInt
    # In terms of the job's free axes, if it is one of them.
    symbol: sympy.Expr | None

    @property
    def is_positive(self) -> bool:
        """Whether recording took it to be at least 1, as it does every axis that the model does not test for 0."""
        return self.axis is not None and bool(_torch.recorded_expression(self.size).is_positive)


class Variables:
    """Each axis is a variable of its own, even if it shares a size with another: a file has to check that it does."""

    def __init__(self, inputs: Mapping[str, fx.Node], free_axes: FreeAxes) -> None:
        self.by_name: dict[str, Variable] = {}
        # torch's symbols in terms of the variables.
        self._symbols: dict[str, Formula] = {}
        self._formulas: dict[Any, Formula | None] = {}
        for name, node in inputs.items():
            for axis, size in _free_sizes(node.meta["val"]):
                symbol = None if axis is None else free_axes.get(name, {}).get(axis)
                label = name if axis is None else f"{name}.shape[{axis}]"
                if isinstance(symbol, sympy.Symbol) and str(symbol) not in {*self.by_name, *inputs}:
                    label = str(symbol)
                self.by_name[label] = Variable(node, axis, size, symbol)
        self._example = {label: _torch.example_of(each.size) for label, each in self.by_name.items()}
        recorded = {label: _torch.recorded_expression(each.size) for label, each in self.by_name.items()}
        for label, expression in sorted(recorded.items(), key=lambda item: not item[1].is_Symbol):
            self._solve(label, expression)

    def _solve(self, label: str, expression: sympy.Expr) -> None:
        """A derived axis, such as `2 * half + 1`, may be all that tells its symbol."""
        offset, rest = expression.as_coeff_Add()
        factor, symbol = rest.as_coeff_Mul()
        if symbol.is_Symbol and factor.is_Integer:
            shifted = apply("add", label, -int(offset)) if offset else label
            self._symbols.setdefault(str(symbol), shifted if factor == 1 else apply("floordiv", shifted, int(factor)))

    def formula(self, expression: Any) -> Formula | None:
        """One of torch's expressions, or None if it depends on data."""
        if isinstance(expression, int | float):
            return expression
        if expression not in self._formulas:
            try:
                self._formulas[expression] = formulas.parse(_torch.as_python(expression), self._symbols.get)
            except Inexpressible:
                self._formulas[expression] = None
        return self._formulas[expression]

    def formula_of(self, number: Any) -> Formula | None:
        return self.formula(_torch.expression_of(number))

    def ties(self, labels: Iterable[str] | None = None) -> dict[str, Formula]:
        """The variables, of all or of these, that recording took to follow from others."""
        found = {label: self.formula_of(self.by_name[label].size) for label in labels or self.by_name}
        return {label: formula for label, formula in found.items() if formula is not None and formula != label}

    def example(self) -> dict[str, int]:
        return dict(self._example)

    def with_empty_axes(self, labels: Iterable[str]) -> Iterator[Point]:
        """The example with one of these axes at 0, for each in turn, and then with all of them."""
        axes = [label for label in labels if self.by_name[label].axis is not None]
        groups = [[label] for label in axes]
        if len(axes) > 1:
            groups.append(axes)
        ties = self.ties() if axes else {}
        for group in groups:
            yield _tied(self._example | dict.fromkeys(group, 0), ties)

    def counterexamples(self, formula: Formula) -> list[Point]:
        """Sizes at which a formula is false, from a search around the example and around its own constants."""
        # A size that follows from others moves only with those.
        formula = formulas.substituted(formula, self.ties(formulas.variables(formula)))
        # The search looks only at the variables that matter, since a model may have hundreds.
        start = {label: self._example[label] for label in formulas.variables(formula)}
        breaking = [each for each in self._changes(formula) if not formulas.holds(formula, start | each)]
        ties = self.ties() if breaking else {}
        points = (_tied(self._example | change, ties) for change in breaking)
        return list({tuple(point.values()): point for point in points if self._is_valid(point)}.values())

    def with_links_kept(self, points: Sequence[Point], broken: Formula, others: Iterable[Formula]) -> list[Point]:
        """For some counterexamples of `broken` that also break a relation between several sizes, ones that do not."""
        ties = self.ties() if points else {}
        broken = formulas.substituted(broken, ties)
        untied = (formulas.substituted(other, ties) for other in others if points)
        links = [other for other in untied if other != broken and len(formulas.variables(other)) > 1]
        breaking = [point for point in points if not all(formulas.holds(link, point) for link in links)]
        spread = breaking[:: len(breaking) // MOST_MENDED + 1]
        found = (_tied(solving.mended(point, links, broken), ties) for point in spread)
        return [point for point in found if self._is_valid(point)]

    def proves(self, comparison: Operation) -> bool:
        """Whether algebra shows that it holds at all sizes, as torch's comparisons of strides often do."""
        sizes = [label for label in formulas.variables(comparison) if self.by_name[label].is_positive]
        return formulas.is_provable(comparison, positive=sizes)

    def _is_valid(self, point: Point) -> bool:
        for label, size in point.items():
            variable = self.by_name[label]
            least = 1 if variable.is_positive else 0
            if variable.axis is not None and size < least:
                return False
        return True

    def _changes(self, formula: Formula) -> Iterator[dict[str, int]]:
        labels, example_sizes = formulas.variables(formula), dict.fromkeys(self._example.values())
        constants = sorted({abs(part) for part in formulas.parts(formula) if type(part) is int})
        products = [first * second for first, second in itertools.combinations_with_replacement(constants, 2)]
        landmarks = [*constants, *products, *(size * times for size in example_sizes for times in (1, 2))]
        near = [size + step for size in landmarks for step in (0, 1, -1, 2, -2)]
        sizes = [size for size in dict.fromkeys([*SMALL, *near, *LARGE]) if size > 0]
        for label in labels:
            variable = self.by_name[label]
            yield from ({label: size} for size in sizes)
            if not variable.is_positive:
                yield {label: 0}
            if variable.axis is None:
                yield from ({label: -size} for size in sizes)
        if len(labels) > 1:
            yield from (dict.fromkeys(labels, size) for size in sizes)
            generator = random.Random(0)
            for count in range(MIXED_POINTS):
                yield {label: generator.choice(sizes[: 4 + count]) for label in labels}
        yield from self._solutions(formula, labels)

    def _solutions(self, formula: Formula, labels: list[str]) -> Iterator[dict[str, int]]:
        starts = [{label: self._example[label] for label in labels}]
        if 1 < len(labels) <= MOST_SOLVED_TOGETHER:
            starts += [dict.fromkeys(labels, size) for size in STARTS]
        for start, label in itertools.product(starts, labels):
            for size in solving.sizes_where_sides_meet(formula, start, label):
                yield start | {label: size}

    def relation(self, formula: Formula) -> sympy.Basic | None:
        """Over the symbols of the job's free axes. None if those cannot say when it is false."""
        symbols = {label: self.by_name[label].symbol for label in formulas.variables(formula)}
        if None in symbols.values():
            return None
        relation = formulas.as_sympy(formula, symbols)
        return relation if relation.free_symbols else None


def _tied(sizes: dict[str, int], ties: Mapping[str, Formula]) -> dict[str, int]:
    return sizes | {label: formulas.value_at(tie, sizes) for label, tie in ties.items()}


def _free_sizes(value: Any) -> list[tuple[int | None, torch.SymInt]]:
    sizes: list[Any] = list(enumerate(value.shape)) if isinstance(value, torch.Tensor) else [(None, value)]
    return [(axis, size) for axis, size in sizes if isinstance(size, torch.SymInt) and _is_free(size)]


def _is_free(size: torch.SymInt) -> bool:
    return bool(_torch.recorded_expression(size).free_symbols)
