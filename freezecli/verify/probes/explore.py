"""Make up calls and try them on the reference. Those that it answers are the probes; the others are no evidence."""

from freezecli.verify.plan import Plan
from freezecli.verify.probes import values
from freezecli.verify.probes.prober import Prober, Scope
from freezecli.verify.probes.sizes import SizeProbes
from freezecli.verify.recording import Recorder, bytes_in

__all__ = ["Scope", "explore"]


def explore(plan: Plan, scope: Scope, recorder: Recorder) -> None:
    """Record probes after the plan's own calls, and note in the plan what they could not reach."""
    prober = Prober(plan, scope, recorder)
    if not bytes_in(prober.sample) and not prober.given_sizes:
        return
    values.start_without_noise(prober)
    values.start_from_livelier_sample(prober)

    sizes = SizeProbes(prober)
    near = sizes.probe_near()
    sizes.probe_one()
    far = sizes.probe_far(near)
    sizes.probe_around_relations()
    values.probe_padding(prober, far)
    values.probe_other_values(prober)

    # The calls from which a model with state may not recover go last.
    if scope.tries_empty_axes:
        sizes.probe_zero()
    if prober.uses.reads_numbers:
        # A loop over plain numbers calls no operator, so the guard could not stop it.
        plan.unprobed.append("extreme values, since the model may take a size or a count from its inputs")
    else:
        values.probe_extreme_values(prober)
