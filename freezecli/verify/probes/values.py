"""Probe with other values. `variations.py` makes the samples."""

from freezecli.core.safeguards import NoNanInInput
from freezecli.verify.plan import Kind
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
    given = [call for call in prober.recorder.answers if call.method == prober.method and not call.is_made_up]
    fewest = min(prober.count_vacuous_outputs(call) for call in given)
    if not fewest:
        return
    for label, sample in variations.livelier(prober.sample, prober.masks):
        call = prober.try_values(Kind.VALUES, label, sample)
        if call is None:
            continue
        count = prober.count_vacuous_outputs(call)
        if count >= fewest:
            prober.recorder.forget(call)
            continue
        prober.sample = sample
        fewest = count
        if not fewest:
            return


def probe_padding(prober: Prober, longest: Sizes | None) -> None:
    if not prober.masks:
        return
    # Rows are padded differently, so they are all kept.
    start = prober.sample_at(prober.shorter_sizes) if prober.shorter_sizes else prober.sample
    for label, sample in variations.padded(start, prober.masks):
        prober.try_values(Kind.MASKS, label, sample, start)
    if not longest:
        return
    # A window or a block meets the padding only in a sequence that is longer than it.
    for label, sample in variations.padded(prober.sample_at(longest), prober.masks):
        prober.record(prober.call(Kind.MASKS, f"on {label}{prober.place_of(sample)}", sample))


def probe_other_values(prober: Prober) -> None:
    start = prober.small_sample
    others = variations.other_values(start, prober.masks)
    # The first call on one row has had them.
    if not prober.has_one_row:
        prober.try_values(Kind.VALUES, "other values", others)
    if not prober.ranges.hold(others):
        prober.try_values(Kind.VALUES, "other values within the range of each column", prober.ranges.clamped(others))
    prober.try_values(Kind.VALUES, "values of either sign", variations.other_signs(start, prober.masks))


def probe_extreme_values(prober: Prober) -> None:
    if prober.uses.reads_numbers:
        # A loop over plain numbers calls no operator, so the guard could not stop it.
        prober.plan.unprobed.append("extreme values, since the model may take a size or a count from its inputs")
        return
    start = prober.small_sample
    for kind, label, sample in variations.other_magnitudes(start, prober.masks):
        prober.try_values(kind, label, sample)
    prober.try_values(Kind.LARGE, "large integers", variations.large_integers(start, prober.masks, prober.uses))
    for name, sample in variations.with_nan(start, prober.masks):
        label = f"on a NaN in '{name}'{prober.place_of(sample)}"
        prober.record(prober.call(Kind.NAN, label, sample, NoNanInInput(name)))
