"""What a check is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from freezecli.base.destination import companions
from freezecli.core.model import Runner, Sample, Source
from freezecli.core.raw_pictures import RawPicture
from freezecli.core.steps import Context, Draft, Written
from freezecli.jobs.job import Job
from freezecli.report.data import Report, Signature
from freezecli.verify.evidence import Evidence
from freezecli.verify.inputs.holdout import Split
from freezecli.verify.plan import Call
from freezecli.verify.verifier import Verifier


@dataclass
class Staged:
    """A file that is written but not yet published, with the job that made it."""

    job: Job
    context: Context
    written: Written
    # Where it is to be published.
    output: Path
    # What it was written from. It is let go as soon as no further check needs it.
    draft: Draft | None = None
    # The last draft before any translation, if verification has to run that too.
    draft_in_torch: Draft | None = None
    # For a quantized file: the verified one that it was made from, and the inputs that calibrate and judge it.
    unquantized: "Staged | None" = None
    split: Split | None = None
    # For the file that is to be quantized: the probes that it has answered rightly, and that suit a quantized one.
    probes: Sequence[Call] = ()
    # Under --preprocess: the draft that the last stage goes on from. Then that stage's inputs, and the file before it.
    finished: Draft | None = None
    raw_pictures: Sequence[RawPicture] = ()
    normalized: "Staged | None" = None

    # What checks leave for those after them.
    verifier: Verifier | None = None
    # How the file answered the verifier's calls, and those that it need not answer.
    evidence: Evidence | None = None
    calls_left_out: Sequence[Call] = ()
    observed_signature: Signature | None = None
    baseline: Source | None = None

    @property
    def report(self) -> Report:
        return self.context.report

    @property
    def files(self) -> list[Path]:
        """The model file, and then its companions."""
        path = self.written.path
        return [path, *filter(Path.exists, companions(path, self.job.output_format))]

    @property
    def total_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def for_source(self, sample: Sample) -> Sample:
        """The source's arguments for these of the file."""
        return sample | {picture.name: picture.normalized(sample[picture.name]) for picture in self.raw_pictures}

    def open(self) -> Runner:
        return self.job.open(self.written, self.report.warn)
