"""Published models: a verified export against other tools' unverified ones, in CPU seconds of whole commands."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import FREEZECLI, Measurement, answer, measure, part
from benchmarks.sections import Row

# Raced against torch's exporter, which takes no decoder's cache.
ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50")
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILDER = (sys.executable, "-m", "onnxruntime_genai.models.builder")
# The builder's name for a precision, our options for it, and the most that our time may be as a multiple of its.
PRECISIONS = (("fp32", (), 5), ("int4", ("--quantize", "int4"), 10))
MOST_FOR_VERIFYING = 2


def published(folder: Path, device: str) -> Iterator[Row]:
    for name in ENCODERS:
        yield from against_torch(name, folder)
    yield from against_builder(DECODER, folder)


def against_torch(name: str, folder: Path) -> Iterator[Row]:
    answer("hub_models", "fetch", name)
    label = name.partition("/")[2]
    theirs = part("hub_models", "export", name, folder / f"{label}-torch.onnx")
    verified = _export(name, folder / label)
    yield _row(label, verified, "torch", theirs)
    unverified = _export(name, folder / f"{label}-unverified", "--no-verify")
    yield _row(f"{label}, verifying", verified, "--no-verify", unverified, MOST_FOR_VERIFYING)


def against_builder(name: str, folder: Path) -> Iterator[Row]:
    checkpoint = answer("hub_models", "fetch", name)
    label = name.partition("/")[2]
    for precision, options, most in PRECISIONS:
        places = ("-i", checkpoint, "-o", folder / f"{label}-builder-{precision}", "-c", folder / "builder-cache")
        theirs = measure(*BUILDER, *places, "-p", precision, "-e", "cpu")
        ours = _export(name, folder / f"{label}-{precision}", "--runtime", "onnxruntime", *options)
        yield _row(f"{label}, {precision}", ours, "builder", theirs, most)


def _export(name: str, folder: Path, *options: str) -> Measurement:
    return measure(*FREEZECLI, "export-onnx", f"hf:{name}", "-o", folder / "model.onnx", *options)


def _row(what: str, ours: Measurement, peer: str, theirs: Measurement, most: float | None = None) -> Row:
    measured = f"{ours.cpu_seconds:.0f} CPU s; {peer} {theirs.cpu_seconds:.0f} CPU s"
    return Row(what, measured, ours.cpu_seconds / theirs.cpu_seconds, "x", most=most)
