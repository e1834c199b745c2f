"""Choose the calls that verification makes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import sympy

from freezecli.core.model import Inputs, Sample
from freezecli.verify.inputs.samples import Trial, at_sizes, missing_arguments, symbol_sizes

CALLS_IN_A_ROW = 3


@dataclass(frozen=True)
class Call:
    method: str
    sample: Sample
    label: str
    # Preserved tensors to edit before the call, in the source and in the output alike.
    edits: Sequence[str] = ()
    # The output may refuse this call, though it must not answer it wrongly.
    may_be_refused: bool = False


@dataclass
class Plan:
    inputs: Inputs
    calls: list[Call] = field(default_factory=list)
    second_sizes: dict[str, int] = field(default_factory=dict)
    rigid_axes: list[str] = field(default_factory=list)  # called free, but the source took no other size
    unreached_methods: list[str] = field(default_factory=list)


def plan_calls(inputs: Inputs, trial: Trial, editable: Sequence[str]) -> Plan:
    plan = Plan(inputs)
    for number, sample in enumerate(inputs.samples, start=1):
        plan.calls += _round(sample, trial, f"input {number}", CALLS_IN_A_ROW)
    first = inputs.samples[0]
    sizes = symbol_sizes(first, inputs.free_axes)
    changed = _second_sizes(inputs, sizes, trial)
    plan.second_sizes = {str(symbol): size for symbol, size in changed.items()}
    plan.rigid_axes = [str(symbol) for symbol in sizes if symbol not in changed]
    if changed:
        plan.calls += _round(at_sizes(first, inputs.free_axes, sizes | changed), trial, "the second size", 1)
    if editable and plan.calls:
        plan.calls.append(Call(plan.calls[0].method, first, "a call after editing what is preserved", editable))
    plan.calls += _at_size_one(inputs, sizes, trial, plan.calls[0].method) if plan.calls else []
    reached = {call.method for call in plan.calls}
    plan.unreached_methods = [method for method in trial.signatures if method not in reached]
    return plan


def _round(sample: Sample, trial: Trial, label: str, repeats: int) -> list[Call]:
    """Each method that the sample can feed. The first is called again after each other, to see what that one wrote."""
    methods = [method for method, arguments in trial.signatures.items() if not missing_arguments(arguments, sample)]
    methods.sort(key=lambda method: (method != "forward", not trial.signatures[method]))
    order = methods[:1] * repeats
    for method in methods[1:]:
        order += [method] * repeats + methods[:1]
    return [Call(method, sample, f"call {number} on {label}") for number, method in enumerate(order, start=1)]


def _at_size_one(inputs: Inputs, sizes: dict[sympy.Symbol, int], trial: Trial, method: str) -> list[Call]:
    """Size 1 is special: it broadcasts and is squeezed, and torch reasons about free axes as if it could not occur."""
    larger = [symbol for symbol, size in sizes.items() if size > 1]
    for symbols in dict.fromkeys([tuple(larger), tuple(larger[:1])]) if larger else ():
        sample = at_sizes(inputs.samples[0], inputs.free_axes, sizes | dict.fromkeys(symbols, 1))
        if trial.accepts(sample):
            return [
                Call(method, sample, f"a call at {', '.join(f'{symbol}=1' for symbol in symbols)}", may_be_refused=True)
            ]
    return []


def _second_sizes(inputs: Inputs, sizes: dict[sympy.Symbol, int], trial: Trial) -> dict[sympy.Symbol, int]:
    """Another size for each free axis that the source accepts. They differ, so that swapped axes show."""

    def accepts(changes: dict[sympy.Symbol, int]) -> bool:
        return trial.accepts(at_sizes(inputs.samples[0], inputs.free_axes, sizes | changes))

    together: dict[sympy.Symbol, int] = {}
    for symbol, size in sizes.items():
        together[symbol] = next(each for each in itertools.count(size + 1) if each not in together.values())
    if not together or accepts(together):
        return together
    changes: dict[sympy.Symbol, int] = {}
    for symbol, size in sizes.items():
        found = next((other for other in _other_sizes(size) if accepts(changes | {symbol: other})), None)
        changes |= {symbol: found} if found else {}
    doubled = {symbol: 2 * size for symbol, size in sizes.items()}
    return doubled if len(changes) < len(sizes) and accepts(doubled) else changes


def _other_sizes(size: int) -> Iterator[int]:
    candidates = (size + 1, 2 * size, size - 1, size + 2, size + 8, size + 32, size // 2, 3 * size)
    return (other for other in dict.fromkeys(candidates) if other > 0 and other != size)
