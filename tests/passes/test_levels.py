"""The table of passes, and a user's own pass at each level."""

import importlib
import inspect
from pathlib import Path

import onnx_ir as ir
import pytest
import torch
from torch import nn

import freezecli
from freezecli import UsageError, VerificationError
from freezecli.recipe.pass_table import PASSES
from tests.support import IMAGE, Net, X, assert_behaves_like, cli, run_job, save, trained


def own(name, level):
    return {"name": f"{__name__}:{name}", "level": level}


def relu_as_clamp_in_torchscript(graph):
    for node in graph.findAllNodes("aten::relu"):
        with graph.insert_point_guard(node):
            node.output().replaceAllUsesWith(graph.insert("aten::clamp_min", [node.input(), graph.insertConstant(0)]))
        node.destroy()


def relu_as_clamp_in_program(module):
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
        node.target, node.args = torch.ops.aten.clamp_min.default, (node.args[0], 0)


def relu_as_leaky_in_onnx(model, alpha=0.0):
    for node in model.graph:
        if node.op_type == "Relu":
            node.op_type = "LeakyRelu"
            node.attributes.add(ir.AttrFloat32("alpha", alpha))


def renames_the_output(model):
    model.graph.outputs[0].name = "other"


def invents_an_operator(model):
    model.graph[-1].op_type = "NoSuchThing"


def doubles_the_constants(graph):
    for node in graph.findAllNodes("prim::Constant"):
        if node.output().type().kind() == "TensorType":
            node.t("value").mul_(2)


@pytest.mark.parametrize("row", PASSES.values(), ids=PASSES)
def test_each_row_has_a_function_with_its_options_at_each_of_its_levels(row):
    for module in row.modules.values():
        function = getattr(importlib.import_module(f"freezecli.{module}"), row.name)
        assert list(inspect.signature(function).parameters)[1:] == list(row.options.model_fields)
    assert row.name in cli("passes").stdout


@pytest.mark.parametrize(
    ("job", "level", "name", "operator"),
    [
        ("freeze", "torchscript", "relu_as_clamp_in_torchscript", "clamp_min"),
        ("convert", "program", "relu_as_clamp_in_program", "clamp_min"),
        ("onnx", "onnx", "relu_as_leaky_in_onnx", "LeakyRelu"),
    ],
)
def test_a_custom_pass_at_each_level(job, level, name, operator):
    report = run_job(job, trained(Net()), "script", IMAGE, passes=[own(name, level)], functions=["Block"])

    assert report.after.operators[operator] == 3
    assert report.passes[0].nodes_changed >= 3
    assert [each.calls for each in report.functions] == ([3] if job == "onnx" else [])


def test_steps_are_timed_in_their_order_whatever_the_recipes():
    passes = [own("relu_as_leaky_in_onnx", "onnx"), "remove_dropout"]

    report = run_job("onnx", trained(Net()), "trace", IMAGE, passes=passes)

    assert [step.name for step in report.steps] == [
        *("lift", "freeze_weights", "mark_functions", "remove_dropout"),
        *(
            "translate",
            "add_safeguards",
            passes[0]["name"],
            "make_portable",
            "extract_functions",
            "check_operators",
            "check_equivalence",
        ),
    ]


def test_an_onnx_pass_in_a_recipe_works_on_a_flat_file():
    model = trained(Net())
    run_job("onnx", model, "export", IMAGE)
    Path("freezecli.yaml").write_text(f"passes:\n  - name: {__name__}:relu_as_leaky_in_onnx\n    level: onnx\n")

    report = freezecli.export_onnx("model.onnx")

    assert (report.after.operators["LeakyRelu"], report.warnings) == (3, [])
    assert_behaves_like(model, report.output.path, [(IMAGE,)])


def test_a_wrong_onnx_pass_is_blamed_with_its_module():
    wrong = own("relu_as_leaky_in_onnx", "onnx") | {"options": {"alpha": 0.1}}

    with pytest.raises(VerificationError, match=r"pass '.*leaky_in_onnx', first in module 'blocks\.0\b"):
        run_job("onnx", trained(Net()), "export", IMAGE, passes=[wrong])


@pytest.mark.parametrize(
    ("name", "message"), [("renames_the_output", "the signature changed"), ("invents_an_operator", "malformed")]
)
def test_an_onnx_graph_is_checked_after_a_pass(name, message):
    with pytest.raises(VerificationError, match=f"after pass .*{message}"):
        run_job("onnx", nn.Tanh(), "export", X, passes=[own(name, "onnx")])


def test_the_verifier_notices_a_renamed_output_when_the_checks_only_warn():
    options = {"passes": [own("renames_the_output", "onnx")], "checks": {"on_failure": "warn"}}

    with pytest.raises(VerificationError, match="named 'other' in the place of 'output'"):
        run_job("onnx", nn.Tanh(), "export", X, **options)


def test_a_torchscript_pass_that_writes_to_weights_is_blamed_and_spoils_no_other_target():
    model = nn.Linear(4, 2).eval()
    save(model, "trace", [X])
    wrong = own("doubles_the_constants", "torchscript")
    Path("freezecli.yaml").write_text(f"targets: [{{output: a.pt, passes: [{wrong}]}}, b.pt]")

    assert "pass 'tests.passes.test_levels:doubles_the_constants'" in cli("build").stderr
    assert_behaves_like(model, "b.pt", [(X,)])


def test_a_pass_at_a_level_that_the_job_lacks_is_reported():
    report = run_job("freeze", nn.ReLU(), "export", X, passes=[own("relu_as_leaky_in_onnx", "onnx")])

    assert "takes an ONNX graph" in report.passes[0].skipped


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"fold_constants": {"max_grwth": 1}}, "Did you mean 'max_growth'"),
        ({"fold_constants": {"max_growth": "lots"}}, "cannot take max_growth: 'lots'"),
        ({"name": "fold_constants", "level": "onnx"}, "has its own levels"),
        (own("renames_the_output", "fx"), "'torchscript', 'program' or 'onnx'"),
    ],
)
def test_options_and_levels_are_checked_when_the_recipe_is_read(entry, message):
    Path("freezecli.yaml").write_text(f"model: absent.pt\npasses:\n  - {entry}\n")

    with pytest.raises(UsageError, match=f"(?s)freezecli.yaml:3: .*{message}"):
        freezecli.freeze()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("row", torch.randn(64))

    def forward(self, x):
        return x.sum() + self.row[:, None] * self.row


@pytest.mark.parametrize(("growth", "folded"), [(1024, False), ("64kB", True), (1e6, True)])
def test_a_size_option_takes_a_number_or_a_unit(growth, folded):
    report = run_job("freeze", Outer().eval(), "export", X, passes=[{"fold_constants": {"max_growth": growth}}])

    assert ("mul" not in report.after.operators) == folded
