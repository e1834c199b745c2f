"""Tell a model file's format from its content, or say what the file is instead."""

import enum
from pathlib import Path

from freezecli.base.archives import FETCH_AGAIN, Records
from freezecli.base.errors import UsageError
from freezecli.base.origins import ENTRY_FILES, PIPELINE_INDEX, code_name, hub_name

HOW_TO_EXPORT = """Load it where the model's code is, and save a model file:
  program = torch.export.export(model.eval(), (example_input,))
  torch.export.save(program, "model.pt2")
Or name its class, as in: freezecli export-onnx net.py:Net --weights FILE --input x:batch=2,8
If a whole module was saved in it, and you trust the file to run code, add --trust."""


class Format(enum.StrEnum):
    TORCHSCRIPT = "torchscript"
    EXPORTED = "exported"
    ONNX = "onnx"
    PYTHON = "python"
    HUB = "hub"


# These are no saved program. Once captured, their sources have the format EXPORTED.
CAPTURED = (Format.PYTHON, Format.HUB)


def detect_format(path: Path, *, trust: bool = False) -> Format:
    """With `trust`, a pickle is taken to hold a module, which is Python code like any other."""
    if hub_name(path) or any((path / name).is_file() for name in (*ENTRY_FILES, PIPELINE_INDEX)):
        return Format.HUB
    if code_name(path):
        return Format.PYTHON
    head = read_head(path)
    if path.suffix == ".py":
        raise UsageError(f"{path} is Python code", f"Name the model in it, as in {path}:Net.")
    if head.startswith(b"PK"):
        return _archive_format(path, trust)
    if head[4:8] == b"PTMF":
        hint = "Name the TorchScript file that it was made from, or save the module again with `module.save(...)`."
        raise UsageError(f"{path} is a flatbuffer for torch's mobile interpreter, with bytecode and no graph", hint)
    if head[4:6] == b"ET":
        raise UsageError(f"{path} is an ExecuTorch program", "Name the .pt2 that it was made from.")
    if is_safetensors(head):
        raise UsageError(f"{path} is a safetensors file: a state_dict, with weights but no program", HOW_TO_EXPORT)
    if head.startswith(b"\x80"):
        if trust:
            return Format.PYTHON
        raise UsageError(f"{path} is a pickled checkpoint or state_dict, with no program in it", HOW_TO_EXPORT)
    # An ONNX model opens with its IR version: protobuf field 1, a small integer.
    if len(head) > 2 and head[0] == 0x08 and head[1] < 0x40:
        return Format.ONNX
    raise UsageError(f"{path} is not a TorchScript, torch.export or ONNX file", HOW_TO_EXPORT)


def data_path(onnx_file: Path) -> Path:
    return onnx_file.with_name(onnx_file.name + ".data")


def state_path(onnx_file: Path) -> Path:
    return onnx_file.with_suffix(".state.npz")


def is_safetensors(head: bytes) -> bool:
    return head[8:10] == b'{"'


def read_head(path: Path) -> bytes:
    """The first bytes of a file that is to hold weights."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "Give the path of a saved model.") from error
    if not head:
        raise UsageError(f"{path} is empty", FETCH_AGAIN)
    if head.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the model itself", "Run `git lfs pull` to fetch it.")
    return head


def _archive_format(path: Path, trust: bool) -> Format:
    archive = Records(path)
    records = archive.entries
    if "constants.pkl" in records and "data.pkl" in records:
        return Format.TORCHSCRIPT
    if any(name.startswith("models/") and name.endswith(".json") for name in records):
        return Format.EXPORTED
    if "serialized_exported_program.json" in archive.full_names:
        raise UsageError(
            f"{path} has the archive layout of torch.export 2.7 and older",
            f'Export it again, or with torch 2.8: torch.export.save(torch.export.load("{path}"), "new.pt2")',
        )
    if "data.pkl" in records:
        if trust:
            return Format.PYTHON
        raise UsageError(f"{path} is a state_dict or checkpoint from torch.save, with no program in it", HOW_TO_EXPORT)
    raise UsageError(f"{path} is a zip archive that holds no TorchScript or torch.export program", HOW_TO_EXPORT)
