"""What a check has found out about a staged file."""

from collections.abc import Sequence
from dataclasses import dataclass

from freezecli.base.errors import FreezeError
from freezecli.core.safeguards import Safeguard
from freezecli.report.data import CheckStatus


@dataclass(frozen=True)
class Finding:
    status: CheckStatus
    # Why the check failed, or could not run.
    reason: str | None = None
    # What the job ends with, if the check failed.
    error: FreezeError | None = None
    # The file would pass if it had these, so the job is to run again with them.
    safeguards: Sequence[Safeguard] = ()

    @classmethod
    def passed(cls) -> "Finding":
        return cls("passed")

    @classmethod
    def failed(cls, error: FreezeError) -> "Finding":
        return cls("failed", error.message, error)

    @classmethod
    def not_run(cls, reason: str) -> "Finding":
        return cls("not_run", reason)

    @classmethod
    def needs(cls, safeguards: Sequence[Safeguard]) -> "Finding":
        return cls("failed", "the file needs safeguards", safeguards=safeguards)
