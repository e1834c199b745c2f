"""Names of models that are not a saved program: Python code, and models of the Hugging Face hub."""

import re
from dataclasses import dataclass
from pathlib import Path

HUB_PREFIX = "hf:"
ADAPTER_CONFIG = "adapter_config.json"
# A model's folder has at least one of these.
ENTRY_FILES = ("config.json", "modules.json", ADAPTER_CONFIG)
# A diffusers pipeline has this instead.
PIPELINE_INDEX = "model_index.json"
SETTINGS_FILES = (
    "*config.json",
    "*/*config.json",
    PIPELINE_INDEX,
    "modules.json",
    "*token*.json",
    "vocab*.json",
    "*.index.json",
)
# A module has at least two letters, so that a Windows drive is none.
CODE_NAME = re.compile(r"(?P<where>.+\.py|[^\W\d][\w.]+):(?P<what>[^\W\d][\w.]*)")


@dataclass(frozen=True)
class CodeName:
    """`net.py:Net` or `pkg.mod:factory`."""

    where: str
    what: str

    @property
    def file(self) -> Path | None:
        return Path(self.where) if self.where.endswith(".py") else None


def code_name(model: Path) -> CodeName | None:
    match = None if model.is_file() or hub_name(model) else CODE_NAME.fullmatch(str(model))
    return None if match is None else CodeName(match["where"], match["what"])


def hub_name(model: Path) -> tuple[str, str | None] | None:
    """The repository and the revision in `hf:OWNER/NAME[@REVISION]`."""
    text = model.as_posix()
    if not text.startswith(HUB_PREFIX):
        return None
    repository, _, revision = text.removeprefix(HUB_PREFIX).partition("@")
    return repository, revision or None


def is_a_place(model: Path) -> bool:
    """Whether the name is a path, which is relative to a folder. A hub's or an importable module's is not."""
    code = code_name(model)
    return not hub_name(model) and (code is None or code.file is not None)


def settings_in(model: Path) -> list[Path]:
    """The JSON files that transformers reads from a model's folder. A report could be given such a name."""
    return [path for pattern in SETTINGS_FILES for path in model.glob(pattern)] if model.is_dir() else []


def default_stem(model: Path) -> Path:
    """Where outputs go without -o, less their suffix. A hub model has a folder, for the files that go with it."""
    if code := code_name(model):
        return code.file.with_suffix("") if code.file else Path(code.where.rpartition(".")[2])
    if hub := hub_name(model):
        return Path(f"{hub[0].rpartition('/')[2]}-exported", "model")
    if model.is_dir():
        return Path(f"{model.resolve().name}-exported", "model")
    return model.with_name(model.stem)
