"""The verifier and the tolerance that a job's files are held to."""

import torch

from freezecli.base.limits import MIB
from freezecli.core.model import Inputs
from freezecli.core.steps import Context, Written
from freezecli.jobs.job import Job
from freezecli.verify.compare import Tolerance
from freezecli.verify.inputs.samples import methods_that_suit
from freezecli.verify.plan import Plan, plan_calls
from freezecli.verify.probes.explore import Scope
from freezecli.verify.scouting import can_scout
from freezecli.verify.verifier import Verifier

# A model is verified sparingly from this size of its weights on.
LARGE_WEIGHT_BYTES = 8 * MIB


def plan_for(job: Job, inputs: Inputs, written: Written) -> Plan:
    source = job.source
    fed_methods = methods_that_suit(source, job.methods, inputs.samples[0])
    signatures = {method: source.signature(method) or [] for method in fed_methods}
    plan = plan_calls(inputs, signatures, written.editable)
    plan.unreached_methods += [method for method in job.methods if method not in fed_methods]
    return plan


def verifier_for(job: Job, context: Context, written: Written) -> Verifier:
    source = job.source
    assert context.inputs is not None
    plan = plan_for(job, context.inputs, written)
    hints = source.hints(job.methods[0])
    scope = Scope(
        written.size_conditions,
        written.turning_points,
        is_for_half_precision=tolerance_for(job).is_widened,
        # Another tool's file has no forms of ours to keep onnxruntime's kernels from an empty tensor.
        tries_empty_axes=can_scout() or source.engine.has_torch_kernels,
        without_noise=hints.without_noise,
        trained_sizes=hints.trained_sizes,
        may_have_state=not hints.is_stock,
        is_large=sum(source.weight_bytes().values()) >= LARGE_WEIGHT_BYTES,
    )
    engines = (source.engine, job.runtime.engine)
    return Verifier(
        source.reference,
        plan,
        engines,
        scope,
        reclaim_memory=job.reclaim_memory,
        scratch=context.scratch,
        progress=context.progress,
    )


def tolerance_for(job: Job) -> Tolerance:
    precision = getattr(torch, job.dtype) if job.dtype else None
    return Tolerance(job.recipe.rtol, job.recipe.atol, precision)
