"""Where a job writes, and that this is never something that it reads."""

import os
from collections.abc import Sequence
from pathlib import Path

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import CAPTURED, Format, data_path, state_path
from freezecli.base.origins import default_stem
from freezecli.base.staging import is_same_file

DEFAULT_SUFFIXES = {
    ("freeze", Format.TORCHSCRIPT): ".frozen.pt",
    ("freeze", Format.EXPORTED): ".frozen.pt2",
    ("convert", Format.TORCHSCRIPT): ".pt2",
    ("export-onnx", Format.TORCHSCRIPT): ".onnx",
    ("export-onnx", Format.EXPORTED): ".onnx",
    ("export-onnx", Format.ONNX): ".functions.onnx",
    **{("freeze", each): ".frozen.pt2" for each in CAPTURED},
    **{("convert", each): ".pt2" for each in CAPTURED},
    **{("export-onnx", each): ".onnx" for each in CAPTURED},
}
FORMAT_NAMES = {Format.TORCHSCRIPT: "a TorchScript", Format.EXPORTED: "a torch.export", Format.ONNX: "an ONNX"}
SUFFIX_FORMATS = {".pt": Format.TORCHSCRIPT, ".pt2": Format.EXPORTED, ".onnx": Format.ONNX}


def output_path(command: str, model: Path, source_format: Format, named: Path | None) -> Path:
    suffix = DEFAULT_SUFFIXES.get((command, source_format))
    if suffix is None:
        takes = " or ".join(
            FORMAT_NAMES[each] for name, each in DEFAULT_SUFFIXES if name == command and each not in CAPTURED
        )
        raise UsageError(f"{model} is {FORMAT_NAMES[source_format]} file", f"`{command}` takes {takes} file.")
    stem = default_stem(model)
    default = stem.with_name(stem.name + suffix)
    if named is None:
        return default
    if named.is_dir():
        raise UsageError(f"the output {named} is a folder", f"Name a file, such as {named / default.name}.")
    written = SUFFIX_FORMATS[default.suffix]
    if SUFFIX_FORMATS.get(named.suffix, written) is not written and named.suffix != model.suffix:
        message = f"`{command}` writes {FORMAT_NAMES[written]} file, but {named} is named like another kind"
        raise UsageError(message, f"Name it {named.with_suffix(default.suffix)}.")
    return named


def companions(output: Path, output_format: str) -> list[Path]:
    return [data_path(output), state_path(output)] if output_format == Format.ONNX else []


def refuse_overwriting(written: Sequence[Path], read: Sequence[Path]) -> None:
    for path in written:
        if any(is_same_file(path, other) for other in read):
            hint = "Name another output with -o."
            raise UsageError(f"writing {path} would overwrite a file that the job reads", hint)


def relative_path(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
