"""The report. Its fields are the keys of the JSON file, so later versions only add to them."""

import copy
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from freezecli.base.digests import sha256_of

Fate = Literal["folded", "preserved", "kept", "removed"]
CheckStatus = Literal["passed", "failed", "not_run"]
Verdict = Literal["passed", "failed", "skipped"]


@dataclass
class TensorRecord:
    name: str
    dtype: str
    # A free axis has its name, and one whose size is not known has None.
    shape: list[int | str | None] | None


@dataclass
class Signature:
    inputs: list[TensorRecord] = field(default_factory=list)
    outputs: list[TensorRecord] = field(default_factory=list)


@dataclass
class FileRecord:
    path: str
    format: str
    bytes: int
    sha256: str
    companions: list["FileRecord"] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)  # what an output asks of its inputs
    opset: int | None = None
    signature: Signature | None = None

    @classmethod
    def of(cls, path: Path, format: str) -> "FileRecord":
        return cls(str(path), str(format), path.stat().st_size, sha256_of(path))

    @property
    def total_bytes(self) -> int:
        return self.bytes + sum(companion.bytes for companion in self.companions)


@dataclass
class WeightsRecord:
    """What --weights gave to a model that is Python code."""

    kind: Literal["state_dict", "module", "random"]
    path: str | None = None
    key: str | None = None  # as --weights-key takes it


@dataclass
class Summary:
    operators: dict[str, int]
    parameters: int
    bytes: int = 0
    nodes: int = field(init=False)

    def __post_init__(self) -> None:
        self.operators = dict(sorted(self.operators.items()))
        self.nodes = sum(self.operators.values())


@dataclass
class AttributeRecord:
    name: str
    fate: Fate
    reason: str


@dataclass
class FunctionRecord:
    name: str
    domain: str
    calls: int
    modules: list[str]
    variant_reason: str | None = None


@dataclass
class PassRecord:
    name: str
    nodes_changed: int
    seconds: float
    skipped: str | None = None


@dataclass
class StepRecord:
    name: str
    seconds: float


@dataclass
class OutputRecord:
    """The worst element of one output over all calls. It passes if `error` is at most `allowed`."""

    name: str
    error: float
    allowed: float
    rtol: float
    atol: float
    call: str
    mismatch: str | None = None  # a difference in kind: shape, dtype, NaN

    @property
    def severity(self) -> float:
        """The error as a multiple of what is allowed."""
        if self.mismatch or (self.error and not self.allowed):
            return float("inf")
        return self.error / self.allowed if self.error else 0.0

    @property
    def rank(self) -> tuple[float, bool]:
        """Higher is worse. Of two without an error, the one that had numbers to compare says more."""
        return self.severity, self.allowed > 0


@dataclass
class Blame:
    step: str
    module: str | None = None
    overflow: bool = False  # that module's result was finite before the step, and is not after it
    name: str = ""  # the step's, as in `steps`
    is_pass: bool = False


@dataclass
class OperatorCheck:
    """Each distinct operator call, alone: its ONNX form against torch's kernel."""

    calls: int = 0
    runs: int = 0
    unchecked: list[str] = field(default_factory=list)  # operators for which a call could not be run alone
    remembered: int = 0  # calls whose runs an earlier job made


@dataclass
class RefereeRecord:
    """An output that missed the default tolerance, and passed against the source in float64. Its worst element."""

    name: str
    call: str
    file_error: float  # the distance from float64
    source_error: float  # that of the source in its own dtype


@dataclass
class CheckRecord:
    name: str
    status: CheckStatus
    reason: str | None = None  # why it failed, or could not run


