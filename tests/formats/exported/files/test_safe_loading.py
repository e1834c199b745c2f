"""Files that would run code when loaded, or that are too large. Each one's code would only make a marker folder."""

import collections
import io
import json
import os
import zipfile
from pathlib import Path

import numpy
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import freezecli
from freezecli.base import limits
from freezecli.base.file_formats import detect_format
from freezecli.commands.inspect.exported import exported_facts
from freezecli.formats.exported.files import screening
from freezecli.formats.torchscript.archive import Archive
from freezecli.jobs.choose import load_source
from freezecli.recipe.schema import Recipe
from tests.cli.test_errors import refusal
from tests.support import X, assert_behaves_like, cli, save

MARK = "__import__('os').mkdir('marker')"
PROGRAM = "models/model.json"


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def entries_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_archive(path, entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(f"model/{name}", data)


def pickled(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def edited_program(edit):
    model = nn.Linear(4, 2)
    path = save(model, "export", [X], free={0: "batch"})
    entries = entries_of(path)
    program = json.loads(entries[PROGRAM])
    edit(program)
    write_archive(path, entries | {PROGRAM: json.dumps(program)})
    return model


def replacing(old, new):
    def edit(program):
        text = json.dumps(program)
        assert old in text
        program.update(json.loads(text.replace(old, json.dumps(new)[1:-1])))

    return edit


def signature_with(**changes):
    return lambda program: program["graph_module"]["module_call_graph"][0]["signature"].update(changes)


def results_in(kind, context):
    leaf = {"type": None, "context": None, "children_spec": []}
    return signature_with(out_spec=json.dumps([1, {"type": kind, "context": context, "children_spec": [leaf]}]))


FACTORY = {"default_factory_module": "marking", "default_factory_name": "Kind", "dict_context": ["y"]}
TEXTS = {
    "size": replacing("Symbol(", f"{MARK} or Symbol("),
    "size in a string": replacing("Symbol(", f"Add({MARK!r}) + Symbol("),
    "guard": lambda program: program.update(guards_code=[f"{MARK} is None"]),
    "operator": replacing("torch.ops.aten.linear.default", "torch.os.mkdir"),
    "file operator": replacing("torch.ops.aten.linear.default", "torch.ops.aten.from_file.default"),
    "node name": lambda program: program["graph_module"]["graph"]["nodes"][0].update(name=f"{MARK}; y"),
    "argument name": signature_with(forward_arg_names=[f"x={MARK}"]),
    "weight name": lambda program: program["graph_module"]["signature"]["input_specs"][0]["parameter"].update(
        parameter_name=f'w" + str({MARK}) + "'
    ),
    "enum": results_in("builtins.dict", json.dumps([{"__enum__": True, "fqn": "marking:Kind", "name": "A"}])),
    "defaultdict": results_in("collections.defaultdict", FACTORY),
}


@pytest.mark.parametrize("place", TEXTS)
def test_text_that_torch_would_run_or_import_is_refused(place, monkeypatch):
    edited_program(TEXTS[place])
    Path("marking.py").write_text(MARK)
    monkeypatch.syspath_prepend(".")

    for arguments in (["freeze"], ["export-onnx"], ["init"], ["inspect", "--code"], ["diff", "model.pt2", "model.pt2"]):
        assert "add --trust" in refusal(2, *arguments)
    assert cli("inspect").exit_code in (0, 2)
    assert not Path("marker").exists()


def test_trust_loads_such_a_file():
    model = edited_program(
        lambda program: program.update(guards_code=["__import__('os').makedirs('marker', 511, 1) is None"])
    )

    assert cli("export-onnx", "--trust").exit_code == 0

    assert Path("marker").exists()
    assert_behaves_like(model, "model.onnx", [(X,)])


def test_pickled_example_inputs_are_left_unread_and_not_passed_on():
    model = nn.Linear(4, 2)
    path = save(model, "export", [X])
    write_archive(path, entries_of(path) | {"data/sample_inputs/model.pt": pickled(((Marker(),), {}))})

    report = freezecli.freeze(path)

    assert report.verification.status == "passed" and "--trust" in report.warnings[0]
    assert_behaves_like(model, report.output.path, [(X,)])
    assert not Path("marker").exists()


@pytest.mark.parametrize("layout", ["one weight", "torch 2.8"])
def test_pickled_weights_need_trust(layout):
    path = save(nn.Linear(4, 2), "export", [X])
    entries = entries_of(path)
    config = json.loads(entries[name := "data/weights/model_weights_config.json"])
    config["config"]["bias"]["use_pickle"] = True
    record = config["config"]["bias"]["path_name"] if layout == "one weight" else "model.pt"
    write_archive(path, entries | {name: json.dumps(config), f"data/weights/{record}": pickled(Marker())})

    assert "as a pickle of more than tensors" in refusal(2, "freeze")
    assert not Path("marker").exists()


class Ordinary(nn.Module):
    def forward(self, x, *, options):
        total = x[1:].reshape(-1, 2).sum(0) + options["bias"][x.shape[0] // 2 - 1] * (x.shape[0] / 3) ** 0.5
        return collections.defaultdict(list, total=total, kept=x[x > 0], size=max(x.shape[0], 3))


def test_ordinary_sizes_guards_and_containers_need_no_trust():
    x, options = torch.randn(6, 4), {"bias": torch.randn(9)}
    shapes = {"x": {0: torch.export.Dim.AUTO}, "options": {"bias": None}}
    torch.export.save(torch.export.export(Ordinary(), (x,), {"options": options}, dynamic_shapes=shapes), "model.pt2")

    assert freezecli.freeze("model.pt2").verification.status == "passed"


@pytest.mark.parametrize(
    "text",
    [
        "L['x'].__class__",
        "L['x'].numpy()",
        "L['x'].size().count(1)",
        "torch.os",
        "math.__loader__",
        "(lambda: 1)()",
        "[y for y in L['x']]",
        "max(L['x'], key=print)",
        "1 #",
        "L['a\"b']",
        "f'{1}'",
        "Symbol('a b')",
        "Symbol('s0').evalf",
        "Float('print(1)')",
        "sympify('1')",
        "exit",
    ],
)
def test_the_grammars_hold_nothing_but_arithmetic(text):
    assert not screening.is_guard(text)
    assert not screening.is_size(text)


@pytest.mark.parametrize("place", ["initializer", "attribute"])
@pytest.mark.parametrize("location", ["../secret.bin", "absolute", "link.bin"])
def test_onnx_weights_outside_the_folder(place, location):
    Path("secret.bin").write_bytes(bytes(16))
    Path("in").mkdir()
    Path("in/link.bin").symlink_to("../secret.bin")
    tensor = onnx.TensorProto(name="w", data_type=1, dims=[4], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(
        key="location", value=str(Path("secret.bin").absolute()) if location == "absolute" else location
    )
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> g (float[4] x) => (float[4] y) {y = Add(x, w)}'
    )
    if place == "initializer":
        model.graph.initializer.append(tensor)
    else:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    Path("in/model.onnx").write_bytes(model.SerializeToString())

    for arguments in (["inspect"], ["diff", "in/model.onnx"], ["export-onnx", "--functions", "a"]):
        assert "outside its folder" in refusal(2, *arguments, "in/model.onnx")


@pytest.mark.parametrize("kind", ["script", "export"])
def test_archives_past_the_limits(kind, monkeypatch):
    path = save(nn.Linear(4, 2), kind, [X])
    entries = entries_of(path)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "ARCHIVE_ENTRIES", 100)

    write_archive(path, entries | {"extra/zeros": bytes(4 << 20)}, zipfile.ZIP_DEFLATED)
    assert "unpacks to" in refusal(2, "freeze", path)
    write_archive(path, entries | {f"extra/{index}": b"" for index in range(100)})
    assert "the limit is 100" in refusal(2, "freeze", path)
    write_archive(path, entries)
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning):
        archive.writestr("model/byteorder", "little")
    assert "two of its entries have one name" in refusal(2, "freeze", path)
    write_archive(path, entries, zipfile.ZIP_DEFLATED)
    assert cli("freeze", path).exit_code == 0


def test_inputs_past_the_limits(monkeypatch):
    save(nn.Linear(4, 2), "export", [X], free={0: "batch"})
    numpy.savez_compressed("zeros.npz", input=numpy.zeros((1 << 18, 4), numpy.float32))
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1 << 20)

    assert "the limit is 2,147,483,648" in refusal(2, "freeze", "--input", "input:999999999999,4")
    assert "the limit is 64" in refusal(2, "freeze", "--input", "input:" + "1," * 64 + "1")
    assert "unpacks to" in refusal(2, "freeze", "--input-file", "zeros.npz")


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))


