import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from freezecli import UsageError
from freezecli.recipe.input_spec import ScalarSpec, TensorSpec, parse_input_spec
from freezecli.recipe.reading import read_recipe
from freezecli.recipe.schema import Gates, Recipe
from freezecli.recipe.values import FunctionRule

RECIPE = """\
model: ../model.pt
input-files: samples.npz
preserve: [no, 0, 1.10, on]
freeze_interfaces: no
rtol: 1e-5
functions:
  - Attention
  - {module: Block, max-definitions: 1}
passes:
  - [remove_dropout, [fold_batch_norm]]
  - my_package.passes:strip: {level: 1e-3, deep: true, name: no}
"""


def read(text, encoding="utf-8"):
    path = Path("recipes/file.yaml")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return read_recipe(path)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_recipe_as_people_write_it(encoding, newline):
    recipe = read(RECIPE.replace("\n", newline), encoding)

    assert (recipe.model, recipe.input_files) == (Path("recipes/../model.pt"), [Path("recipes/samples.npz")])
    assert recipe.preserve == ["no", "0", "1.10", "on"]
    assert (recipe.freeze_interfaces, recipe.rtol) == (False, 1e-5)
    assert [(rule.module, rule.max_definitions) for rule in recipe.functions] == [("Attention", None), ("Block", 1)]
    assert [step.name for step in recipe.passes] == ["remove_dropout", "fold_batch_norm", "my_package.passes:strip"]
    assert recipe.passes[2].options == {"level": 0.001, "deep": True, "name": "no"}


def test_runtimes_are_one_name_or_a_list():
    assert read("runtime: onnxruntime").is_for_onnxruntime_alone
    assert read("runtime: [onnxruntime, onnxruntime]").runtime == ["onnxruntime"]
    assert Recipe(runtime=None).runtime == []
    with pytest.raises(UsageError, match=r"file.yaml:2(.|\n)*Did you mean 'onnxruntime'"):
        read("runtime:\n- onnxrutime")


def test_a_target_reads_as_the_top_does_and_overrides_it():
    recipe = read(
        "opset: 19\npreserve: a\nreport: all.json\ntargets:\n"
        "- &first {output: a.onnx, no-verify: true, input: 'x:1', passes: [['own:f': {level: 1e-3}]], opset: }\n"
        "- {<<: *first, output: b.onnx, preserve: [no], opset: 21}"
    )

    (_, first), (place, second) = recipe.each_target()

    assert (first.opset, first.preserve, first.report, first.output) == (19, ["a"], [], Path("recipes/a.onnx"))
    assert (second.opset, second.preserve, second.verify, second.inputs) == (21, ["no"], False, ["x:1"])
    assert (second.passes[0].options, place) == ({"level": 0.001}, "recipes/file.yaml:6")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\npresrve: [b]", "2: unknown key 'presrve'\n  Next: Did you mean 'preserve'"),
        ("functions:\n- module: A\n  domian: b", "3: unknown key 'functions.domian'\n  Next: Did you mean 'domain'"),
        ("opset: 20\nmodel: a\nopset: 21", "3: the key 'opset' is repeated\n.*line 1"),
        ("input: x:1\ninputs: y:1", "2: the key 'inputs' is repeated"),
        ("\nopset: twenty", "2: 'opset' cannot be 'twenty'"),
        ("checks:\n  when: always", "2: 'checks.when' cannot be 'always'\n.*'each' or 'end'"),
        (
            "passes:\n- [remove_dropout]\n- - fold_constant",
            "3: unknown pass 'fold_constant'\n  Next: Did you mean 'fold_constants'",
        ),
        ("inputs:\n- x:1\n- y:a", "3: input 'y:a'"),
        ("functions:\n- name: A", "2: 'functions.module' is missing"),
        ("model: a\npreserve: *.weight", "2: not valid YAML.*\n.*quote"),
        ("checks:\n\twhen: end", "2: not valid YAML.*\n.*Line 2 is indented with a tab"),
        ("model:\xa0a\nopset: 20", "2: not valid YAML.*\n.*Line 1 has a no-break space"),
        ("```yaml\nmodel: a\n```", "1: not valid YAML.*\n.*Line 1 is a Markdown fence"),
        ("- model", "1: a recipe is a mapping"),
        ("model: a\ninputs:\n- x: 1,3", "3: an input is one piece of text"),
        ("gates:\n  max_size: big", "2: 'gates.max_size' cannot be 'big'"),
        ("targets:\n- output: a\n  gates: {max_sise: 1}", "3: unknown key .*\n  Next: Did you mean 'max_size'"),
        ("model: a\n---\nmodel: b", "2: not valid YAML"),
        ("preserve: &a [*a]", "1: the recipe is too large"),
    ],
)
def test_mistakes_are_reported_with_their_line(text, message):
    with pytest.raises(UsageError, match=f"recipes/file.yaml:{message}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ids:batch=2,length=9:int64", TensorSpec("ids", (2, 9), {0: "batch", 1: "length"}, "int64")),
        ("x:1,3", TensorSpec("x", (1, 3), {}, None)),
        ("x:[1, 3]", TensorSpec("x", (1, 3), {}, None)),
        ("x:1x3:half", TensorSpec("x", (1, 3), {}, "float16")),
        ("state.0:(4,)", TensorSpec("state.0", (4,), {}, None)),
        ("x:[]", TensorSpec("x", (), {}, None)),
        ("sr=16000", ScalarSpec("sr", "16000")),
    ],
)
def test_input_specs(text, expected):
    assert parse_input_spec(text) == expected


PIECES = ["model", "passes", "functions", "inputs", "checks", "no_verify", "x", "name", "1", "-1", "~", "float", "?"]
PIECES += [": ", ":", "- ", "\n", "\n  ", "[", "]", "{", "}", ",", "=", "&a ", "*a", "'", "!!set ", "\0"]
PIECES += ["targets", "output", "gates", "max_size", "dtype", "report", "<<", "~x/", "1e999", "nan", "٣", '"\\0"', "."]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_text_is_read_or_refused_with_a_hint(text):
    for reader in (read, parse_input_spec):
        try:
            assert reader(text) is not None
        except UsageError as error:
            assert error.hint


KEYS = st.sampled_from([*Recipe.model_fields, *Gates.model_fields, *FunctionRule.model_fields, "options", "a:b", "<<"])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, -1.5, "", ".", "~nobody/a", "a\0", "1e999", "x:1", "9" * 5000])
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=400)
@given(
    st.dictionaries(KEYS, VALUES, min_size=1, max_size=2).map(lambda data: yaml.safe_dump(data).encode()) | st.binary()
)
def test_any_structure_or_bytes_is_read_or_refused_with_its_line(data):
    Path("file.yaml").write_bytes(data)
    try:
        recipe = read_recipe(Path("file.yaml"))
        assert len(list(recipe.each_target())) == len(recipe.targets)
    except UsageError as error:
        assert re.match(r"file.yaml:\d+: ", error.message) and error.hint
