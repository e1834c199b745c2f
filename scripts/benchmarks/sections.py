"""What is measured. Each section yields rows: what, the measurements, the figure, and whether it meets its target."""

import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import FREEZECLI, answer, measure, model_file, part

LAYER = ("--functions", "LlamaDecoderLayer")
# The largest error allowed, as a share of the result's mean magnitude.
LARGEST_ERROR = {"float32": 1e-3, "float16": 1e-1}
# For each device: the model, the precision, and the least speedup.
RACES = {
    "cpu": [
        ("mobilenet-v2", "float32", 1.35),
        ("resnet-50", "float32", 1.05),
        # With nothing to gain the two files do the same work, and the limit leaves room for noise.
        ("bert-base", "float32", 0.97),
    ],
    "cuda": [("resnet-50", "float32", 1.8), ("resnet-50", "float16", 3.0), ("bert-base", "float16", 3.0)],
}


@dataclass(frozen=True)
class Row:
    what: str
    measured: str
    figure: float
    unit: str
    least: float | None = None
    most: float | None = None

    @property
    def is_met(self) -> bool:
        return (self.least is None or self.figure >= self.least) and (self.most is None or self.figure <= self.most)


def startup(folder: Path, device: str) -> Iterator[Row]:
    model = model_file(folder, "llama-32", ".pt2")
    recipe = folder / "startup.yaml"
    recipe.write_text(f"model: {model.name}\ntargets: [startup/model.frozen.pt2, startup/model.onnx]\n")
    measure(*FREEZECLI, "build", recipe)
    commands = {
        "import torch": (sys.executable, "-c", "import torch"),
        "--help": (*FREEZECLI, "--help"),
        "inspect, 32-layer .pt2": (*FREEZECLI, "inspect", model),
        "up-to-date build, 2 targets": (*FREEZECLI, "build", recipe),
    }
    rounds = [[measure(*command).seconds for command in commands.values()] for _ in range(9)]
    torch, *others = map(statistics.median, zip(*rounds, strict=True))
    for name, seconds, most in zip(list(commands)[1:], others, (0.12, 0.4, 0.4), strict=True):
        yield Row(name, f"{seconds:.2f} s; import torch {torch:.2f} s", seconds / torch, "x", most=most)


def export(folder: Path, device: str) -> Iterator[Row]:
    ours, theirs = folder / "ours.onnx", folder / "theirs.onnx"

    def seconds(model: Path, *options: str, runs: int = 3) -> float:
        timings = [measure(*FREEZECLI, "export-onnx", model, "-o", ours, *options).seconds for _ in range(runs)]
        check(model, ours)
        return statistics.median(timings)

    def torch_seconds(model: Path, runs: int) -> float:
        timings = [part("baseline", "onnx", model, theirs).seconds for _ in range(runs)]
        check(model, theirs)
        return statistics.median(timings)

    model = model_file(folder, "llama-32", ".pt2")
    times = {32: seconds(model, *LAYER)}
    torch, flat = torch_seconds(model, 1), seconds(model)
    yield Row(
        "Llama, 32 layers, --functions", f"{times[32]:.1f} s; torch {torch:.1f} s", torch / times[32], "x", least=8
    )
    yield Row("Llama, 32 layers, flat", f"{flat:.1f} s; torch {torch:.1f} s", torch / flat, "x", least=8)
    model = model_file(folder, "unrepeated", ".pt2")
    own, torch = seconds(model, "--no-verify"), torch_seconds(model, 3)
    yield Row("no repeats, --no-verify", f"{own:.1f} s; torch {torch:.1f} s", torch / own, "x", least=1)
    for layers in (8, 320):
        times[layers] = seconds(model_file(folder, f"llama-{layers}", ".pt2"), *LAYER, runs=3 if layers < 32 else 1)
    for fewer, more in ((8, 32), (32, 320)):
        step = (times[more] - times[fewer]) / (more - fewer)
        yield Row(f"each layer from {fewer} to {more}", f"{times[fewer]:.1f} s to {times[more]:.1f} s", step, " s")


def memory(folder: Path, device: str) -> Iterator[Row]:
    exported, traced = (model_file(folder, "llama-large", suffix) for suffix in (".pt2", ".pt"))
    size = exported.stat().st_size / 1e9
    for what, model, command, name, most in (
        ("export-onnx --no-verify", exported, ("export-onnx", "--no-verify"), "large.onnx", 1.2),
        ("export-onnx", exported, ("export-onnx",), "large.onnx", 4.0),
        ("freeze .pt2", exported, ("freeze",), "large.frozen.pt2", 2 * size),
        ("freeze .pt", traced, ("freeze",), "large.frozen.pt", 2 * size),
        ("torch.onnx.export", exported, None, "large.onnx", None),
    ):
        output = folder / name
        run = measure(*FREEZECLI, *command, model, "-o", output) if command else part("baseline", "onnx", model, output)
        check(model, output)
        for path in folder.glob("large.*"):
            path.unlink()
        yield Row(what, f"{size:.2f} GB model, {run.seconds:.0f} s", run.peak_gigabytes, " GB", most=most)


def models(folder: Path, device: str) -> Iterator[Row]:
    kind = device.partition(":")[0]
    batch = 8 if kind == "cpu" else 64
    ours, theirs, report = folder / "tuned.pt", folder / "torch.frozen.pt", folder / "tuned.json"
    for name, dtype, least in RACES[kind]:
        model = model_file(folder, name, ".pt", batch)
        options = [
            "--device",
            device,
            "--report",
            report,
            *(["--dtype", dtype, "--data", f"{model}.inputs.npz"] if dtype != "float32" else []),
        ]
        measure(*FREEZECLI, "freeze", model, "--tune", "-o", ours, *options)
        part("baseline", "freeze", model, theirs, device)
        result = answer("judge", "race", model, device, theirs, ours)
        _check_errors([theirs, ours], result["errors"], LARGEST_ERROR[dtype])
        torch, own = (1000 * statistics.median(each) for each in result["seconds"])
        candidates = json.loads(report.read_text())["tuning"]["candidates"]
        kept = ", ".join(name for each in candidates if each["kept"] for name in each["passes"]) or "nothing"
        speedup = statistics.median(old / new for old, new in zip(*result["seconds"], strict=True))
        measured = f"{own:.1f} ms; torch.jit.freeze {torch:.1f} ms; kept {kept}"
        yield Row(f"{name}, {dtype}, batch {batch}", measured, speedup, "x", least=least)


def check(model: Path, output: Path) -> None:
    _check_errors([output], answer("judge", "check", model, "cpu", output)["errors"], LARGEST_ERROR["float32"])


def _check_errors(outputs: list[Path], errors: list[float], largest: float) -> None:
    for output, error in zip(outputs, errors, strict=True):
        if not error <= largest:
            raise SystemExit(f"{output} is wrong: its error is {error:.1e} of the result's mean magnitude")
