"""The names of the operators that have a way to ONNX."""

from freezecli.formats.exported.graph.quantized import DECOMPOSED, FAKE, OBSERVING
from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.operators.table import TABLES

INTERNAL = ("freezecli::", "prims::", "internal::", "_operator::", "math::")


def supported_operators() -> dict[str, list[str]]:
    """By the first way that each has: "own", "library" or "decomposed". Those of `aten` have no prefix."""
    library = _torch.library_for(_torch.LIBRARY_OPSET)
    ways = {
        "own": {name.partition(".")[0] for table in TABLES.values() for name in table}
        | FAKE
        | DECOMPOSED
        | {OBSERVING},
        "library": library.implemented_names(),
        "decomposed": library.decomposed_names(),
    }
    listed: dict[str, list[str]] = {}
    seen: set[str] = set()
    for way, names in ways.items():
        public = {name.removeprefix("aten::") for name in names if not name.startswith(INTERNAL)}
        listed[way] = sorted(name for name in public - seen if "backward" not in name)
        seen |= public
    return listed
