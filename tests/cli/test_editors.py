"""The recipe's JSON Schema and shell completion."""

import json
import shutil
import subprocess

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from freezecli.cli import main
from freezecli.recipe.json_schema import json_schema
from tests.commands.build.test_building import RECIPE as TARGETS
from tests.recipe.test_reading import RECIPE
from tests.support import IMAGE, Net, cli, save, trained


def test_the_shipped_schema_is_current():
    assert json.loads(cli("schema").stdout) == json_schema()


def test_the_schema_accepts_what_the_reader_does(request):
    shipped = [path.read_text() for path in (request.config.rootpath / "configs").glob("*.yaml")]

    for text in [RECIPE, TARGETS, "no-verify: true\ngates: {max-size: 5MB}\ndtype: half", *shipped]:
        jsonschema.validate(yaml.safe_load(text), json_schema())


@pytest.mark.parametrize("text", ["presrve: a", "opset: many", "passes: [fold]", "targets: [{opst: 1}]", "dtype: int8"])
def test_the_schema_rejects_mistakes(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), json_schema())


def completions(line):
    words = {"COMP_WORDS": f"freezecli {line}", "COMP_CWORD": str(len(line.split()))}
    done = CliRunner().invoke(main, prog_name="freezecli", env={"_FREEZECLI_COMPLETE": "bash_complete", **words})
    return [offer.partition(",")[2] for offer in done.stdout.split()]


def test_commands_options_and_a_models_own_names_complete():
    save(trained(Net()), "export", [IMAGE]).rename("net.pt2")

    assert completions("ex") == ["export-onnx"]
    assert completions("freeze --dtype b") == ["bfloat16"]
    assert completions("freeze --preserve fc.") == ["fc.weight", "fc.bias"]
    assert completions("export-onnx net.pt2 --functions Bl") == ["Block"]
    assert completions("export-onnx missing.pt2 --functions Bl") == []


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_the_script_for_each_shell(shell):
    script = cli("completion", shell).stdout

    assert f"_FREEZECLI_COMPLETE={shell}_complete" in script
    if shutil.which(shell):
        subprocess.run([shell, "-n"], input=script, text=True, check=True)
