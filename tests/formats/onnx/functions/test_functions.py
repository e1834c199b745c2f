"""Selecting modules, and the functions that they become."""

import onnx
import onnx.inliner
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, nn

import freezecli
from freezecli import UsageError, VerificationError
from tests.support import IMAGE, KINDS, Net, X, assert_behaves_like, functions_in, rand, run_job, save, trained

ALL_KINDS = pytest.mark.parametrize("kind", KINDS)


def calls(report):
    return {function.name: function.calls for function in report.functions}


def nodes_of(report):
    return list(onnx.load(report.output.path).graph.node)


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ([], {}),
        (["tests.support.Block"], {"Block": 3}),
        (["blocks.*"], {"Block": 3}),
        (["blocks.1"], {"Block": 1}),
        (["*.conv"], {"Conv2d": 3}),
        (["nn.Linear", "Block"], {"Block": 3, "Linear": 1}),
        (["Block", "BatchNorm2d"], {"BatchNorm2d": 3, "Block": 3}),
    ],
)
def test_selectors(selectors, expected):
    report = run_job("onnx", trained(Net()), "export", IMAGE, functions=selectors)

    assert calls(report) == expected
    assert functions_in(report).keys() == expected.keys()


@ALL_KINDS
def test_weights_are_inputs_after_the_activations_and_keep_their_names(kind):
    report = run_job("onnx", trained(Net()), kind, IMAGE, free={0: "batch"}, functions=["Block"])

    function = functions_in(report)["Block"]
    assert function.domain == "tests.support"
    assert function.input[1:] == ["conv.weight", "conv.bias"]
    last = [node for node in nodes_of(report) if node.op_type == "Block"][-1]
    assert last.input[1:] == ["blocks.2.conv.weight", "blocks.2.conv.bias"]


class Gate(nn.Module):
    def forward(self, value: Tensor, gate: Tensor):
        opened = gate.sigmoid()
        return opened - value, opened


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = Gate()

    def forward(self, x: Tensor):
        first, opened = self.gate(x, x)
        return self.gate(first, opened.cos())[0]


@ALL_KINDS
def test_calls_with_a_repeated_argument_or_an_unused_result_share_the_definition(kind):
    assert calls(run_job("onnx", Gated().eval(), kind, X, functions=["Gate"])) == {"Gate": 2}


def test_inputs_and_outputs_follow_forward_where_the_file_records_it():
    function = functions_in(run_job("onnx", Gated().eval(), "script", X, functions=["Gate"]))["Gate"]

    assert function.input == ["value", "gate"]
    assert [next(node.op_type for node in function.node if name in node.output) for name in function.output] == [
        "Sub",
        "Sigmoid",
    ]


def test_an_exported_program_can_record_the_order_too():
    program = torch.export.export(Gated().eval(), (X,), preserve_module_call_signature=("gate",))
    torch.export.save(program, "model.pt2")

    function = functions_in(freezecli.export_onnx("model.pt2", functions=["Gate"]))["Gate"]

    assert function.node[0].op_type == "Sigmoid"
    assert function.node[0].input == function.input[1:]


class Leaky(nn.Module):
    def __init__(self, slope, factor):
        super().__init__()
        self.activation = nn.LeakyReLU(slope)
        self.factor = factor

    def forward(self, x: Tensor):
        return self.activation(x).sin() * self.factor


@ALL_KINDS
def test_values_that_differ_become_attributes_and_pass_through_nested_functions(kind):
    model = nn.Sequential(Leaky(0.1, 2.0), Leaky(0.7, 3.0)).eval()

    report = run_job("onnx", model, kind, X, functions=["Leaky", "LeakyReLU"])

    assert calls(report) == {"LeakyReLU": 2, "Leaky": 2}
    assert functions_in(report)["Leaky"].attribute == ["alpha", "mul_input_1"]
    assert [node.attribute[0].f for node in nodes_of(report)] == pytest.approx([0.1, 0.7])


class Varying(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, x: Tensor):
        a, b = x.sigmoid(), x.tanh()
        return (b - a if self.form == "flipped" else a - b).cos() if self.form != "longer" else (a - b).cos().exp()


class Variants(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*map(Varying, ["longer", "plain", "plain", "flipped"]))
        self.wide = Varying("plain")

    def forward(self, x: Tensor):
        return self.layers(x), self.wide(x.half())


def test_calls_that_differ_get_variants_with_a_reason():
    report = freezecli.export_onnx(save(Variants().eval(), "export", [X]), functions=["Varying"])

    assert [(each.name, each.calls, each.variant_reason) for each in report.functions] == [
        ("Varying", 2, None),
        ("Varying_1", 1, "adds Exp"),
        ("Varying_2", 1, "is wired differently: Tanh in the place of Sigmoid"),
        ("Varying_3", 1, "its Sigmoid has other types"),
    ]


def test_max_definitions_is_a_gate(tmp_path):
    path = save(Variants().eval(), "export", [X])

    with pytest.raises(VerificationError, match=r"needs 4 definitions(.|\n)*Varying_1 \(layers.0\): adds Exp"):
        freezecli.export_onnx(path, functions=[{"module": "Varying", "max_definitions": 1}])

    assert [each.name for each in tmp_path.iterdir()] == ["model.pt2"]


class Biased(nn.Module):
    def __init__(self, is_first):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.table = nn.Embedding(50, 4) if is_first else None

    def forward(self, x, bias):
        if bias is None:
            bias = self.table(torch.arange(x.shape[0])).tanh()
        return (self.linear(x) + bias).view(x.shape[0], 2, 2).softmax(-1).flatten(1), bias


class SharesBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Biased(index == 0) for index in range(3))

    def forward(self, x):
        bias = None
        for layer in self.layers:
            x, bias = layer(x, bias)
        return x


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_work_that_the_first_layer_does_for_all_does_not_split_it_off(kind):
    report = run_job("onnx", SharesBias().eval(), kind, X, free={0: "n"}, unseen=[(rand(7, 4),)], functions=["Biased"])

    assert calls(report) == {"Biased": 3}
    assert len(functions_in(report)["Biased"].input) == 4  # no size among them


class Looping(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.inner = Leaky(0.2, factor)

    def forward(self, x: Tensor):
        for _ in range(x.size(0)):
            x = self.inner(x) if bool(x.sum() > 0) else x.cos()
        return x


def test_functions_hold_control_flow_and_are_called_from_it():
    model = nn.Sequential(Looping(2.0), Looping(-3.0)).eval()

    report = run_job("onnx", model, "script", X, free={0: "n"}, unseen=[(rand(5, 4),)], functions=["Looping", "Leaky"])

    assert calls(report) == {"Leaky": 2, "Looping": 2}
    assert [node.op_type for node in nodes_of(report) if node.op_type != "Constant"] == ["Looping", "Looping"]


@ALL_KINDS
def test_a_selected_module_that_computes_nothing_is_reported(kind):
    model = nn.Sequential(nn.Identity(), nn.Dropout(), nn.Tanh()).eval()

    report = run_job("onnx", model, kind, X, functions=["Identity", "Dropout"])

    assert not report.functions
    assert sorted(warning.split()[3].rstrip(":") for warning in report.warnings) == ["Dropout", "Identity"]


RULE = {"module": "Leaky", "name": "Kernel", "domain": "com.example", "attributes": ["factor"]}


def test_a_rule_names_the_function_and_attaches_the_modules_values():
    model = nn.Sequential(Leaky(0.1, 2.0), Leaky(0.1, 2.0)).eval()

    report = run_job("onnx", model, "script", X, functions=[RULE])

    assert [(node.domain, node.op_type, node.attribute[0].name, node.attribute[0].f) for node in nodes_of(report)] == [
        ("com.example", "Kernel", "factor", 2.0)
    ] * 2
    with pytest.raises(UsageError, match="Did you mean 'factor'"):
        run_job("onnx", model, "script", X, functions=[RULE | {"attributes": ["facter"]}])


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_a_value_that_the_format_has_lost_is_reported(kind):
    report = run_job("onnx", nn.Sequential(Leaky(0.1, 2.0)).eval(), kind, X, functions=[RULE])

    assert any("'factor' is not attached to Kernel: the file has lost it" in warning for warning in report.warnings)


def test_a_frozen_file_says_that_it_has_no_hierarchy():
    frozen = freezecli.freeze(save(trained(Net()), "script", []), preserve=["fc.weight"]).output.path

    with pytest.raises(UsageError, match="frozen file has lost its modules"):
        freezecli.export_onnx(frozen, functions=["Block"])


class Reshaping(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(self.norm(x)).view(x.shape[0], 2, 2).softmax(1).reshape(x.shape[0], 4)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Reshaping() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("dynamo", "selector", "name"), [(True, "Block", "Block"), (False, "blocks.*", "Blocks")])
def test_functions_from_a_flat_file(dynamo, selector, name):
    model = trained(Net())
    torch.onnx.export(model, (IMAGE,), "flat.onnx", dynamo=dynamo, verbose=False)

    report = freezecli.export_onnx("flat.onnx", functions=[selector])

    assert report.output.path == "flat.functions.onnx"
    assert calls(report) == {name: 3}
    assert b"support.py" not in onnx.load(report.output.path).SerializeToString()
    assert_behaves_like(model, report.output.path, [(IMAGE,)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_sizes_and_equal_weights_in_a_flat_file_do_not_split_definitions(dynamo):
    model = Stack().eval()
    free = {"dynamic_shapes": ({0: "n"},)} if dynamo else {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(model, (X,), "flat.onnx", dynamo=dynamo, verbose=False, **free)

    report = freezecli.export_onnx("flat.onnx", functions=["blocks.*"])

    assert list(calls(report).values()) == [3]
    assert_behaves_like(model, report.output.path, [(rand(5, 4),)])


class Residual(nn.Sequential):
    def forward(self, x: Tensor):
        y = x
        for layer in self:
            y = layer(y)
        return x + y.view(x.shape[0], -1)


class Twice(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor):
        return self.inner(self.inner(x).cos())


leaves = st.one_of(
    st.builds(Leaky, st.sampled_from([0.1, 0.5]), st.sampled_from([1.0, 2.0])),
    st.builds(Varying, st.sampled_from(["plain", "flipped", "longer"])),
    st.builds(nn.Linear, st.just(4), st.just(4), st.booleans()),
    st.builds(nn.Dropout),
    st.builds(Gated),
)
modules = st.recursive(
    leaves,
    lambda inner: st.builds(Twice, inner) | st.lists(inner, min_size=1, max_size=3).map(lambda parts: Residual(*parts)),
    max_leaves=5,
)


@given(st.lists(modules, min_size=1, max_size=3), st.sampled_from(KINDS), st.data())
def test_functions_their_inlined_form_and_the_eager_model_agree(parts, kind, data):
    model = nn.Sequential(*parts).eval()
    names = [name for path, module in model.named_modules() if path for name in (path, type(module).__name__)]
    selectors = data.draw(st.lists(st.sampled_from(names), min_size=1, max_size=4, unique=True))
    other = (rand(5, 4),)

    run_job("onnx", model, kind, X, free={0: "batch"}, unseen=[other], functions=selectors)

    onnx.save(onnx.inliner.inline_local_functions(onnx.load("model.onnx")), "inlined.onnx")
    assert_behaves_like(model, "inlined.onnx", [(X,), other])
