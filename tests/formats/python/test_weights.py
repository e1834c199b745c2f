"""Which weights a model that is Python code gets."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import freezecli
from freezecli.base.origins import code_name
from freezecli.formats.python.building import build_model
from freezecli.recipe.schema import Recipe
from tests.cli.test_errors import refusal
from tests.support import X, assert_behaves_like, cli, rand

CODE = """
import numpy, torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.norm, self.head, self.gain = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2), 1

    def forward(self, x):
        return self.head(self.norm(self.first(x))) * self.gain

class Sized(Net):
    def __init__(self, width):
        super().__init__(width)

class Labelled(Net):
    def get_extra_state(self):
        return {"gain": torch.tensor(self.gain), "name": "cats"}

    def set_extra_state(self, state):
        self.gain = int(state["gain"])

def loaded():
    model = Net()
    model.load_state_dict(torch.load("raw.pt"))
    return model

def new_head():
    model = loaded()
    model.head = nn.Linear(4, 3, bias=False)
    return model

def seeded():
    torch.manual_seed(5)
    return nn.Linear(4, 2, bias=False)

def from_numpy():
    model = loaded()
    model.head.bias.data = torch.from_numpy(numpy.random.default_rng().random(2, "float32"))
    return model

def some_rows(count=1):
    model = nn.Linear(4, 2, bias=False)
    for row in range(count):
        model.weight.data[row] = torch.arange(4)
    return model

def all_rows():
    return some_rows(2)

def constant():
    model = nn.Linear(4, 4)
    nn.init.eye_(model.weight)
    model.bias.data = torch.zeros_like(model.bias)
    model.projection = torch.randn(4, generator=torch.Generator().manual_seed(3))
    return model

def fitted():
    model = nn.Linear(4, 2)
    model(torch.randn(3, 4)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    return model

def unread():
    model = loaded()
    model.for_training = nn.Linear(4, 9)
    return model

def lazy():
    return nn.LazyLinear(2, bias=False)

def projecting():
    model = Net()
    model.gain = torch.randn(2)
    return model

instance = nn.Linear(4, 2, bias=False)
"""


@pytest.fixture
def nets(monkeypatch):
    """Two models of net.py's class, as if net.py were the script that runs."""
    Path("net.py").write_text(CODE)
    scope = {"__name__": "__main__"}
    exec(CODE, scope)
    for name in ("Net", "Sized"):
        monkeypatch.setattr(sys.modules["__main__"], name, scope[name], raising=False)
    raw, averaged = scope["Net"](), scope["Net"]()
    raw(rand(9, 4))
    averaged.norm.load_state_dict(raw.norm.state_dict())
    torch.save(raw.state_dict(), "raw.pt")
    return raw.eval(), averaged.eval()


def built(what="Net", **settings):
    name = Path(f"net.py:{what}")
    return build_model(name, code_name(name), Recipe(**settings))


def loaded_from(checkpoint, what="Net", **settings):
    torch.save(checkpoint, "best.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(sys.modules["__main__"], "Net")
        return built(what, weights="best.pt", trust=True, **settings)


def assert_is(found, model):
    torch.testing.assert_close(found.model.eval()(X), model(X))


def under(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def shadows(model, rename=str):
    return {rename(name): value.detach() for name, value in model.named_parameters()}


def with_moments(model):
    optimizer = torch.optim.Adam(copy.deepcopy(model).parameters())
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"net": model.state_dict(), "optimizer": optimizer.state_dict()}


ONE_SET = {
    "params_ema": lambda net: {"params_ema": net.state_dict()},
    "state_dict.model": lambda net: {"state_dict": under("model.", net) | {"loss.weight": X}, "ema_loss": X[0, 0]},
    "generator": lambda net: {"generator": net.state_dict(), "critic_ema": nn.Linear(2, 7).state_dict()},
    "best": lambda net: {"best": net.state_dict(), "latest": copy.deepcopy(net).state_dict()},
    "net": with_moments,
    "0": lambda net: [net.state_dict(), 40],
    ".": lambda net: {"epoch": 3} | {name: part.state_dict() for name, part in net.named_children()},
}
# By the keys of the raw and the averaged weights.
TWO_SETS = {
    ("model", "ema_model"): lambda raw, ema: under("model.", raw) | under("ema_model.", ema),
    (".", "ema"): lambda raw, ema: under("", raw) | under("ema.", ema),
    (".", "module"): lambda raw, ema: under("", raw) | under("module.", ema),
    ("model", "ema.module"): lambda raw, ema: {"model": under("", raw), "ema": under("module.", ema) | {"n": X[0, 0]}},
    ("model", "ema"): lambda raw, ema: {"model": raw, "ema": ema},
    ("raw", "ema.shadow_params"): lambda raw, ema: {
        "raw": raw.state_dict(),
        "ema": {"decay": 0.9, "shadow_params": list(shadows(ema).values())},
    },
    ("raw", "smooth"): lambda raw, ema: {"raw": raw.state_dict(), "smooth": shadows(ema)},
    ("model", "model_ema"): lambda raw, ema: (
        under("model.", raw) | shadows(ema, lambda name: "model_ema." + name.replace(".", ""))
    ),
}


@pytest.mark.parametrize("key", ONE_SET)
def test_the_one_set_that_fits_is_used_and_named(nets, key):
    found = loaded_from(ONE_SET[key](nets[0]))

    assert_is(found, nets[0])
    assert (found.origin.key, found.random_weights) == (key, {})


@pytest.mark.parametrize("keys", TWO_SETS, ids=" and ".join)
def test_several_sets_are_listed_and_each_can_be_chosen(nets, keys):
    checkpoint = TWO_SETS[keys](*nets)

    with pytest.raises(freezecli.UsageError, match="several sets") as raised:
        loaded_from(checkpoint)

    assert sorted(raised.value.message.partition(": ")[2].replace(" (under no key)", "").split(", ")) == sorted(keys)
    for key, model in zip(keys, nets, strict=True):
        assert_is(loaded_from(checkpoint, weights_key=key), model)


def test_extra_state_is_loaded_whole(nets):
    state = under("model.", nets[0]) | {"model._extra_state": {"gain": torch.tensor(3), "name": "dogs"}}

    assert loaded_from({"state_dict": state}, "Labelled").model.gain == 3


def test_averages_that_cannot_be_matched_still_need_a_choice(nets):
    checkpoint = {"model": nets[0].state_dict(), "ema": list(shadows(nets[1]).values())[2:]}

    for key, words in ((None, "several sets"), ("ema", "cannot be matched"), ("modle", "Did you mean 'model'")):
        with pytest.raises(freezecli.UsageError, match=words):
            loaded_from(checkpoint, weights_key=key)
    assert_is(loaded_from(checkpoint, weights_key="model"), nets[0])


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: {"model": net, "ema": None}, nn.DataParallel])
@pytest.mark.parametrize("what", ["Net", "loaded", "Sized"])
def test_a_pickled_module_is_the_model_with_its_changes(nets, wrap, what):
    model = nets[0]
    model.gain, model.head = 255, nn.Linear(4, 7)

    assert_is(loaded_from(wrap(model), what), model)


