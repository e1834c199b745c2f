"""Gather the operators that have no translation, so that one message names them all."""

from torch import fx

from freezecli.base.errors import UnsupportedError
from freezecli.base.names import listing
from freezecli.formats.exported.graph.nodes import operator_name, place_of
from freezecli.formats.onnx.translating.lowering import AxisFixed, NoTranslation

MOST_PLACES = 3


class Refusals:
    def __init__(self) -> None:
        # The places of each operator, by its name and the reason.
        self._places: dict[tuple[str, str], list[str]] = {}
        self._first: NoTranslation | None = None

    def add(self, node: fx.Node, error: NoTranslation) -> None:
        self._first = self._first or error
        places = self._places.setdefault((operator_name(node), str(error)), [])
        if place_of(node) not in places:
            places.append(place_of(node))
        if isinstance(error, AxisFixed):
            self.raise_if_any()  # every later operator would see the fixed axis

    def raise_if_any(self) -> None:
        if self._first is None:
            return
        lines = [f"`{name}` in {listing(places, MOST_PLACES)} {why}" for (name, why), places in self._places.items()]
        if len(lines) > 1:
            lines.insert(0, f"{len(lines)} operators cannot go to ONNX:")
        first_place = next(iter(self._places.values()))[0]
        raise UnsupportedError("\n  ".join(lines), self._first.hint, place=first_place) from self._first
