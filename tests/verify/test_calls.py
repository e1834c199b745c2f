"""Where inputs come from, and that verification makes the calls that would show a fault."""

import pytest
import torch
from torch import Tensor, nn

import freezecli
from freezecli import VerificationError
from tests.support import X, assert_behaves_like, assert_close, input_options, load, rand, run_job, save, trained

aten = torch.ops.aten


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 8)

    def forward(self, ids: Tensor, attention_mask: Tensor):
        return (self.embed(ids) * attention_mask.unsqueeze(-1)).sum(1)


GUESSES = {
    "linear": (lambda: nn.Linear(7, 2), ["input:input_dim0=2,7:float32"]),
    "fixed picture": (
        lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 11 * 11, 2)),
        ["input:input_dim0=2,1,13,13:float32"],
    ),
    "any picture": (lambda: nn.Conv2d(3, 2, 3), ["input:input_dim0=2,3,input_dim2=224,input_dim3=224:float32"]),
    "sequence": (
        lambda: nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8)),
        ["input:input_dim0=2,input_dim1=8,6:float32"],
    ),
    "tokens": (Masked, ["ids:ids_dim0=2,ids_dim1=8:int64", "attention_mask:ids_dim0=2,ids_dim1=8:int64"]),
}


@pytest.mark.parametrize("name", GUESSES)
def test_a_scripted_models_inputs_are_guessed_and_labelled(name):
    make, expected = GUESSES[name]

    verification = freezecli.freeze(save(trained(make()), "script", [])).verification

    assert (verification.status, verification.inputs_from, verification.inputs) == ("passed", "guessed", expected)


class Nested(nn.Module):
    def forward(self, x, state):
        return x * state[0] + state[1]["bias"]


@pytest.mark.parametrize("kind", ["trace", "export"])
@pytest.mark.parametrize("job", [freezecli.freeze, freezecli.export_onnx])
def test_nested_inputs_come_from_the_file(kind, job):
    inputs = (X, (X.cos(), {"bias": X[0]}))

    report = job(save(Nested(), kind, inputs))

    assert report.verification.status == "passed"
    assert_behaves_like(Nested(), report.output.path, [inputs])


class Keywords(nn.Module):
    def forward(self, x, *, shift, times):
        return x * times + shift


@pytest.mark.parametrize("job", [freezecli.freeze, freezecli.export_onnx])
def test_keyword_arguments_and_derived_sizes_of_an_exported_program(job):
    rows = 2 * torch.export.Dim("half", max=50)
    shapes = {"x": {0: rows}, "times": None, "shift": {0: rows}}
    program = torch.export.export(Keywords(), (rand(6, 4),), {"times": 3, "shift": rand(6, 1)}, dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")

    verification = job("model.pt2").verification

    assert (verification.status, list(verification.second_sizes.values())) == ("passed", [4])


def test_an_axis_that_differs_between_input_files_is_free():
    model = nn.Linear(4, 2).eval()

    freezecli.export_onnx(save(model, "script", []), **input_options(model, [(X,), (rand(3, 4),)]))

    assert_behaves_like(model, "model.onnx", [(rand(7, 4),)])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x: Tensor):
        y = (x + self.total) * self.gain / x.shape[0]
        self.total.add_(1)
        return y


def only(module, target):
    [node] = module.graph.find_nodes(op="call_function", target=target)
    return node


def forgets_state(module):
    module.graph.erase_node(only(module, aten.add_.Tensor))


def fixes_the_batch(module):
    only(module, aten.div.Tensor).update_arg(1, 2)


def folds_what_is_preserved(module):
    module.register_buffer("copy", module.gain.clone())
    with module.graph.inserting_before(node := only(module, aten.mul.Tensor)):
        node.update_arg(1, module.graph.get_attr("copy"))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("forgets_state", "call 2 on input 1"),
        ("fixes_the_batch", "the second size"),
        ("folds_what_is_preserved", "editing"),
    ],
)
def test_a_fault_that_the_first_call_cannot_show(name, call):
    options = {"passes": [f"{__name__}:{name}"], "preserve": ["gain"]}

    with pytest.raises(VerificationError, match=f"(?s){call}.*Place: pass '.*:{name}'"):
        run_job("freeze", Stateful().eval(), "export", X, free={0: "batch"}, **options)


def test_a_job_leaves_the_callers_random_numbers_alone():
    path = save(nn.Linear(4, 2), "trace", [X])
    before = torch.get_rng_state()

    freezecli.freeze(path)

    assert torch.get_rng_state().equal(before)


class Misjudged(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1)

    def forward(self, x):
        y = self.conv(x)
        return y * y.dim()


def test_a_source_that_torchs_optimizer_changes_is_compared_as_users_run_it():
    """The optimizer takes every convolution's result for a batch."""
    model, picture = Misjudged().eval(), rand(2, 3, 3)

    report = freezecli.freeze(save(model, "script", [picture]), **input_options(model, [[picture]]))

    source, frozen = load("model.pt"), load(report.output.path)
    with torch.no_grad():
        for _ in range(3):
            assert_close(frozen(picture), wanted := source(picture))
    assert report.verification.status == "passed"
    assert not wanted.allclose(model(picture))
