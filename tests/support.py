"""Save models as their authors would, and judge written files with plain torch or onnxruntime."""

import copy
import inspect
import re
from pathlib import Path

import numpy
import onnx
import onnxruntime
import torch
from click.testing import CliRunner
from torch import nn

# torch 2.16 has these under private names only.
from torch.jit._script import interface, script
from torch.jit._serialization import load as load_script
from torch.jit._trace import trace
from torch.utils._pytree import tree_leaves, tree_map_only

import freezecli
from freezecli.cli import main

__all__ = ["interface", "load_script", "script", "trace"]

KINDS = ("script", "trace", "export")
JOBS = {"freeze": freezecli.freeze, "onnx": freezecli.export_onnx, "convert": freezecli.convert}


def rand(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def trained(model):
    """The model in eval mode, with norms that are not the identity."""
    with torch.no_grad():
        for layer in model.modules():
            if getattr(layer, "running_mean", None) is not None:
                layer.running_mean.normal_()
                layer.running_var.uniform_(0.5, 2.0)
            if "Norm" in type(layer).__name__ and getattr(layer, "weight", None) is not None:
                layer.weight.uniform_(0.5, 1.5)
    return model.eval()


def save(model, kind, inputs, free=None, extra_files=None):
    """Save a copy of the model in the current folder. `free` names axes of the first input."""
    model, inputs = copy.deepcopy(model), cloned(inputs)
    if kind == "export":
        shapes = [dict.fromkeys(free, torch.export.Dim.DYNAMIC)] + [None] * (len(inputs) - 1) if free else None
        shapes = [tuple(shapes)] if shapes and isinstance(model, Function) else shapes
        program = torch.export.export(model, inputs, dynamic_shapes=shapes)
        torch.export.save(program, "model.pt2", extra_files=extra_files)
        return Path("model.pt2")
    if kind == "script":
        module = script(model)
    else:
        before = copy.deepcopy(model.state_dict())
        module = trace(model, inputs, check_trace=False, strict=False)
        module.load_state_dict(before, strict=False)  # tracing runs the model
    module.save("model.pt", _extra_files=extra_files or {})
    return Path("model.pt")


def input_options(model, samples, free=None):
    """The samples as --input-file options, and the free axes as an --input option."""
    names = list(inspect.signature(model.forward).parameters)
    for index, sample in enumerate(samples):
        numpy.savez(f"inputs{index}.npz", **dict(zip(names, map(numpy.asarray, sample), strict=False)))
    options = {"input_files": [f"inputs{index}.npz" for index in range(len(samples))]}
    if free:
        sizes = [f"{free[axis]}={size}" if axis in free else str(size) for axis, size in enumerate(samples[0][0].shape)]
        options["inputs"] = [f"{names[0]}:{','.join(sizes)}"]
    return options


def run_job(job, model, kind, *inputs, free=None, unseen=(), **options):
    """Run a job, and check its file against the eager model on the inputs and on `unseen` ones."""
    path = save(model, kind, inputs, free)
    given = {} if kind == "export" else input_options(model, [inputs], free)
    report = JOBS[job](path, **(given | options))
    assert report.verification.status == "passed"
    assert_behaves_like(model, report.output.path, [inputs] * 3 + list(unseen))
    return report


def cloned(inputs):
    return tree_map_only(torch.Tensor, torch.clone, tuple(inputs))


def load(path):
    path = Path(path)
    if path.suffix == ".onnx":
        return onnx_callable(path)
    return torch.export.load(path).module() if path.suffix == ".pt2" else load_script(path)


def onnx_callable(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)
    sidecar = Path(path).with_suffix(".state.npz")
    state = dict(numpy.load(sidecar)) if sidecar.exists() else {}
    names = [each.name for each in session.get_inputs() if each.name not in state]

    def call(*inputs):
        feeds = dict(zip(names, map(numpy.asarray, tree_leaves(inputs)), strict=True))
        arrays = session.run(None, state | feeds)
        results = {each.name: array for each, array in zip(session.get_outputs(), arrays, strict=True)}
        state.update({name: results.pop(f"next_{name}") for name in state})
        return [torch.from_numpy(array) for array in results.values()]

    return call


def assert_behaves_like(model, written, samples):
    """Call a copy of the eager model and the written file (or a loaded one) with each sample in turn."""
    model = copy.deepcopy(model)
    written = written if callable(written) else load(written)
    with torch.no_grad():
        for sample in samples:
            assert_close(written(*cloned(sample)), model(*cloned(sample)))


def assert_close(actual, expected):
    actual, expected = ([leaf for leaf in tree_leaves(each) if leaf is not None] for each in (actual, expected))
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected, strict=True):
        if not isinstance(wanted, torch.Tensor):
            found, wanted = (torch.as_tensor(each, dtype=torch.float64) for each in (found, wanted))
        scale = float(wanted.double().nan_to_num(0, 0, 0).abs().mean()) if wanted.numel() else 0.0
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4 * scale, equal_nan=True)


def fates(report):
    return {record.name: record.fate for record in report.attributes}


def reasons(report):
    return {record.name: record.reason for record in report.attributes}


def functions_in(report):
    return {function.name: function for function in onnx.load(report.output.path).functions}


def model_from_text(graph):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> main {graph}')


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        return x + self.drop(self.norm(self.conv(x)).relu())


class Net(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 1)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.fc = nn.Linear(4, 5)

    def forward(self, image):
        return self.fc(self.blocks(self.stem(image)).mean((2, 3)))


IMAGE = rand(2, 3, 6, 6)
X = rand(2, 4)


def manual_code(page):
    """What the Python blocks of a page of the manual define."""
    scope = {}
    text = (Path(__file__).parent.parent / "docs" / page).read_text()
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, scope)
    return scope