@dataclass
class Verification:
    # Only verdict.py sets these two.
    status: Verdict = "skipped"
    reason: str | None = None
    inputs_from: str | None = None
    inputs: list[str] = field(default_factory=list)
    second_sizes: dict[str, int] = field(default_factory=dict)
    small_sizes: dict[str, int] = field(default_factory=dict)  # from which a large model's probes start
    calls: int = 0
    outputs: list[OutputRecord] = field(default_factory=list)
    tolerance: dict[str, float] = field(default_factory=dict)
    unreached_methods: list[str] = field(default_factory=list)
    reached_branches: list[str] = field(default_factory=list)
    unreached_branches: list[str] = field(default_factory=list)
    blame: Blame | None = None
    dtype: str | None = None  # the --dtype that the default tolerance follows
    # With --dtype: the result of all other passes, held to the usual tolerance.
    outputs_without_cast: list[OutputRecord] = field(default_factory=list)
    gradients: list[OutputRecord] = field(default_factory=list)  # for each input, if the model shapes its gradient
    operators: OperatorCheck | None = None
    probes: dict[str, int] = field(default_factory=dict)  # how many of each kind were compared
    ambiguous_probes: list[str] = field(default_factory=list)  # no evidence either way
    unprobed: list[str] = field(default_factory=list)  # what would have taken too long or too much memory
    referee: list[RefereeRecord] = field(default_factory=list)
    by_precedent: list[str] = field(default_factory=list)  # calls held to the rounding that another call showed
    within_a_step: list[str] = field(default_factory=list)  # outputs of a quantized model that needed that allowance
    random_outputs: list[str] = field(default_factory=list)  # not compared by value, in at least one call
    checks: list[CheckRecord] = field(default_factory=list)

    @property
    def worst(self) -> OutputRecord | None:
        return max(self.outputs, key=lambda output: output.rank, default=None)


@dataclass
class Candidate:
    """Passes that --tune tried on top of those that it had kept before. The timings are medians, per call."""

    passes: list[str]
    nodes_changed: int = 0
    kept: bool = False
    reason: str = ""
    milliseconds_before: float | None = None
    milliseconds_after: float | None = None
    speedup: float | None = None
    interval: list[float] | None = None


@dataclass
class Tuning:
    device: str
    inputs: list[str]
    candidates: list[Candidate] = field(default_factory=list)
    recipe: list[str] = field(default_factory=list)  # the lines that pin the choice


@dataclass
class OutputMetrics:
    """How close one output of a lossy file is to the source's. A metric that does not fit the output is None."""

    name: str
    cosine: float | None = None
    top1: float | None = None  # for integers, the share that are equal
    kl: float | None = None
    error: float | None = None  # over the spread; for integers, the share that differ
    is_scores: bool = False  # known to be logits or probabilities
    # The worse end of each metric's one-sided 95% interval, which is what gates hold.
    cosine_bound: float | None = None
    top1_bound: float | None = None
    kl_bound: float | None = None
    error_bound: float | None = None

    @property
    def closeness(self) -> float:
        return (self.top1 or 0.0) if self.cosine is None else self.cosine


@dataclass
class WiderLayer:
    module: str
    weight: str
    form: str
    harm: float  # the loss when it alone is quantized in its narrowest form


@dataclass
class ExampleCounts:
    calibration: int = 0
    held_out: int = 0


@dataclass
class OwnMetric:
    """The scores that the recipe's `metric` gave."""

    name: str
    source: float
    output: float


@dataclass
class FloatWeight:
    weight: str
    module: str  # of its first reader
    bytes: int
    reason: str


@dataclass
class Quantization:
    """Of --quantize, or of a narrower --dtype.

    The sizes and times are those of the file with and without quantization.
    """

    mode: str
    measured_on: str
    gates: dict[str, float]
    outputs: list[OutputMetrics] = field(default_factory=list)
    layers: dict[str, int] = field(default_factory=dict)  # how many have each form
    wider: list[WiderLayer] = field(default_factory=list)
    left_in_float: list[FloatWeight] = field(default_factory=list)  # the large weights, from the largest
    blamed: list[str] = field(default_factory=list)  # if a gate cannot hold
    float_bytes: int | None = None
    bytes: int | None = None
    float_milliseconds: float | None = None
    milliseconds: float | None = None
    timed_on: str = ""  # such as "a token of generation"
    probes: int = 0  # calls at other sizes and with padding that the quantized file answered
    examples: ExampleCounts = field(default_factory=ExampleCounts)


@dataclass
class RuntimeRecord:
    """How an ONNX file did in one runtime. For a quantized file, `worst` is that of the float file."""

    name: str
    version: str
    status: CheckStatus
    reason: str | None = None  # why it failed, or was not run
    calls: int = 0
    worst: OutputRecord | None = None
    operators: OperatorCheck | None = None
    metrics: list[OutputMetrics] = field(default_factory=list)  # of a lossy file
    swaps: list[str] = field(default_factory=list)  # the operators that are written otherwise for its sake
    milliseconds: float | None = None
    smallest_graph: list[str] = field(default_factory=list)  # the files that show a failure
    nodes_on_cpu: dict[str, int] | None = None  # with --device cuda, by operator


