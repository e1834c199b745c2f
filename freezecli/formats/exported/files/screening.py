"""Find text in a .pt2 that torch would run as code, or import.

torch hands sizes to sympy's `eval`, executes guards, pastes names into generated Python, and imports the modules that
container types name. Each such text must fit a narrow grammar that can only name, count and compare.
"""

import ast
import json
import keyword
import re
from collections.abc import Callable, Iterator
from typing import Any

from freezecli.formats.exported.files.document import Json, containers_in, graphs_in, objects_in, signatures_in

SIZE_FUNCTIONS = frozenset(
    """Integer Rational Add Mul Pow Max Min Abs floor ceiling And Or Not Equality Unequality Eq Ne GreaterThan LessThan
    StrictGreaterThan StrictLessThan Piecewise ExprCondPair FloorDiv ModularIndexing Where PythonMod Mod CleanDiv
    CeilToInt FloorToInt CeilDiv LShift RShift PowByNatural FloatPow FloatTrueDiv IntTrueDiv TruncToFloat TruncToInt
    RoundToInt RoundDecimal ToFloat Identity IsNonOverlappingAndDenseIndicator""".split()  # noqa: SIM905
)
SIZE_FUNCTION_FAMILIES = re.compile(r"OpaqueUnaryFn_[a-z0-9]+|BitwiseFn_bitwise_(and|or|xor)")
SIZE_CONSTANTS = re.compile(r"true|false|oo|int_oo|nan|z?[suf]\d+|zuf\d+")
GUARD_FUNCTIONS = re.compile(
    r"max|min|abs|round|int|float|bool|len|pow|math\.[a-z]\w*|torch\._?sym_[a-z0-9]+"
    r"|IsNonOverlappingAndDenseIndicator|cast_symbool_to_symint_guardless"
)
GUARD_METHODS = {"size", "stride", "storage_offset", "dim", "numel", "item"}
OPERATORS = re.compile(
    r"torch\.ops\.(?!aten\.(from_file|save)\b)\w+\.(?!__\w+__$)\w+(\.(?!__)\w+)?"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[gl][et]|eq|ne|(and|or|not)_|xor|[lr]shift)"
    r"|math\.(ceil|floor|trunc)|builtins\.round|torch\._?sym_[a-z]+"
    r"|torch\._functorch\.predispatch\.[a-z_]+"
)
PROVENANCE = re.compile(r"torch\.(nn\.modules\.\w+\.|nn\.functional\.|_C\._nn\.|ops\.\w+\.\w+\.)?\w+|(?!torch)[\w.]*")
# Text that can be pasted between either kind of quotes.
QUOTABLE = re.compile(r"""[^'"\\\x00-\x1f]*""")
OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List)
# The keys under which a graph keeps the names of its values.
NAME_KEYS = ("name", "as_name")


def findings(program: Json) -> Iterator[str]:
    """Each completes the sentence "The file holds ..."."""
    module = program["graph_module"]
    sizes: set[str] = set()
    for graph in graphs_in(module["graph"]):
        yield from _in_graph(graph)
    for each in objects_in(module):
        if "expr_str" in each:
            sizes.add(each["expr_str"])
    yield from (f"a size that is not arithmetic, {text!r:.80}" for text in sorted(sizes) if not is_size(text))
    for text in program.get("guards_code", ()):
        if not is_guard(text):
            yield f"a guard that is not a comparison of sizes, {text!r:.80}"
    for each in objects_in([module["signature"], module["graph"]["inputs"]]):
        for key, text in each.items():
            if isinstance(text, str) and not (_is_name(text) if key in NAME_KEYS else QUOTABLE.fullmatch(text)):
                yield _pasted(text)
    for signature in signatures_in(program):
        yield from (_pasted(name) for name in signature.get("forward_arg_names") or () if not _is_name(name))
        for container in containers_in(signature):
            yield from _in_container(container)
    for keywords in _keyword_arguments(program):
        yield from (_pasted(name) for name in keywords if not _is_name(name))


def drop_unusual_provenance(program: Json) -> None:
    """torch looks up the functions that a node was traced from. Nothing needs them."""
    for graph in graphs_in(program["graph_module"]["graph"]):
        for metadata in (node["metadata"] for node in graph["nodes"]):
            origins = (entry.partition(",")[2] for entry in metadata.get("source_fn_stack", "").split(";"))
            if not all(map(PROVENANCE.fullmatch, origins)):
                del metadata["source_fn_stack"]


def _pasted(text: object) -> str:
    return f"a name that torch would paste into Python code, {text!r:.80}"


def _is_name(text: object) -> bool:
    return isinstance(text, str) and (not text or (text.isidentifier() and not keyword.iskeyword(text)))


