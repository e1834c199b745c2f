"""The facts of a .pt2, read from its JSON alone: no torch is imported, and nothing in the file is evaluated."""

import ast
import collections
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

from freezecli.base.dtypes import BY_ARCHIVE_CODE
from freezecli.base.file_formats import Format
from freezecli.commands.inspect.facts import Attribute, Facts, Input
from freezecli.formats.exported.files.document import NO_MODULE, Document, Json, graphs_in, module_stack
from freezecli.report.data import Summary

WEIGHT_KINDS = {"parameter": "parameter", "buffer": "buffer", "tensor_constant": "constant"}
SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")


def exported_facts(path: Path) -> Facts:
    document = Document(path)
    program = document.read_program()
    with document.understood():
        module = program["graph_module"]
        nodes = [node for graph in graphs_in(module["graph"]) for node in graph["nodes"]]
        classes = {entry["fqn"]: "" for entry in module["module_call_graph"] if "@" not in entry["fqn"]}
        for stack in dict.fromkeys(node["metadata"].get("nn_module_stack") for node in nodes):
            if stack:
                classes.update({name: cls for name, cls in module_stack(stack).values() if name not in ("", NO_MODULE)})
        attributes = list(_attributes(module))
        operators = collections.Counter(_operator_name(node["target"]) for node in nodes)
        operators.pop("getitem", None)
        summary = Summary(operators, _parameter_count(attributes, document.payload("weights") or {}))
        return Facts(path, Format.EXPORTED, summary, {"forward": list(_inputs(module))}, classes, attributes)


def _operator_name(target: str) -> str:
    parts = target.split(".")
    if parts[:2] != ["torch", "ops"] or len(parts) < 5:
        return parts[-1]
    return parts[3] if parts[2] == "aten" else f"{parts[2]}::{parts[3]}"


def _attributes(module: Json) -> Iterator[Attribute]:
    for [(kind, spec)] in (each.items() for each in module["signature"]["input_specs"]):
        if kind in WEIGHT_KINDS:
            tensor = module["graph"]["tensor_values"][spec["arg"]["name"]]
            sizes = [int(size["as_int"]) for size in tensor["sizes"]]
            dtype, width = _dtype(tensor)
            count = math.prod(sizes)
            yield Attribute(str(spec[f"{kind}_name"]), WEIGHT_KINDS[kind], f"{dtype}{sizes}", count, count * width)


def _dtype(tensor: Json) -> tuple[str, int]:
    """The name of a tensor's dtype, and the size of one element."""
    dtype = BY_ARCHIVE_CODE.get(tensor["dtype"])
    if dtype is None:
        return f"dtype {tensor['dtype']}", 0
    return dtype.name, dtype.element_bytes


def _parameter_count(attributes: list[Attribute], stored: dict[str, Json]) -> int:
    """How many numbers the parameters hold. Tied ones are one view of one entry, and count once."""
    parameters = (each for each in attributes if each.kind == "parameter")
    return sum({json.dumps(stored.get(each.name, each.name)): each.elements for each in parameters}.values())


def _inputs(module: Json) -> Iterator[Input]:
    values: dict[str, Json | str | None] = {}  # a tensor's description, or the name of another type
    for [(kind, spec)] in (each.items() for each in module["signature"]["input_specs"]):
        if kind == "constant_input":
            [value_kind] = spec["value"]
            values[spec["name"]] = {"as_string": "str", "as_none": None}.get(value_kind, value_kind.removeprefix("as_"))
        elif kind == "user_input":
            [(value_kind, value)] = spec["arg"].items()
            name = None
            if isinstance(value, dict):
                name = value.get("name") or value.get("as_name")
            described = value_kind.rpartition("_")[2]
            if value_kind == "as_tensor":
                described = module["graph"]["tensor_values"][name]
            values[name or f"arg{len(values)}"] = described
    values = dict(zip(_authors_names(list(values), module), values.values(), strict=True))
    symbols = _symbol_names({name: value for name, value in values.items() if isinstance(value, dict)})
    for name, value in values.items():
        if isinstance(value, dict):
            sizes = (_size_text(size, symbols) for size in value["sizes"])
            value = f"{_dtype(value)[0]} of shape [{', '.join(sizes)}]"
        if value is not None and value != "none":
            yield Input(name, value)


def _authors_names(names: list[str], module: Json) -> list[str]:
    """Restore the names in `forward`. Placeholders are in lower case, and `input` and its like get a suffix."""
    signature = module["module_call_graph"][0]["signature"]
    groups = json.loads(signature["in_spec"])[1]["children_spec"]
    arguments = [argument for group in groups for argument in group["children_spec"]]
    position = 0
    for name, argument in zip(signature.get("forward_arg_names") or [], arguments, strict=False):
        if argument["type"] is None and name not in names:
            names[position] = str(name)
        position += _leaf_count(argument)
    return names


def _leaf_count(container: Json) -> int:
    return 1 if container["type"] is None else sum(map(_leaf_count, container["children_spec"]))


def _symbol_names(tensors: dict[str, Json]) -> dict[str, str]:
    """Name each symbol after the first axis that has it, as a job's report does."""
    sizes = [
        (f"{name.replace('.', '_')}_dim{axis}", size["as_expr"]["expr_str"])
        for name, tensor in tensors.items()
        for axis, size in enumerate(tensor["sizes"])
        if "as_expr" in size
    ]
    names: dict[str, str] = {}
    for label, text in sorted(sizes, key=lambda size: not SYMBOL.fullmatch(size[1])):
        for symbol in SYMBOL.findall(text):
            names.setdefault(symbol, label if SYMBOL.fullmatch(text) else f"{label}_unit")
    return names


def _size_text(size: Json, symbols: dict[str, str]) -> str:
    if "as_int" in size:
        return str(size["as_int"])
    return _formula(ast.parse(size["as_expr"]["expr_str"], mode="eval").body, symbols).replace("+ -", "- ")


def _formula(node: ast.expr, symbols: dict[str, str]) -> str:
    if not isinstance(node, ast.Call):
        return ast.unparse(node)
    function, parts = ast.unparse(node.func), [_formula(each, symbols) for each in node.args]
    if function in ("Symbol", "Integer"):
        return symbols.get(parts[0].strip("'"), parts[0])
    if function == "Mul":
        return "*".join(f"({part})" if " " in part else part for part in parts)
    return " + ".join(parts) if function == "Add" else f"{function}({', '.join(parts)})"
