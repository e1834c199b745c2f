"""How a job's time follows the size of a TorchScript model, and how it compares with torch's retired exporter."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import FREEZECLI, measure, model_file, part
from benchmarks.sections import Row, check

# The smaller count of each kind of part. The larger is ten times that.
COUNTS = {"steps": 100, "layers": 30, "inputs": 50}
# A job on a small model takes about as long as this is uncertain, so it is never counted as less.
NOISE_SECONDS = 0.25
PICTURE = ("image:batch=2,3,height=224,width=224",)
# For each model: its inputs, and their free axes.
TRACED = {
    "resnet-50": (PICTURE, "0,2,3"),
    "mobilenet-v2": (PICTURE, "0,2,3"),
    "swin-tiny": (("image:batch=2,3,224,224",), "0"),
    "bert-base": (("input_ids:batch=2,length=128:int64", "attention_mask:batch=2,length=128:int64"), "0,1"),
}


def growth(folder: Path, device: str) -> Iterator[Row]:
    for command, output in (("freeze", folder / "grown.pt"), ("export-onnx", folder / "grown.onnx")):
        fixed_cost = _job_seconds(command, model_file(folder, "steps-1", ".pt"), output)
        for kind, count in COUNTS.items():
            models = [model_file(folder, f"{kind}-{each}", ".pt") for each in (count, 10 * count)]
            small, large = (_job_seconds(command, model, output) - fixed_cost for model in models)
            measured = f"{small:.1f} s, then {large:.1f} s, beyond {fixed_cost:.1f} s"
            yield Row(f"{command}, 10x the {kind}", measured, large / max(small, NOISE_SECONDS), "x", most=15)


def traced(folder: Path, device: str) -> Iterator[Row]:
    for name, (specs, axes) in TRACED.items():
        model = model_file(folder, name, ".pt", 2)
        inputs = [word for spec in specs for word in ("--input", spec)]
        ours = _job_seconds("export-onnx", model, folder / "ours.onnx", "--no-verify", *inputs)
        runs = [part("baseline", "retired", model, folder / "theirs.onnx", axes) for _ in range(3)]
        theirs = statistics.median(run.seconds for run in runs)
        yield Row(
            f"{name}, --no-verify", f"{ours:.1f} s; retired exporter {theirs:.1f} s", ours / theirs, "x", most=1.5
        )


def _job_seconds(command: str, model: Path, output: Path, *options: str) -> float:
    timings = [measure(*FREEZECLI, command, model, "-o", output, *options).seconds for _ in range(3)]
    check(model, output)
    return statistics.median(timings)
