"""The operators whose ONNX kernels differ from torch's on NaN or infinity, and the checks that keep those away."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from freezecli.base.names import listing
from freezecli.core.safeguards import NOT_FINITE, CheckedOperands, Safeguard, Special, named
from freezecli.formats.exported.graph.nodes import all_calls, is_getitem, operator_name
from freezecli.formats.exported.passes.editor import ProgramEditor
from freezecli.formats.exported.program import Program
from freezecli.formats.onnx.translating.spoilt_queries import SpoiltQueries
from freezecli.passes import finite

# Keys in an FX node's metadata. The first has the special values that checks keep away from the call's operands, the
# second the check of the node's own result.
KEPT_AWAY = "kept_away"
RESULT_CHECK = "result_check"
# Mending these would cost more than a check. The operator check finds any others, at the price of a second run.
DIFFERING = {
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu", "grid_sampler", "grid_sampler_2d"), NOT_FINITE),
    **dict.fromkeys(("stft", "istft", "fft_fft", "fft_ifft", "fft_rfft", "fft_irfft"), NOT_FINITE),
    **dict.fromkeys(("fft_fft2", "fft_ifft2", "fft_rfft2", "fft_irfft2", "fft_fftn", "fft_rfftn"), NOT_FINITE),
    "glu": NOT_FINITE,
}
# These have an exact form, which pools twice. After a layer a check of the model's input is cheaper.
MAX_POOLS = frozenset({"max_pool1d", "max_pool2d", "max_pool3d"})
MASKS_ARE_FINITE = CheckedOperands(finite.ATTENTION, Special.NEGATIVE_INFINITY, in_mask=True)


@dataclass(frozen=True)
class ResultCheck:
    specials: frozenset[Special]
    text: str


def plan_checks(program: Program, safeguards: Collection[Safeguard]) -> None:
    """Mark the calls that rely on a check, and the values that translation is to check."""
    needs = {call: _known_need(call, safeguards) for call in all_calls(program.module)}
    pools = [call for call in needs if _plain_name(call) in MAX_POOLS]
    attentions = [call for call in needs if _plain_name(call) == finite.ATTENTION]
    if not pools and not attentions and not any(needs.values()):
        return
    editor = ProgramEditor(program.module)
    if not finite.looks_for_nan(editor):
        # Only a check for all special values can move back through sums. Else each layer would have its own.
        in_need = [*pools, *(call for call, specials in needs.items() if specials)]
        needs.update(dict.fromkeys(_after_layers(program, editor, in_need), NOT_FINITE))
    needs = {call: specials for call, specials in needs.items() if specials}
    for call, specials in needs.items():
        call.meta[KEPT_AWAY] = specials
    points = _checkpoints(editor, needs, MASKS_ARE_FINITE in safeguards)
    queries = SpoiltQueries(editor)
    points += [(finite.ATTENTION, point) for call in attentions for point in queries.checkpoints(call)]
    _mark_checked_values(program, points)


def kept_away(call: fx.Node) -> frozenset[Special]:
    specials: frozenset[Special] = call.meta.get(KEPT_AWAY, frozenset())
    return specials


def _known_need(call: fx.Node, safeguards: Collection[Safeguard]) -> frozenset[Special]:
    name = _plain_name(call)
    found = {special for special in Special if CheckedOperands(name, special) in safeguards}
    if name == finite.ATTENTION and MASKS_ARE_FINITE in safeguards:
        found.add(Special.NEGATIVE_INFINITY)
    return DIFFERING.get(name, frozenset()) | found


def _after_layers(program: Program, editor: ProgramEditor, calls: list[fx.Node]) -> list[fx.Node]:
    """Those that read the results of layers, with nothing between that could hide a position with -infinity."""
    results: set[fx.Node] = set()
    keep_finite = finite.MOVERS | finite.ARITHMETIC | finite.BOUNDED
    for call in all_calls(program.module):
        if is_getitem(call) and call.args[0] in results:
            results.add(call)
        name = editor.name(call)
        operands = [value for values in editor.operands(call).values() for value in values]
        computed = [value for value in operands if value.op != "get_attr"]
        follows_layers = name in keep_finite and bool(computed) and results.issuperset(computed)
        if name in finite.LAYERS or (follows_layers and finite.adds_only_finite_numbers(editor, call)):
            results.add(call)
    return [call for call in calls if call in results]


def _checkpoints(
    editor: ProgramEditor, needs: dict[fx.Node, frozenset[Special]], checks_masks: bool
) -> list[tuple[str, finite.Checkpoint]]:
    """Each with the name of the operator that it protects."""
    found = []
    for name in sorted(set(map(_plain_name, needs))):
        own = {call: need for call, need in needs.items() if _plain_name(call) == name}
        points = finite.checkpoints(editor, own)
        if checks_masks:
            points += _float_masks(editor, own)
        found += [(name, point) for point in points]
    return found


def _mark_checked_values(program: Program, points: list[tuple[str, finite.Checkpoint]]) -> None:
    specials: dict[fx.Node, frozenset[Special]] = {}
    protected: dict[fx.Node, list[str]] = {}
    for name, point in points:
        specials[point.value] = specials.get(point.value, frozenset()) | point.specials
        protected.setdefault(point.value, []).append(name)
    input_names = dict(zip(program.placeholders, program.input_names, strict=True))
    for value, excluded in specials.items():
        text = f"no {named(excluded)} reaches {listing(list(dict.fromkeys(protected[value])))}"
        if value in input_names:
            text += f" from {input_names[value]}"
        value.meta[RESULT_CHECK] = ResultCheck(excluded, text)


def _float_masks(editor: ProgramEditor, calls: Collection[fx.Node]) -> Iterator[finite.Checkpoint]:
    for call in calls:
        for mask in editor.operands(call).get(finite.MASK, []):
            if editor.dtype(mask) is not torch.bool and editor.constant(mask) is None:
                yield finite.Checkpoint(mask, call, frozenset({Special.NEGATIVE_INFINITY}))


def _plain_name(call: fx.Node) -> str:
    return operator_name(call).removeprefix("aten::")
