"""A published decoder in int4: its divergence at two sizes against llama.cpp's, and its speed against the builder's."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import FREEZECLI, answer, measure, part
from benchmarks.published import BUILDER, DECODER
from benchmarks.sections import Row

# Megabytes and divergence of IQ4_NL and Q4_K_M, with an importance matrix from the same texts. They are not run here.
LLAMA_CPP = ((92, 0.082), (105, 0.036))
BUDGETS = {"int4": {}, "int4 within 105 MB": {"max_size": "105MB"}}
LEAST_SPEED = 0.8


def int4(folder: Path, device: str) -> Iterator[Row]:
    checkpoint = answer("hub_models", "fetch", DECODER)
    texts = folder / "calibration.txt"
    part("decoding", "texts", texts)
    theirs = folder / "builder-int4"
    measure(*BUILDER, "-i", checkpoint, "-o", theirs, "-c", folder / "builder-cache", "-p", "int4", "-e", "cpu")
    files = []
    for number, gates in enumerate(BUDGETS.values()):
        recipe = folder / f"int4-{number}.yaml"
        settings = {"quantize": "int4", "runtime": "onnxruntime", "data": texts.name, "gates": gates}
        recipe.write_text(json.dumps(settings))
        files.append(folder / f"int4-{number}" / "model.onnx")
        measure(*FREEZECLI, "export-onnx", f"hf:{DECODER}", "--recipe", recipe, "-o", files[-1])
    builder, *ours = answer("decoding", "race", DECODER, theirs / "model.onnx", *files)
    for (label, gates), own in zip(BUDGETS.items(), ours, strict=True):
        peer = _llama_cpp_at(own["megabytes"])
        measured = f"{own['divergence']:.3f} at {own['megabytes']:.0f} MB; llama.cpp {peer:.3f}"
        measured += f"; builder {builder['divergence']:.3f} at {builder['megabytes']:.0f} MB"
        yield Row(f"{label}, divergence", measured, own["divergence"] / peer, "x", most=1)
        measured = f"{own['speed']:.0f} tokens/s; builder {builder['speed']:.0f}"
        yield Row(
            f"{label}, speed", measured, own["speed"] / builder["speed"], "x", least=None if gates else LEAST_SPEED
        )


def _llama_cpp_at(megabytes: float) -> float:
    """Between its two files, on a logarithmic scale. Beyond them, the nearer one."""
    (small, far), (large, near) = LLAMA_CPP
    share = min(max((megabytes - small) / (large - small), 0), 1)
    return far * math.pow(near / far, share)
