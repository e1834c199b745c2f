"""Find the attention whose queries or keys must be checked for NaN and infinity.

Where all scores of a row are -infinity, torch gives zeros and ONNX's kernels give NaN. With few keys, torch on a CPU
does the same for scores that are all NaN. Inside a transformer that does not show, since whatever spoils a query also
spoils the values or the residual stream, and so both results are NaN. A check there would only cost time and fusions.
"""

from collections.abc import Collection, Iterator

import torch
from torch import fx

from freezecli.core.model import CACHE_INPUT
from freezecli.core.safeguards import NOT_FINITE
from freezecli.formats.exported.graph.nodes import arguments_of, is_getitem
from freezecli.formats.exported.passes.editor import ProgramEditor
from freezecli.passes import finite

# One operand that is not finite spoils all the features of its position.
MIXERS = frozenset({"linear", "addmm", "matmul", "mm", "conv1d", "conv2d", "convolution", "layer_norm", "rms_norm"})
# Nothing of an operand is lost in these.
CARRIERS = (finite.MOVERS - {"pad", "constant_pad_nd"}) | {
    *("mul", "_to_copy", "_unsafe_view", "type_as", "repeat", "repeat_interleave")
}
PIECES = frozenset({"slice", "narrow", "select", "split", "split_with_sizes", "chunk", "unbind"})
KEEP_FINITE = (
    (MIXERS | CARRIERS | PIECES | finite.MOVERS | finite.LAYERS | finite.ARITHMETIC | finite.BOUNDED)
    | {"neg", "abs", "cos", "sin", "sum", "var", "square", "linalg_vector_norm", "clamp", "clamp_min", "softmax"}
    | {"bmm", "einsum", "where", "masked_fill", "index", "index_select", "gather", "expand_as", "alias"}
    | {"index_put", "index_copy", "slice_scatter", "select_scatter", "copy", "index_add", finite.ATTENTION}
    | {"view_as_real", "view_as_complex", "polar"}
)
# These read only the type and the sizes of their operand.
BLANKS = finite.MAKERS | {"new_empty", "empty_like"}
# The argument that must be above zero for a finite result.
NEED_POSITIVE = {"div": "other", "pow": "self", "sqrt": "self", "rsqrt": "self", "reciprocal": "self", "log": "self"}
NEVER_NEGATIVE = frozenset({"abs", "square", "relu", "sigmoid", "var", "linalg_vector_norm"})
KEEP_SIGN = frozenset({"to", "_to_copy", "expand", "expand_as", "unsqueeze", "view", "sqrt", "mean", "sum"})
# A layer that computes queries, keys and values at once has an axis of this size, or of 2 without the queries.
ROLES = 3


