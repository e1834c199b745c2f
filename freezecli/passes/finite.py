"""Find where to check that no NaN or infinity reaches a kernel that would answer otherwise than torch's.

Most layers give finite results on finite operands and spread NaN. So one check of the model's input usually stands for
all the kernels behind it. Where an operator may make such values itself, as `log` does, its result is checked.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from freezecli.base._torch import pytree
from freezecli.core.safeguards import NOT_FINITE, Special
from freezecli.passes.editor import Call, Editor, Value

# By the name of the argument in torch's schema. A layer's own tensors are taken to be finite.
PARAMETERS = frozenset({"weight", "bias", "running_mean", "running_var", "params"})
# Their results hold their operands' values.
MOVERS = frozenset(
    {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "expand"}
    | {"contiguous", "clone", "detach", "to", "dropout", "cat", "stack", "flip", "roll", "pad", "constant_pad_nd"}
    | {"pixel_shuffle", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"}
)
# An infinity that enters one of these comes out as NaN, or as infinities of either sign.
LAYERS = frozenset(
    {"linear", "convolution", "_convolution", "conv1d", "conv2d", "conv3d"}
    | {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "embedding", "lstm", "gru", "rnn_tanh"}
    | {"batch_norm", "_native_batch_norm_legit_no_training", "group_norm", "instance_norm", "layer_norm", "rms_norm"}
)
ATTENTION = "scaled_dot_product_attention"
MASK = "attn_mask"
# Behind a layer these stay finite. Elsewhere they may be handling a mask of infinities.
ARITHMETIC = frozenset(
    {"add", "sub", "mul", "mean", "relu", "leaky_relu", "prelu", "elu", "gelu", "silu", "mish", "hardswish"}
    | {f"{kind}_pool{axes}d" for kind in ("max", "avg", "adaptive_avg") for axes in (1, 2, 3)}
    | {"upsample_linear1d", "upsample_bilinear2d"}
)
# These keep NaN, and turn an infinity into a number.
BOUNDED = frozenset({"sigmoid", "tanh", "relu6", "hardtanh", "hardsigmoid"})
MAKERS = frozenset({"zeros", "ones", "new_zeros", "new_ones", "zeros_like", "ones_like"})
# A model with one of these expects NaN or infinity, so its file should answer rather than reject.
NAN_AWARE = frozenset(
    {"isnan", "isinf", "isfinite", "isposinf", "isneginf", "nan_to_num", "fmax", "fmin"}
    | {"nansum", "nanmean", "nanmedian", "nanquantile"}
)


@dataclass(frozen=True)
class Checkpoint:
    """A value that must not hold these special values, and the first call on the way that reads it."""

    value: Value
    reader: Call
    specials: frozenset[Special]


def looks_for_nan(editor: Editor) -> bool:
    for call in editor.calls():
        name = editor.name(call)
        if name in NAN_AWARE:
            return True
        if name in ("eq", "ne"):
            operands = editor.operands(call)
            if operands.get("self") == operands.get("other"):
                return True
    return False


def checkpoints(
    editor: Editor, needs: Mapping[Call, frozenset[Special]], *, tells_specials_apart: bool = True
) -> list[Checkpoint]:
    """`needs` has the calls, in running order, each with the special values that must not reach it.

    Checks that cannot tell these apart would reject a mask, so they stay behind attention that has one.
    """
    points = [point for call, specials in needs.items() for point in _operands(editor, call, specials)]
    return moved_back(editor, points, tells_specials_apart=tells_specials_apart)


def moved_back(editor: Editor, points: Iterable[Checkpoint], *, tells_specials_apart: bool = True) -> list[Checkpoint]:
    """The earliest checks that can stand for these."""
    found: list[Checkpoint] = []
    # A check in one arm of a branch does not serve the other arm.
    seen: set[tuple[Value, frozenset[Special], object]] = set()
    for start in points:
        pending = [start]
        while pending:
            point = pending.pop()
            key = (point.value, point.specials, editor.region(point.reader))
            is_written = editor.is_written(point.value)
            if key in seen and not is_written:
                continue
            seen.add(key)
            earlier = None if is_written else _before(editor, point, tells_specials_apart)
            if earlier is None:
                found.append(point)
            else:
                pending += earlier
    return found


def _before(editor: Editor, point: Checkpoint, may_check_masks: bool) -> Iterable[Checkpoint] | None:
    """The checks of the producer's operands that can stand for this one, or None if it must stay."""
    producer = editor.origin(point.value)
    if producer is None or editor.schema(producer) is None:
        return None
    name = editor.name(producer)
    if name in MAKERS or (name == "nan_to_num" and adds_only_finite_numbers(editor, producer)):
        return ()
    if name in LAYERS:
        return _operands(editor, producer, NOT_FINITE)
    if name == ATTENTION:
        return _before_attention(editor, producer, may_check_masks)
    if name in BOUNDED:
        specials = point.specials & {Special.NAN}
    elif name in MOVERS or (name in ARITHMETIC and point.specials == NOT_FINITE):
        specials = point.specials
    else:
        return None
    if not adds_only_finite_numbers(editor, producer):
        return None
    return _operands(editor, producer, specials)


def _before_attention(editor: Editor, call: Call, may_check_masks: bool) -> Iterable[Checkpoint] | None:
    """It is a layer with a mask. A row that sees nothing gives zeros."""
    for mask in editor.operands(call).get(MASK, []):
        constant = editor.constant(mask)
        if constant is not None and not (constant < math.inf).all():
            return None
        if constant is None and editor.dtype(mask) is not torch.bool and not may_check_masks:
            return None
    return _operands(editor, call, NOT_FINITE)


def _operands(editor: Editor, call: Call, specials: frozenset[Special]) -> Iterator[Checkpoint]:
    """Those that may hold special values in one call and not in another."""
    for argument, values in editor.operands(call).items():
        own_specials = specials
        if argument == MASK:
            own_specials = specials - {Special.NEGATIVE_INFINITY}  # which hides a position
        if argument in PARAMETERS or not own_specials:
            continue
        for value in values:
            dtype = editor.dtype(value)
            may_be_float = dtype is None or dtype.is_floating_point or dtype.is_complex
            if may_be_float and editor.constant(value) is None:
                yield Checkpoint(value, call, own_specials)


def adds_only_finite_numbers(editor: Editor, call: Call) -> bool:
    for setting in pytree.tree_leaves(editor.settings(call)):
        if isinstance(setting, float) and not math.isfinite(setting):
            return False
    for values in editor.operands(call).values():
        for constant in map(editor.constant, values):
            if constant is not None and not constant.isfinite().all():
                return False
    return True