def operators_in(graph: Json) -> list[str]:
    """Those that are called, and those that are handed to a call."""
    operators = {node["target"] for node in graph["nodes"]}
    for argument in (
        each["arg"] for node in graph["nodes"] for each in node["inputs"] if "as_graph" not in each["arg"]
    ):
        operators.update(each["as_operator"] for each in objects_in(argument) if "as_operator" in each)
    return sorted(operators)


def _in_graph(graph: Json) -> Iterator[str]:
    names = {name for key, values in graph.items() if key.endswith("_values") for name in values}
    for node in graph["nodes"]:
        names.add(node.get("name") or "")
        for argument in node["inputs"]:
            # An operator's schema may call an argument `from`.
            names.add("" if keyword.iskeyword(argument["name"]) else argument["name"])
            if body := argument["arg"].get("as_graph"):
                names.add(body["name"])
    yield from (_pasted(name) for name in sorted(names) if not _is_name(name))
    yield from (f"a call of {name!r:.80}" for name in operators_in(graph) if not OPERATORS.fullmatch(name))


def _in_container(container: Json) -> Iterator[str]:
    context = container["context"]
    if isinstance(context, str):
        try:
            context = json.loads(context)
        except ValueError:
            return
    for each in objects_in(context):
        if "__enum__" in each:
            yield f"an enum that torch would import, {each.get('fqn')!r:.80}"
        if each.get("default_factory_module", "builtins") != "builtins":
            yield f"a defaultdict whose factory torch would import from {each['default_factory_module']!r:.80}"
        elif each.get("default_factory_name", "list") not in ("list", "dict", "set", "tuple", "int", "float", "str"):
            yield f"a defaultdict that calls {each['default_factory_name']!r:.80}"


def _keyword_arguments(program: Json) -> Iterator[list[Any]]:
    for signature in signatures_in(program)[:1]:
        for group in json.loads(signature["in_spec"])[1]["children_spec"][1:]:
            yield json.loads(group["context"]) or []


def is_size(text: str) -> bool:
    return _fits(text, _is_size_expression)


def is_guard(text: str) -> bool:
    return _fits(text, _is_guard_expression)


def _fits(text: str, accepts: Callable[[ast.expr], bool]) -> bool:
    if not text.isprintable() or any(character in text for character in '#"\\'):
        return False
    try:
        return accepts(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _operands(node: ast.expr) -> list[ast.expr]:
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def _is_number(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float | None)


def _is_size_expression(node: ast.expr) -> bool:
    if isinstance(node, OPERATIONS):
        return all(map(_is_size_expression, _operands(node)))
    if not isinstance(node, ast.Call):
        return _is_number(node) or (isinstance(node, ast.Name) and bool(SIZE_CONSTANTS.fullmatch(node.id)))
    if not isinstance(node.func, ast.Name) or not all(each.arg and _is_number(each.value) for each in node.keywords):
        return False
    if node.func.id in ("Symbol", "Float"):
        # Anywhere else, sympy would parse a string in its turn.
        pattern = r"'\w+'" if node.func.id == "Symbol" else r"'[-+]?([\d.]+(e[-+]?\d+)?|inf|nan)'"
        return len(node.args) == 1 and bool(re.fullmatch(pattern, ast.unparse(node.args[0])))
    is_known = node.func.id in SIZE_FUNCTIONS or SIZE_FUNCTION_FAMILIES.fullmatch(node.func.id)
    return bool(is_known) and all(map(_is_size_expression, node.args))


def _is_guard_expression(node: ast.expr) -> bool:
    if isinstance(node, OPERATIONS):
        return all(map(_is_guard_expression, _operands(node)))
    if isinstance(node, ast.Call) and GUARD_FUNCTIONS.fullmatch(ast.unparse(node.func)):
        return not node.keywords and all(map(_is_guard_expression, node.args))
    return _is_number(node) or ast.unparse(node) in ("inf", "math.inf", "math.nan") or _is_input(node)


def _is_input(node: ast.expr) -> bool:
    """Such as `L['batch'].image.size()[0]`."""
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return is_plain_key(key) and _is_input(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        is_getter = node.func.attr in GUARD_METHODS and not node.keywords and all(map(_is_number, node.args))
        return is_getter and _is_input(node.func.value)
    if isinstance(node, ast.Attribute):
        return not node.attr.startswith("_") and _is_input(node.value)
    return isinstance(node, ast.Name) and node.id == "L"


def is_plain_key(key: object) -> bool:
    """Whether torch can write this dictionary key into a guard and its message."""
    return isinstance(key, int) or (isinstance(key, str) and bool(QUOTABLE.fullmatch(key)) and "[" not in key)
