"""Custom passes, the checks between passes, and blame."""

from pathlib import Path

import pytest
import torch
from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

import freezecli
from freezecli import UsageError, VerificationError
from tests.support import IMAGE, Net, cli, load, run_job, save, trained

aten = torch.ops.aten


def own(name):
    return f"{__name__}:{name}"


def relus(module):
    return module.graph.find_nodes(op="call_function", target=aten.relu.default)


def returns_nothing(module):
    for node in relus(module):
        with module.graph.inserting_after(node):
            node.replace_all_uses_with(module.graph.call_function(aten.clamp_min.default, (node.args[0], 0)))
        module.graph.erase_node(node)


def returns_count(module, count=0):
    returns_nothing(module)
    return count


def returns_module(module):
    returns_nothing(module)
    return fx.Transformer(module).transform()


def returns_result(module):
    return PassResult(returns_module(module), True)


def adds_a_weight(module):
    module.register_buffer("zero", torch.zeros(()))
    for node in relus(module):
        with module.graph.inserting_before(node):
            node.target, node.args = aten.maximum.default, (node.args[0], module.graph.get_attr("zero"))


def nudges_a_weight(module):
    module.get_parameter("blocks.1.conv.weight").mul_(1.01)


def raises(module):
    raise KeyError("oops")


def calls_a_method(module):
    node = relus(module)[0]
    node.op, node.target = "call_method", "relu"


def lies_in_metadata(module):
    relus(module)[0].meta["val"] = relus(module)[0].meta["val"].double()


def changes_the_signature(module):
    output = module.graph.output_node()
    output.args = ((relus(module)[0],),)


def breaks_the_order(module):
    module.graph.output_node().prepend(relus(module)[0])


@pytest.mark.parametrize("job", ["freeze", "onnx"])
@pytest.mark.parametrize("name", ["returns_nothing", "returns_module", "returns_result", "adds_a_weight"])
def test_the_forms_that_a_custom_pass_may_take(name, job):
    passes = [["remove_dropout", [own(name)]], "fold_batch_norm"]
    preserved = ["blocks.0.norm.num_batches_tracked", "fc.weight"]

    report = run_job(job, trained(Net()), "export", IMAGE, passes=passes, preserve=preserved)

    assert [step.name for step in report.passes] == ["remove_dropout", own(name), "fold_batch_norm"]
    assert report.passes[1].nodes_changed >= 3
    assert not {"relu", "Relu", "batch_norm"} & report.after.operators.keys()
    assert job == "onnx" or sorted(load(report.output.path).state_dict()) == preserved


def test_options_reach_the_pass():
    report = run_job("freeze", trained(Net()), "export", IMAGE, passes=[{own("returns_count"): {"count": 7}}])

    assert report.passes[0].nodes_changed == 7
    with pytest.raises(UsageError, match="Did you mean 'count'"):
        freezecli.freeze("model.pt2", passes=[{own("returns_count"): {"cuont": 7}}])


def test_a_pass_that_does_not_apply_to_the_format_is_reported():
    report = run_job("freeze", trained(Net()), "script", IMAGE, passes=[own("raises")])

    assert report.passes[0].skipped
    assert f"pass '{own('raises')}' was not run" in report.warnings[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (own("raises"), "pass '.*:raises' raised KeyError: 'oops'"),
        (own("rases"), "Did you mean 'raises'"),
        ("no_such_package:f", "cannot import 'no_such_package'"),
        ("fold_batchnorm", "Did you mean 'fold_batch_norm'"),
    ],
)
def test_a_pass_that_cannot_run_is_named(name, message):
    with pytest.raises(UsageError, match=message):
        run_job("freeze", trained(Net()), "export", IMAGE, passes=[name])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("calls_a_method", "is a call_method node"),
        ("lies_in_metadata", r"returns float32\[2, 4, 6, 6\], but its metadata says float64"),
        ("changes_the_signature", "the signature changed"),
        ("breaks_the_order", "the graph is malformed"),
    ],
)
@pytest.mark.parametrize("when", ["each", "end"])
def test_checks(name, message, when):
    moment = f"pass '.*:{name}'" if when == "each" else "the last pass"

    with pytest.raises(VerificationError, match=f"after {moment}: .*{message}"):
        run_job("freeze", trained(Net()), "export", IMAGE, passes=[own(name)], checks={"when": when})


def test_checks_may_only_warn():
    options = {"passes": [own("lies_in_metadata")], "checks": {"on_failure": "warn"}}

    assert "its metadata says" in run_job("freeze", trained(Net()), "export", IMAGE, **options).warnings[0]


@pytest.mark.parametrize(
    ("kind", "command"), [("export", "freeze"), ("export", "export-onnx"), ("trace", "export-onnx")]
)
def test_a_subtly_wrong_pass_among_right_ones_is_blamed_with_its_module(kind, command):
    path = save(trained(Net()), kind, [IMAGE])
    passes = ["remove_dropout", own("returns_nothing"), own("nudges_a_weight"), "fold_batch_norm"]
    Path("freezecli.yaml").write_text(f"passes: {passes}")

    done = cli(command)

    assert done.exit_code == 1
    assert f"pass '{own('nudges_a_weight')}', first in module 'blocks.1.conv'" in done.stderr
    assert {each.name for each in Path().iterdir()} == {path.name, "freezecli.yaml"}


def test_the_api_hands_over_the_report_of_a_failed_job():
    with pytest.raises(VerificationError) as caught:
        run_job("freeze", trained(Net()), "export", IMAGE, passes=[own("nudges_a_weight")])

    verification = caught.value.report.verification
    assert (verification.status, verification.blame.module) == ("failed", "blocks.1.conv")
