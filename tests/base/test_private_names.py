"""Every private name of torch's that a `_torch.py` file uses exists, so that a new release fails here first."""

import ast
import importlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "freezecli"
SHIMS = sorted(PACKAGE.rglob("_torch.py"))


@pytest.mark.parametrize("path", SHIMS, ids=lambda path: path.parent.name)
def test_the_names_exist(path):
    names = vars(importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)))
    dotted = [ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
    used = [name for name in dotted if re.fullmatch(r"[\w.]+", name) and name.partition(".")[0] in names]

    assert used
    for name in used:
        eval(name, names)


def test_no_other_file_uses_one():
    private = re.compile(r"(?<![\w.])torch(\.\w+)*\._[A-Za-z]|from torch[\w.]* import .*\b_\w")
    files = [path for path in PACKAGE.rglob("*.py") if path not in SHIMS]

    assert [path.name for path in files if private.search(path.read_text().replace('"torch.jit._pickle"', ""))] == []
