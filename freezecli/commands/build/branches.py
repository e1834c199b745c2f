"""Ask which commit a hub model's branch or tag is at."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from freezecli.base.origins import ADAPTER_CONFIG, ENTRY_FILES, HUB_PREFIX, PIPELINE_INDEX, hub_name

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Head:
    commit: str | None = None  # None: not known, or there is no branch to follow
    warning: str = ""


def head_of(model: Path) -> Head:
    """An adapter follows its base model's branch too. That commit, if it is known, comes after a plus."""
    own = _own_head(model)
    base = _base_on_the_hub(model, own.commit)
    if base is None:
        return own
    of_base = _own_head(base)
    known = [commit for commit in (own.commit, of_base.commit) if commit]
    return Head("+".join(known) or None, own.warning or of_base.warning)


def _base_on_the_hub(model: Path, commit: str | None) -> Path | None:
    """None also for settings that cannot be read, which the job will explain."""
    settings_file = model / ADAPTER_CONFIG
    hub = hub_name(model)
    with contextlib.suppress(ImportError, OSError, ValueError, KeyError, TypeError):
        if hub:
            import huggingface_hub

            cached = huggingface_hub.try_to_load_from_cache(hub[0], ADAPTER_CONFIG, revision=commit)
            settings_file = Path(str(cached))
        settings = json.loads(settings_file.read_bytes())
        name = settings["base_model_name_or_path"]
        is_local = not hub and (Path(name).is_dir() or (model / name).is_dir() or (model / "config.json").exists())
        if name and not is_local:
            return Path(f"{HUB_PREFIX}{name}@{settings.get('revision') or 'main'}")
    return None


def _own_head(model: Path) -> Head:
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
    for name in (*ENTRY_FILES, PIPELINE_INDEX):
        with contextlib.suppress(Exception):  # the errors of its HTTP library share no class with its own
            cached = Path(huggingface_hub.hf_hub_download(repository, name, revision=revision)).parent.name
            url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
            huggingface_hub.get_hf_file_metadata(url)
            return Head(cached)
        if cached:
            break
    return Head(cached, f"the hub gave no answer, so it is not known whether {model} has changed there")
