"""Find a model's files, on the hub or in a folder."""

import contextlib
import dataclasses
import fnmatch
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors

from freezecli.base.errors import FreezeError, UsageError, cause_of, is_out_of_memory
from freezecli.base.mapping import TemporaryFiles
from freezecli.base.origins import ENTRY_FILES, PIPELINE_INDEX, hub_name

CONFIG, MODULES, ADAPTER_CONFIG = ENTRY_FILES
# All that transformers reads from a folder but for the weights.
SMALL_FILES = (
    "*.json",
    "*.txt",
    "*.model",
    "*.jinja",
    "*.py",
    "*.spm",
    "*.tiktoken",
    "*.codes",
    "additional_chat_templates/*.jinja",
)
WEIGHT_FILES = ("*.safetensors", "*.bin")


@dataclass(frozen=True)
class Checkpoint:
    name: Path  # as the user gave it
    root: Path
    trust: bool
    repository: str | None = None
    # Every file of the repository, also those that are not downloaded. None if `root` has all that there are.
    listed: list[str] | None = None
    subfolder: str = ""
    warnings: list[str] = field(default_factory=list)
    # For a temporary folder: the files that it was made from, and what removes it once nobody holds it.
    made_from: list[Path] = field(default_factory=list)
    temporary: TemporaryFiles | None = None

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder

    def within(self, subfolder: str) -> "Checkpoint":
        return dataclasses.replace(self, subfolder=subfolder)

    def load(self, cls: Any, **options: Any) -> Any:
        options["trust_remote_code"] = self.trust
        if self.repository is None:
            return cls.from_pretrained(self.folder, **options)
        if self.subfolder:
            options["subfolder"] = self.subfolder
        # With the commit, it downloads into `root` even if the branch moves.
        return cls.from_pretrained(self.repository, revision=self.root.name, **options)

    def present(self, *patterns: str) -> list[Path]:
        """The files of the folder that match and are on disk."""
        found = {path for pattern in patterns for path in self.folder.glob(pattern)}
        return sorted(path for path in found if path.is_file() and not path.name.startswith("."))

    def fetch(self, *patterns: str) -> list[Path]:
        """All files of the folder that match. transformers would take one that fails to download to be absent."""
        for name in self.listed or ():
            is_wanted = any(_matches(name, PurePosixPath(self.subfolder, pattern)) for pattern in patterns)
            if is_wanted and not (self.root / name).is_file():
                self._download(name)
        return self.present(*patterns)

    def _download(self, name: str) -> None:
        assert self.repository is not None
        try:
            huggingface_hub.hf_hub_download(self.repository, name, revision=self.root.name)
        except (OSError, hub_errors.EntryNotFoundError) as error:
            hint = "Check the connection and HF_HUB_OFFLINE, and try again."
            raise UsageError(f"cannot download {name} of {self.name}: {cause_of(error)}", hint) from error

    def settings(self, name: str) -> dict[str, Any]:
        """The content of a JSON file of the folder; empty if there is no such file."""
        if not self.fetch(name):
            return {}
        with self.explaining_failures(f"{PurePosixPath(self.subfolder, name)} of "):
            return dict(json.loads((self.folder / name).read_bytes()))

    @contextlib.contextmanager
    def explaining_failures(self, part: str = "") -> Iterator[None]:
        """`part` goes before the model's name, as in "the tokenizer of "."""
        try:
            yield
        except Exception as error:  # transformers and its parsers raise every kind for a bad file
            if isinstance(error, FreezeError) or is_out_of_memory(error):
                raise
            if "trust_remote_code" in str(error):
                raise UsageError(f"{part}{self.name} needs its own code", "If you trust it, add --trust.") from error
            cause = cause_of(error)
            hint = "Check that its files are whole, and that this transformers knows its architecture."
            if isinstance(error, ImportError):
                cause = cause.partition(". ")[0]
                hint = "Install that library."
            elif self.repository and isinstance(error, OSError):
                hint = "If the hub is busy or out of reach, try again later."
            raise UsageError(f"cannot load {part}{self.name}: {cause}", hint) from error


def _matches(name: str, pattern: PurePosixPath) -> bool:
    """As a glob does, whose `*` stays within one folder."""
    return name.count("/") == len(pattern.parts) - 1 and fnmatch.fnmatchcase(name, str(pattern))


def find_checkpoint(name: Path, *, trust: bool) -> Checkpoint:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Given only .bin weights, transformers would ask a service to open a pull request in their repository.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    hub = hub_name(name)
    if hub is None:
        return Checkpoint(name, name, trust)
    repository, revision = hub
    with _explaining_refusals(name, repository, revision):
        entry = _download_entry_file(repository, revision)
        listed = _list_files(repository, entry)
    warnings = []
    if listed is None:
        warnings.append(f"HF_HUB_OFFLINE is set, so {name} is taken to have only the files that are in the cache")
    return Checkpoint(name, entry.parent, trust, repository, listed, warnings=warnings)


def _download_entry_file(repository: str, revision: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, CONFIG, revision=revision))
    except hub_errors.EntryNotFoundError:
        for name in (MODULES, ADAPTER_CONFIG, PIPELINE_INDEX):
            with contextlib.suppress(hub_errors.EntryNotFoundError):
                return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
        raise


def _list_files(repository: str, entry: Path) -> list[str] | None:
    """Only this list tells a file that is absent from one that the hub fails to send."""
    commit = entry.parent.name
    # It downloads nothing new, and keeps the list in the cache for later runs.
    huggingface_hub.snapshot_download(repository, revision=commit, allow_patterns=entry.name)
    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=commit)]
    except hub_errors.CachedRepoTreeNotFoundError:
        if huggingface_hub.is_offline_mode():
            return None
        return huggingface_hub.list_repo_files(repository, revision=commit)


@contextlib.contextmanager
def _explaining_refusals(name: Path, repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:
        hint = "Accept its terms on its page, and then run `hf auth login` or set HF_TOKEN."
        raise UsageError(f"{name} is gated", hint) from error
    except hub_errors.RevisionNotFoundError as error:
        raise UsageError(f"{repository} has no revision '{revision}'", "Name a branch, a tag or a commit.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        hint = "Check the spelling of hf:OWNER/NAME. A private model needs `hf auth login` or HF_TOKEN."
        raise UsageError(f"the hub has no model {repository}", hint) from error
    except hub_errors.LocalEntryNotFoundError as error:
        hint = "Check the name, the connection and HF_HUB_OFFLINE, or name a folder that holds the model."
        raise UsageError(f"{name} is not in the cache, and the hub is offline or refuses to send it", hint) from error
    except hub_errors.EntryNotFoundError as error:
        raise UsageError(
            f"{name} has no config.json", "Check its name. It must be a model of transformers or diffusers."
        ) from error
    except Exception as error:  # the errors of the hub's HTTP library share no class with OSError
        hint = "Check its name and the connection, and try again. With HF_HUB_OFFLINE=1, the cache alone is used."
        raise UsageError(f"cannot download {name}: {cause_of(error)}", hint) from error
