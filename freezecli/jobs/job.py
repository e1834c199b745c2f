"""A job is a list of steps. The same loop runs every job, for writing, tuning and blame alike."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from freezecli.base.errors import VerificationError
from freezecli.base.file_formats import Format
from freezecli.base.mapping import reclaim_memory
from freezecli.core.model import Runner, Source
from freezecli.core.runtime import Runtime
from freezecli.core.steps import Context, Draft, Step, Written
from freezecli.passes.runner import pass_step
from freezecli.recipe.pass_table import FUSION_PASSES, PASSES, PRECISION_PASS, TUNING_PASSES, Level
from freezecli.recipe.schema import PassStep, Recipe
from freezecli.report.data import StepRecord
from freezecli.runtimes.table import main_runtime


@dataclass(frozen=True)
class Job:
    source: Source
    recipe: Recipe
    output_format: Format
    # The job's own steps. A level stands for the recipe's passes at that level.
    outline: Sequence[Step | Level]
    # Further steps, after which no pass and no quantizing could work on the graph.
    finishing: Sequence[Step] = ()
    # The methods that the output will have.
    methods: Sequence[str] = ("forward",)
    # Such a job needs inputs, and their free axes decide what the output accepts.
    records_on_inputs: bool = True
    may_tune: bool = False
    may_cast: bool = True
    # One recipe may serve several commands, so a setting that is not for this one is only a warning.
    warnings: Sequence[str] = ()
    # The kinds of safeguard that its steps can give the file.
    safeguard_kinds: tuple[type, ...] = ()

    @property
    def tunes(self) -> bool:
        return self.may_tune and self.recipe.tune

    @property
    def tunable_passes(self) -> list[str]:
        """The fusions and tuning passes for the graph that this job writes."""
        if not self.may_tune:
            return []
        names = []
        for name in [*FUSION_PASSES, *TUNING_PASSES]:
            row = PASSES[name]
            is_in_the_way = row.hides_layers and self.quantizes
            if self.levels[-1] in row.modules and not is_in_the_way:
                names.append(name)
        return names

    @property
    def idle_passes(self) -> list[str]:
        """The recipe's tuning passes that are for another job's kernels."""
        names = [wanted.name for wanted in self.recipe.passes]
        return [name for name in names if name in TUNING_PASSES and name not in self.tunable_passes]

    @property
    def quantizes(self) -> bool:
        return self.output_format is Format.ONNX and self.recipe.quantize is not None

    @property
    def translates(self) -> bool:
        return Level.PROGRAM in self.levels and Level.ONNX in self.levels

    @property
    def dtype(self) -> str | None:
        """The precision that this job gives to the output's layers."""
        return self.recipe.dtype if self.may_cast else None

    @property
    def is_lossy(self) -> bool:
        return self.quantizes or self.narrows

    @functools.cached_property
    def narrows(self) -> bool:
        """Whether --dtype loses precision, which it does not if all weights have that dtype already."""
        if self.dtype in (None, "float32"):
            return False
        weights = self.source.weights().values()
        dtypes = {str(weight.dtype) for weight in weights if weight.is_floating_point()}
        return dtypes != {f"torch.{self.dtype}"}

    @property
    def levels(self) -> list[Level]:
        return [entry for entry in self.outline if isinstance(entry, Level)]

    @property
    def runtime(self) -> Runtime:
        return main_runtime(self.output_format)

    def steps(self) -> list[Step]:
        return [*self.main_steps(), *self.finishing_steps()]

    def main_steps(self) -> list[Step]:
        steps = []
        for entry in self.outline:
            if isinstance(entry, Step):
                steps.append(entry)
            else:
                steps += [pass_step(wanted) for wanted in self._passes() if self._level_for(wanted) is entry]
        return steps

    def finishing_steps(self) -> list[Step]:
        steps = list(self.finishing)
        if self.recipe.no_checks:
            steps.append(Step("remove_checks", "removing the checks", _remove_checks))
        return steps

    def with_checks(self, are_kept: bool = True) -> "Job":
        return dataclasses.replace(self, recipe=self.recipe.model_copy(update={"no_checks": not are_kept}))

    def open(self, written: Written, warn: Callable[[str], None] = lambda _: None) -> Runner:
        """Load a file of this job as its users will."""
        return self.runtime.open(written, self.source.device, warn)

    def reclaim_memory(self) -> None:
        """Free the loads that are no longer used, so that a large model is in memory once at a time."""
        bytes_of_a_load = 0
        if not self.source.maps_its_loads:
            bytes_of_a_load = sum(path.stat().st_size for path in self.source.files)
        reclaim_memory(bytes_of_a_load)

    def _passes(self) -> list[PassStep]:
        """The recipe's passes that apply. A change of precision goes after the folds and before the tuning."""
        passes = [wanted for wanted in self.recipe.passes if wanted.name not in self.idle_passes]
        if self.quantizes:
            passes = [wanted for wanted in passes if wanted.is_custom or not PASSES[wanted.name].hides_layers]
        if not self.dtype:
            return passes
        # In ONNX, attention is spelt out, and its softmax would be in half precision too.
        casts_attention = self.output_format is not Format.ONNX
        options = {"dtype": self.dtype, "keep": self.recipe.keep_float32, "attention": casts_attention}
        tuning_positions = [index for index, wanted in enumerate(passes) if wanted.name in TUNING_PASSES]
        position = min(tuning_positions, default=len(passes))
        passes.insert(position, PassStep.model_construct(name=PRECISION_PASS, options=options))
        return passes

    def _level_for(self, wanted: PassStep) -> Level | None:
        """Where a pass goes. A custom one without a place still gets a step, which reports that it was not run."""
        for level in self.levels:
            if level in wanted.levels:
                return level
        return self.levels[0] if wanted.is_custom else None


def _remove_checks(draft: Draft, _: Context) -> Draft:
    draft.remove_checks()
    return draft


def run_steps(
    steps: Sequence[Step],
    context: Context,
    progress: Callable[[str], None] = lambda _: None,
    *,
    start: Draft | None = None,
) -> list[Draft]:
    """Run the steps on a draft, or else on a new copy of the source. Returns the last draft of each level, in order."""
    drafts: dict[Level, Draft] = {}
    current: Source | Draft = context.source
    if start is not None:
        drafts[start.level] = start
        current = start
    for position, step in enumerate(steps):
        progress(f"running {step.label}" if step.is_pass else step.label)
        started = time.perf_counter()
        draft = step.run(current, context)
        context.report.steps.append(StepRecord(step.name, round(time.perf_counter() - started, 4)))
        drafts[draft.level] = draft
        current = draft
        if not step.is_pass:
            continue
        is_last_pass = position + 1 == len(steps) or not steps[position + 1].is_pass
        if context.recipe.checks.when == "each":
            _check_graph(draft, f"after {step.label}", context)
        elif is_last_pass:
            _check_graph(draft, "after the last pass", context)
    return list(drafts.values())


def _check_graph(draft: Draft, moment: str, context: Context) -> None:
    for problem in draft.problems():
        if context.recipe.checks.on_failure == "error":
            hint = "Mend the pass, or set `checks: {on_failure: warn}` to leave the judgement to verification."
            raise VerificationError(f"a check failed {moment}: {problem}", hint)
        context.report.warn(f"a check failed {moment}: {problem}")