def test_a_pickled_module_around_the_model_is_not_dropped_unasked(nets):
    whole = nn.Sequential(nn.Tanh(), nets[0])

    with pytest.raises(freezecli.UsageError, match="several sets"):
        loaded_from(whole)
    assert_is(loaded_from(whole, weights_key="."), whole)


def test_a_module_that_was_pickled_in_half_precision_takes_float32(nets):
    torch.save({"model": nets[0].half()}, "best.pt")

    freezecli.convert("net.py:Net", weights="best.pt", trust=True, inputs="x:2,4")

    assert_behaves_like(nets[0].float(), "net.pt2", [(X,)])


def test_the_key_reaches_the_recipe_the_file_and_the_report(nets):
    save_file(under("model.", nets[0]) | under("ema_model.", nets[1]), "random")
    words = ["net.py:Net", "--input", "x:2,4", "--weights", "./random"]
    assert "--weights-key" in refusal(2, "freeze", *words)
    assert cli("init", *words, "--weights-key", "ema_model", "--no-verify").exit_code == 0

    done = cli("build", "--only", "*.pt2")

    assert "'ema_model' in random" in done.stdout
    assert_behaves_like(nets[1], "dist/net.frozen.pt2", [(X,)])


@pytest.mark.parametrize(
    ("what", "names"),
    [
        ("Net", ["first.weight", "first.bias", "head.weight", "head.bias"]),
        ("new_head", ["head.weight"]),
        ("from_numpy", ["head.bias"]),
        *((what, ["weight"]) for what in ("instance", "seeded", "some_rows", "lazy")),
        *((what, []) for what in ("loaded", "all_rows", "constant", "fitted")),
    ],
)
def test_which_weights_are_left_random(nets, what, names):
    assert list(built(what).random_weights) == names


def test_random_weights_are_refused_unless_asked_for_or_unread(nets):
    assert "head.weight" in refusal(2, "convert", "net.py:new_head", "--input", "x:2,4")
    assert "gain" in refusal(2, "convert", "net.py:projecting", "--input", "x:2,4", "--weights", "raw.pt")
    assert freezecli.convert("net.py:unread", inputs="x:2,4", verify=False).status == "written"
    Path("elsewhere").mkdir()
    Path("elsewhere/recipe.yaml").write_text("model: ../net.py:Net\nweights: random\ninputs: x:2,4\nverify: false")

    assert freezecli.convert(recipe="elsewhere/recipe.yaml").weights.kind == "random"
