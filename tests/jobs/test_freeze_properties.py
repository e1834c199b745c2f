"""Random small models with random preserve sets: the frozen file equals the eager model over several calls."""

import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, nn

import freezecli
from tests.support import assert_behaves_like, load, rand, save, trained

SIZE = 4


class Holding(nn.Module):
    """A layer around one tensor, which may be tied to another layer's or be a view of it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(SIZE, SIZE) / 2)


class Scales(Holding):
    def forward(self, x: Tensor):
        return x * self.weight[0].exp()


class Multiplies(Holding):
    def forward(self, x: Tensor):
        return x @ (self.weight.t() * 0.5)


class Writes(Holding):
    def forward(self, x: Tensor):
        self.weight[1].add_(x.mean().tanh())
        return x + self.weight.sum(0)


class WritesToCopy(Holding):
    def forward(self, x: Tensor):
        scratch = self.weight + 1
        scratch[1:].t().mul_(x.mean().cos())
        return x + scratch[2]


class Branches(Holding):
    def forward(self, x: Tensor):
        if torch.jit.is_scripting():
            return x - self.weight[0] if bool(x.flatten()[0] > 0) else x.sin()
        return self.exportable(x)

    @torch.jit.unused
    def exportable(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            return x - self.weight[0] if x.flatten()[0] > 0 else x.sin()
        return torch.cond(x.flatten()[0] > 0, lambda: x - self.weight[0], lambda: x.sin())


class Shifts(nn.Module):
    def forward(self, x: Tensor):
        return (x + 0.5) * 0.8


LAYERS = [
    *(Scales, Multiplies, Writes, WritesToCopy, Branches, Shifts, nn.Dropout, nn.Tanh),
    lambda: nn.Linear(SIZE, SIZE),
    lambda: nn.Linear(SIZE, SIZE, bias=False),
    lambda: nn.Conv1d(SIZE, SIZE, 1),
    lambda: nn.BatchNorm1d(SIZE),
    lambda: nn.Sequential(nn.Linear(SIZE, SIZE), nn.BatchNorm1d(SIZE)),
    lambda: nn.Sequential(nn.Conv1d(SIZE, SIZE, 1), nn.BatchNorm1d(SIZE)),
]


@st.composite
def models(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    model = trained(
        nn.Sequential(*(make() for make in draw(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=6))))
    )
    for kind in (Holding, nn.Linear):
        owners = [layer for layer in model.modules() if isinstance(layer, kind)]
        for layer in owners[1:]:
            tie = draw(st.sampled_from(["none", "same", "view"] if kind is Holding else ["none", "same"]))
            if tie != "none":
                layer.weight = owners[0].weight if tie == "same" else owners[0].weight.t()
    return model


@given(models(), st.sampled_from(["script", "export"]), st.sampled_from([(SIZE, SIZE), (2, SIZE, SIZE)]), st.data())
def test_frozen_equals_eager(model, kind, shape, data):
    names = [name for name, value in model.state_dict().items() if value.is_floating_point()]
    preserved = data.draw(st.lists(st.sampled_from(names), unique=True, max_size=3)) if names else []
    samples = [(rand(*shape, seed=seed),) for seed in range(4)]

    # Verification is off, so that a wrong file reaches the comparison below.
    report = freezecli.freeze(save(model, kind, samples[0]), preserve=preserved, verify=False)

    frozen, edited = load(report.output.path), copy.deepcopy(model)
    assert set(preserved) <= frozen.state_dict().keys()
    for name in preserved:
        for each in (frozen, edited):
            each.state_dict()[name].mul_(1.5)
    assert_behaves_like(edited, frozen, samples)
