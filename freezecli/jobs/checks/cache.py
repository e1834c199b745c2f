"""A decoder's file is compared with the model that has our cache. Hold that model to the one without a cache."""

from freezecli.base.errors import UnsupportedError
from freezecli.core.findings import Finding
from freezecli.jobs.checks.staged import Staged

# As a share of the largest logit.
TOLERANCE = 1e-3


def check_cache(staged: Staged) -> Finding:
    source = staged.job.source
    assert source.decoder is not None and source.decoder.cache_error is not None
    if source.decoder.cache_error <= TOLERANCE:
        return Finding.passed()
    message = f"{source.path} does not generate through a plain cache: its logits differ with and without one"
    return Finding.failed(UnsupportedError(message, "`--task feature-extraction` writes the model without a cache."))
