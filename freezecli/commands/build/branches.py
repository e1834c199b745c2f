"""Ask which commit a hub model's branch or tag is at."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from freezecli.base.origins import ENTRY_FILES, hub_name

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Head:
    commit: str | None = None  # None: not known, or there is no branch to follow
    warning: str = ""


def head_of(model: Path) -> Head:
    """Where the hub gives no answer, the commit is the one in the local cache, which a build would take too."""
    hub = hub_name(model)
    if hub is None:
        return Head()
    repository, revision = hub
    if revision and COMMIT.fullmatch(revision):
        return Head(revision)
    try:
        import huggingface_hub
    except ImportError:
        return Head(None, f"huggingface_hub is not installed, so it is not known whether {model} has changed")
    cached = None
    # Offline, the library falls back on the cache without saying so.
    for name in ENTRY_FILES:
        with contextlib.suppress(Exception):  # the errors of its HTTP library share no class with its own
            cached = Path(huggingface_hub.hf_hub_download(repository, name, revision=revision)).parent.name
            url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
            huggingface_hub.get_hf_file_metadata(url)
            return Head(cached)
        if cached:
            break
    return Head(cached, f"the hub gave no answer, so it is not known whether {model} has changed there")