@dataclass
class Side:
    file: FileRecord
    summary: Summary
    inputs: list[str]
    results: list[str] = field(default_factory=list)


@dataclass
class WeightChange:
    name: str
    largest_change: float | None = None
    # The norm of the difference over that of the first file's weight.
    relative_change: float | None = None
    note: str | None = None  # a change of shape, dtype or NaNs


@dataclass
class Weights:
    equal: int = 0
    changed: list[WeightChange] = field(default_factory=list)
    # Pairs of names under which the files hold the same numbers.
    renamed: list[list[str]] = field(default_factory=list)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)


@dataclass
class Difference:
    """What `diff` finds, and what `--baseline` does."""

    a: Side
    b: Side
    weights: Weights
    outputs: Verification = field(default_factory=Verification)
    warnings: list[str] = field(default_factory=list)
    schema_version: int = 1
    runtimes: list[RuntimeRecord] = field(default_factory=list)


@dataclass
class Latency:
    """Medians for one call on the first input. Each speedup is the output's, with where it lies beyond the noise."""

    source_milliseconds: float
    output_milliseconds: float
    speedup: float
    interval: list[float]
    baseline_milliseconds: float | None = None
    baseline_speedup: float | None = None
    baseline_interval: list[float] | None = None


@dataclass
class ModuleRecord:
    """The sizes are those of its weights, its submodules' included. A frozen TorchScript file has no names for them."""

    path: str
    cls: str
    bytes_before: int
    bytes_after: int | None


@dataclass
class LayerError:
    module: str
    error: float  # the norm of the difference in its result, over the norm of that result
    # Without what earlier layers handed it. For a quantized layer: in its narrowest form, even if it was widened.
    own_error: float | None = None


@dataclass
class ErrorRecord:
    exit_code: int
    message: str
    hint: str
    step: str = ""  # what the job was doing
    place: str = ""  # where in the model, if that is known


@dataclass
class PartRecord:
    """One file of a model that becomes several. All else about it is in the report whose `part` has its name."""

    name: str
    file: str  # its name, in the output's folder
    status: Verdict  # of its own checks
    bytes: int | None = None  # with its companions
    precision: str | None = None  # its --quantize, or a narrower --dtype
    calls: int = 0
    worst: OutputRecord | None = None


@dataclass
class PipelineRecord:
    """A model of several files as a whole: the source, run with the files in place of its parts."""

    action: str  # what such a run does, as in "4 denoising steps"
    parts: list[PartRecord] = field(default_factory=list)
    # Of the files before quantizing. Its checks count towards the job's one verdict.
    verification: Verification = field(default_factory=Verification)
    # How close the lossy files come to the source together.
    quantization: Quantization | None = None


@dataclass
class Report:
    command: str
    schema_version: int = 1
    status: Literal["written", "failed", "up_to_date", "stale"] = "failed"
    source: FileRecord | None = None
    output: FileRecord | None = None
    before: Summary | None = None
    after: Summary | None = None
    attributes: list[AttributeRecord] = field(default_factory=list)
    functions: list[FunctionRecord] = field(default_factory=list)
    passes: list[PassRecord] = field(default_factory=list)
    verification: Verification = field(default_factory=Verification)
    warnings: list[str] = field(default_factory=list)
    error: ErrorRecord | None = None
    tuning: Tuning | None = None
    # For `build`: a report for each target, and in each of those its output's path and why it was stale.
    targets: list["Report"] = field(default_factory=list)
    target: str | None = None
    stale_reason: str | None = None
    steps: list[StepRecord] = field(default_factory=list)
    quantization: Quantization | None = None
    # For a model that becomes several files: the reports of all but the last, which this one describes.
    parts: list["Report"] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    baseline: Difference | None = None
    latency: Latency | None = None
    modules: list[ModuleRecord] = field(default_factory=list)
    # For a job that is lossy or has failed.
    layer_errors: list[LayerError] = field(default_factory=list)
    weights: WeightsRecord | None = None
    metric: OwnMetric | None = None
    runtimes: list[RuntimeRecord] = field(default_factory=list)
    # The name of the part that this report describes. The last part's report has the whole too.
    part: str | None = None
    pipeline: PipelineRecord | None = None

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def restore(self, earlier: "Report") -> None:
        """Forget all that was noted since `earlier` was copied from it."""
        vars(self).update(vars(copy.deepcopy(earlier)))

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