@pytest.mark.parametrize(
    "text", ["#" * (1 << 20) + "\n", "passes: " + "[" * 5000, ALIASES], ids=["bytes", "nesting", "aliases"]
)
def test_recipes_past_the_limits(text):
    Path("freezecli.yaml").write_text(text)

    message = refusal(2, "build")

    assert "freezecli.yaml:" in message and ("at most" in message or "The limits are" in message)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """The bytes of one small model in each format."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sound"))
        paths = [save(nn.Sequential(nn.Linear(4, 2)), kind, [X], free={0: "batch"}) for kind in ("trace", "export")]
        freezecli.export_onnx(paths[1])
        return [path.read_bytes() for path in [*paths, Path("model.onnx")]]


def read_or_refuse(path):
    """Without the guard that turns any exception into ours. torch's own TorchScript loader is not under test."""
    try:
        kind = detect_format(path)
        if kind == "torchscript":
            archive = Archive(path)
            return archive.declarations, archive.traced_inputs("forward")
        return kind == "exported" and exported_facts(path), load_source(path, kind, Recipe())
    except freezecli.FreezeError as error:
        assert error.hint
        return error


@settings(max_examples=300)
@given(st.data())
def test_damaged_bytes_give_only_our_errors(sound, data):
    content = bytearray(data.draw(st.sampled_from(sound)))
    # Half of the edits go to the directory at the archive's end.
    places = st.integers(0, len(content) - 1) | st.integers(max(len(content) - 1200, 0), len(content) - 1)
    for place, value in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), min_size=1, max_size=4)):
        content[place] = value
    Path("damaged").write_bytes(content[: data.draw(st.none() | places)])

    assert read_or_refuse(Path("damaged"))


def places_in(value):
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places_in(part) if isinstance(part, dict | list) else ()


@settings(max_examples=300)
@given(st.data())
def test_a_malformed_program_gives_only_our_errors(sound, data):
    entries = entries_of(io.BytesIO(sound[1]))
    record = data.draw(st.sampled_from([PROGRAM, PROGRAM, "data/weights/model_weights_config.json"]))
    document = json.loads(entries[record])
    owner, key = data.draw(st.sampled_from(list(places_in(document))))
    owner[key] = data.draw(st.sampled_from([None, -1, 10**30, 1.5, "", "x", "[1]", [], [None], {}, {"as_int": "x"}]))
    if data.draw(st.booleans()):
        del owner[key]
    write_archive("damaged", entries | {record: json.dumps(document)})

    assert read_or_refuse(Path("damaged"))
