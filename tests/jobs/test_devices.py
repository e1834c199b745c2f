"""What a CPU can show of the paths for a GPU. The meta device stands in for one."""

import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

from freezecli.formats.exported.graph.nodes import all_calls, operator_name
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.torchscript import loading
from tests.support import IMAGE, Net, X, assert_close, save, trained


def test_a_traced_convolution_follows_the_precision_settings():
    model = trained(Net())
    loaded = loading.load(save(model, "trace", [IMAGE]), torch.device("cpu"))

    loading.follow_precision_settings(loaded.functions)

    kinds = [node.kind() for function in loaded.functions.values() for node in function.graph.nodes()]
    assert (kinds.count("aten::convolution"), kinds.count("aten::_convolution")) == (4, 0)
    runner = loading.ScriptRunner(loaded.module, loaded.functions, torch.device("cpu"))
    assert_close(runner.call("forward", {"image": IMAGE}).values, model(IMAGE).detach())


PRECISION_SCRIPT = """
import torch
from torch.backends import cuda, cudnn, mkldnn
from freezecli.verify.full_precision import full_precision

def settings():
    return [each.fp32_precision for each in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul)]

for choice in [
    "pass",
    "cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "cudnn.conv.fp32_precision = 'ieee'",
    "cuda.matmul.fp32_precision = 'none'; torch.backends.fp32_precision = 'tf32'",
]:
    exec(choice)
    before = settings()
    with full_precision():
        assert set(settings()) <= {"ieee", "none"}, choice
    assert settings() == before, choice
torch.backends.fp32_precision = "ieee"
print(cuda.matmul.fp32_precision)
cudnn.allow_tf32 = True
torch.backends.disable_global_flags()
with full_precision():
    assert not cudnn.allow_tf32
"""


def test_precision_settings_are_off_while_verifying_and_come_back():
    """In a process of its own, since mixed settings make torch.export fail."""
    assert subprocess.check_output([sys.executable, "-c", PRECISION_SCRIPT], text=True).strip() == "ieee"


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.offset = nn.Linear(4, 4), torch.ones(4)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.layer(x)
        return y + self.offset + torch.tensor([1.0, 2, 3, 4]) + torch.ops.aten.ones([4])


def test_a_moved_program_takes_its_constants_and_autocast_regions_along():
    save(Placed().eval(), "export", [X])

    module = ExportedSource(Path("model.pt2"), torch.device("meta")).program().module

    calls = {operator_name(node): node for node in all_calls(module)}
    assert calls["wrap_with_autocast"].args[0] == calls["aten::ones"].kwargs["device"].type == "meta"
    assert {tensor.device.type for tensor in module.state_dict().values()} == {"meta"}