class SpoiltQueries:
    def __init__(self, editor: ProgramEditor) -> None:
        self._editor = editor

    def checkpoints(self, attention: fx.Node) -> list[finite.Checkpoint]:
        """Where to check its queries and keys. For most attention, nowhere."""
        arguments = arguments_of(attention)
        harmless = {*self._spoiling_the_values(arguments["value"]), *self._spoiling_the_residual(attention)}
        exposed = [
            finite.Checkpoint(arguments[name], attention, NOT_FINITE)
            for name in ("query", "key")
            if self._may_be_spoilt(arguments[name], harmless)
        ]
        points = finite.moved_back(self._editor, exposed)
        return [point for point in points if self._may_be_spoilt(point.value, harmless)]

    def _spoiling_the_values(self, values: fx.Node) -> Iterator[fx.Node]:
        """torch multiplies the zeros of such a row by the values, so it gives NaN too if all their features are."""
        return self._sources(values, is_mixed=False)

    def _spoiling_the_residual(self, attention: fx.Node) -> Iterator[fx.Node]:
        """What is added to the attention's result, if a later layer then spreads it over the features."""
        result = attention
        while len(readers := self._editor.readers(result)) == 1:
            reader = readers[0]
            name = self._editor.name(reader)
            others = [each for each in _float_operands(reader) if each is not result and each.op != "get_attr"]
            if name == "add" and others:
                if self._is_mixed_later(reader):
                    yield from self._sources(others[0], is_mixed=True)
                return
            if name not in MIXERS | CARRIERS | {"add", "div"} or name in ("cat", "stack"):
                return
            result = reader

    def _sources(self, start: fx.Node, is_mixed: bool) -> Iterator[fx.Node]:
        """The values that cannot be spoilt without all the features of a position of `start` being so."""
        pending, seen = [(start, is_mixed)], set()
        while pending:
            value, is_mixed = step = pending.pop()
            if step in seen:
                continue
            seen.add(step)
            if is_mixed:
                yield value
            name = self._editor.name(value)
            if name in MIXERS:
                is_mixed = True
            elif name in PIECES and _picks_features(value):
                is_mixed = False
            elif name not in CARRIERS and not is_getitem(value):
                continue
            pending += [(operand, is_mixed) for operand in _float_operands(value)]

    def _is_mixed_later(self, value: fx.Node) -> bool:
        pending, seen = [value], set[fx.Node]()
        while pending:
            for reader in set(self._editor.readers(pending.pop())) - seen:
                seen.add(reader)
                name = self._editor.name(reader)
                if name in MIXERS:
                    return True
                if name in CARRIERS or name in ("add", "div"):
                    pending.append(reader)
        return False

    def _may_be_spoilt(self, start: fx.Node, harmless: Collection[fx.Node]) -> bool:
        """Whether an input reaches it on a way of its own, or data does through an operator that may make NaN."""
        pending, seen = [(start, False)], set()
        while pending:
            value, is_behind_maker = step = pending.pop()
            if step in seen:
                continue
            seen.add(step)
            is_computed_from_data = value in harmless or self._editor.name(value) in finite.LAYERS
            if is_behind_maker and is_computed_from_data:
                return True
            if value in harmless or self._editor.name(value) in BLANKS:
                continue
            if value.op == "placeholder":
                # A cache holds the results of the model's own layers. Reading it again would slow every token.
                if not (self._editor.input_name(value) or "").startswith(CACHE_INPUT):
                    return True
                continue
            is_behind_maker = is_behind_maker or not self._keeps_finite(value)
            # Whole numbers are finite, but their logarithm need not be.
            operands = _tensor_operands(value) if is_behind_maker else _float_operands(value)
            pending += [(operand, is_behind_maker) for operand in operands]
        return False

    def _keeps_finite(self, call: fx.Node) -> bool:
        if call.op != "call_function" or is_getitem(call):
            return True
        name = self._editor.name(call)
        if name in MIXERS or name in finite.LAYERS or name == finite.ATTENTION or self._is_square(call):
            return True
        if name in NEED_POSITIVE:
            return self._is_positive(arguments_of(call)[NEED_POSITIVE[name]])
        return name in KEEP_FINITE and finite.adds_only_finite_numbers(self._editor, call)

    def _is_positive(self, value: object) -> bool:
        """As a norm's divisor is, through its epsilon."""
        if not isinstance(value, fx.Node):
            return isinstance(value, int | float) and value > 0
        if (constant := self._editor.constant(value)) is not None:
            return not constant.is_complex() and bool((constant > 0).all())
        name, arguments = self._editor.name(value), arguments_of(value)
        if name in KEEP_SIGN:
            return self._is_positive(arguments["self"])
        if name in ("clamp", "clamp_min"):
            return self._is_positive(arguments["min"]) and arguments.get("max") is None
        if name == "add" and arguments.get("alpha") == 1:
            return self._is_never_negative(arguments["self"]) and self._is_positive(arguments["other"])
        return False

    def _is_never_negative(self, value: fx.Node) -> bool:
        name = self._editor.name(value)
        if name in KEEP_SIGN:
            return self._is_never_negative(arguments_of(value)["self"])
        return name in NEVER_NEGATIVE or self._is_square(value)

    def _is_square(self, call: fx.Node) -> bool:
        name = self._editor.name(call)
        if name == "pow":
            return bool(call.args[1] == 2)
        return name == "mul" and call.args[0] is call.args[1]


def _picks_features(piece: fx.Node) -> bool:
    """A piece along another axis may leave out the position that is spoilt."""
    arguments = arguments_of(piece)
    shape = arguments["self"].meta["val"].shape
    size = shape[arguments["dim"]]
    is_last = arguments["dim"] % len(shape) == len(shape) - 1
    # Heads have an axis of their own by then, so a plain sequence of three positions is not taken for the roles.
    return is_last or (len(shape) > 3 and isinstance(size, int) and size <= ROLES)


def _tensor_operands(call: fx.Node) -> list[fx.Node]:
    return [operand for operand in call.all_input_nodes if _tensors_of(operand)]


def _float_operands(call: fx.Node) -> list[fx.Node]:
    return [
        operand
        for operand in call.all_input_nodes
        if any(tensor.is_floating_point() or tensor.is_complex() for tensor in _tensors_of(operand))
    ]


def _tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    results = value if isinstance(value, list | tuple) else [value]
    return [result for result in results if isinstance(result, torch.Tensor)]
