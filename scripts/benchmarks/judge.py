"""Check written files against the eager model, on inputs that they have not seen, and time them. Without freezecli.

`python -m benchmarks.judge check|race SOURCE DEVICE FILE...` prints each file's error and, for a race, its timings.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.jit._serialization import load

WARM_UP_CALLS = 5
ROUNDS = 31


def caller(path: str, inputs: list[Any], device: str) -> Callable[[], Any]:
    if path.endswith(".onnx"):
        import onnx
        import onnxruntime

        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow down its rival
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        feeds = {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)}
        return lambda: torch.from_numpy(session.run(None, feeds)[0])
    model = torch.export.load(path).module() if path.endswith(".pt2") else load(path)
    tensors = [torch.from_numpy(array).to(device) for array in inputs]
    return lambda: model(*tensors)


def error_of(call: Callable[[], Any], expected: torch.Tensor) -> float:
    """The largest error, as a share of the mean magnitude."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return float((call().cpu() - expected).abs().max() / expected.abs().mean())


def seconds_for(call: Callable[[], Any], device: str) -> float:
    repeats = 1 if device == "cpu" else 10
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - started) / repeats


def judge(mode: str, source: str, device: str, *paths: str) -> dict[str, Any]:
    with numpy.load(f"{source}.npz") as arrays:
        inputs, expected = [arrays[name] for name in arrays if name != "expected"], torch.from_numpy(arrays["expected"])
    calls = [caller(path, inputs, device) for path in paths]
    errors = [error_of(call, expected) for call in calls]
    timings: list[list[float]] = [[] for _ in calls]
    for number in range(WARM_UP_CALLS + ROUNDS if mode == "race" else 0):
        for index in range(len(calls))[:: 1 if number % 2 else -1]:
            timings[index].append(seconds_for(calls[index], device))
    return {"errors": errors, "seconds": [each[WARM_UP_CALLS:] for each in timings]}


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(judge(*sys.argv[1:])))
