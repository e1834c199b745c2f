"""What a CPU can show of the paths for a GPU. The meta device stands in for one."""

from pathlib import Path

import torch
from torch import nn

import freezecli
from freezecli.formats.exported.graph import all_calls, operator_name
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.torchscript import loading
from freezecli.verify.calling import repeatable
from tests.support import IMAGE, Net, X, assert_close, save, trained


def test_a_traced_convolution_follows_the_precision_settings():
    model = trained(Net())
    loaded = loading.load(save(model, "trace", [IMAGE]), torch.device("cpu"))

    loading.follow_precision_settings(loaded.functions)

    kinds = [node.kind() for function in loaded.functions.values() for node in function.graph.nodes()]
    assert (kinds.count("aten::convolution"), kinds.count("aten::_convolution")) == (4, 0)
    runner = loading.ScriptRunner(loaded.module, loaded.functions, torch.device("cpu"))
    assert_close(runner.call("forward", {"image": IMAGE}).values, model(IMAGE).detach())


def test_precision_settings_are_off_while_verifying_and_come_back(monkeypatch):
    backends = torch.backends
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    for each, precision in zip(kernels, ["tf32", "ieee", "tf32", "bf16"], strict=True):
        monkeypatch.setattr(each, "fp32_precision", precision)

    with repeatable(0):
        assert {each.fp32_precision for each in kernels} == {"ieee"}
    freezecli.freeze(save(nn.Linear(4, 4).eval(), "export", [X]))

    assert [each.fp32_precision for each in kernels] == ["tf32", "ieee", "tf32", "bf16"]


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
