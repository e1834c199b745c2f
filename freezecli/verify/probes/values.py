"""Probe with other values. `variations.py` makes the samples."""

from freezecli.core.safeguards import NoNanInInput
from freezecli.verify.compare import is_vacuous
from freezecli.verify.plan import Call, Kind
from freezecli.verify.probes import variations
from freezecli.verify.probes.prober import Prober
from freezecli.verify.probes.relations import Sizes


def start_without_noise(prober: Prober) -> None:
    """Have the later probes start from inputs whose noise is at zero, if the model takes those."""
    if prober.scope.without_noise is None:
        return
    quiet = prober.scope.without_noise(prober.sample)
    if prober.try_values(Kind.VALUES, "the inputs with their noise at zero", quiet):
        prober.sample = quiet


def start_from_livelier_sample(prober: Prober) -> None:
    """If outputs are empty or NaN on all the given inputs, have the probes start from inputs on which fewer are."""
    given = [call for call in prober.plan.calls if call.method == prober.method]
    fewest = min(_count_vacuous_outputs(prober, call) for call in given)
    if not fewest:
        return
    for label, sample in variations.livelier(prober.sample, prober.masks):
        call = prober.try_values(Kind.VALUES, label, sample)
        if call is None:
            continue
        count = _count_vacuous_outputs(prober, call)
        if count >= fewest:
            prober.recorder.forget(call)
            continue
        prober.sample = sample
        fewest = count
        if not fewest:
            return


def _count_vacuous_outputs(prober: Prober, call: Call) -> int:
    results = prober.recorder.answers[call].results
    return sum(is_vacuous(value) for value in results.values.values())


def probe_padding(prober: Prober, far: Sizes | None) -> None:
    for label, sample in variations.padded(prober.sample, prober.masks):
        prober.try_values(Kind.MASKS, label, sample)
    if not far:
        return
    # A window or a block meets the padding only in a sequence that is longer than it.
    for label, sample in variations.padded(prober.sample_at(far), prober.masks):
        prober.record(prober.call(Kind.MASKS, f"on {label}, at {prober.describe(far)}", sample))


def probe_other_values(prober: Prober) -> None:
    others = variations.other_values(prober.sample, prober.masks)
    prober.try_values(Kind.VALUES, "other values", others)
    if not prober.ranges.hold(others):
        prober.try_values(Kind.VALUES, "other values within the range of each column", prober.ranges.clamped(others))
    prober.try_values(Kind.VALUES, "values of either sign", variations.other_signs(prober.sample, prober.masks))


def probe_extreme_values(prober: Prober) -> None:
    for kind, label, sample in variations.other_magnitudes(prober.sample, prober.masks):
        prober.try_values(kind, label, sample)
    large_integers = variations.large_integers(prober.sample, prober.masks, prober.uses)
    prober.try_values(Kind.LARGE, "large integers", large_integers)
    for name, sample in variations.with_nan(prober.sample, prober.masks):
        prober.record(prober.call(Kind.NAN, f"on a NaN in '{name}'", sample, NoNanInInput(name)))
