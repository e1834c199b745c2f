"""Make up calls and try them on the reference. Those that it answers are the probes; the others are no evidence."""

from collections.abc import Callable

from freezecli.base.counting import with_progress
from freezecli.verify.plan import Plan
from freezecli.verify.probes import values
from freezecli.verify.probes.prober import Prober, Scope
from freezecli.verify.probes.sizes import SizeProbes
from freezecli.verify.recording import Recorder, bytes_in

__all__ = ["Scope", "explore"]


def explore(plan: Plan, scope: Scope, recorder: Recorder, progress: Callable[[str], None] = lambda _: None) -> None:
    """Record probes after the plan's own calls, and note in the plan what they could not reach."""
    prober = Prober(plan, scope, recorder)
    if not bytes_in(prober.sample) and not prober.given_sizes:
        return
    values.start_without_noise(prober)
    values.start_from_livelier_sample(prober)

    sizes = SizeProbes(prober)
    stages: list[Callable[[], None]] = [
        sizes.probe_near,
        sizes.start_from_small_sizes,
        sizes.probe_one,
        sizes.probe_far,
        sizes.probe_around_relations,
        sizes.probe_trained_sizes,
        lambda: values.probe_padding(prober, sizes.longest),
        lambda: values.probe_other_values(prober),
        # The calls from which a model with state may not recover go last.
        sizes.probe_zero,
        lambda: values.probe_extreme_values(prober),
    ]
    for stage in with_progress(stages, "verifying: probing the source, part", progress):
        stage()
