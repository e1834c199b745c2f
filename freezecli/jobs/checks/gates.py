"""The recipe's conditions on an output."""

import fnmatch
import re
from collections.abc import Callable

import torch

from freezecli.base.errors import VerificationError
from freezecli.base.names import listing
from freezecli.recipe.schema import Gates
from freezecli.report.data import Summary, Verification


def check_output(gates: Gates, output: Summary, warn: Callable[[str], None]) -> None:
    if gates.max_size is not None and output.bytes > gates.max_size:
        raise VerificationError(
            f"gate max_size failed: the output has {output.bytes:,} bytes, and the limit is {int(gates.max_size):,}",
            "Try `dtype: float16`, or raise the limit.",
        )
    for pattern in gates.forbid_operators:
        found = [name for name in output.operators if fnmatch.fnmatchcase(_plain(name), _plain(pattern))]
        if found:
            operators = listing([f"{name} ({output.operators[name]})" for name in found])
            raise VerificationError(
                f"gate forbid_operators failed: the output has {operators}",
                "`freezecli inspect --code` shows where. Replace them in the model or in a pass of your own.",
            )
        if not re.search(r"[*?\[]", pattern) and not _is_operator(pattern):
            warn(f"gate forbid_operators: neither torch nor ONNX has an operator '{pattern}'")


def check_verified(gates: Gates, verification: Verification) -> None:
    if gates.require_verification and verification.status != "passed":
        raise VerificationError(
            "gate require_verification failed: the output was not verified", f"That is because {verification.reason}"
        )


def _bare(name: str) -> str:
    """`relu_` for `aten::relu_` and `torch.ops.aten.relu_.default`."""
    return re.sub(r"^(\w+::|(torch\.ops\.)?(aten|prim)\.)", "", name).partition(".")[0]


def _plain(name: str) -> str:
    """One name for an operator, its in-place form and its namesake in ONNX."""
    return _bare(name).strip("_").lower()


def _is_operator(name: str) -> bool:
    import onnx

    if _plain(name) in {_plain(schema.name) for schema in onnx.defs.get_all_schemas()} | {"cond", "while_loop"}:
        return True
    namespaces = ["aten", "prim", *re.findall(r"^(\w+)::", name)]
    return any(hasattr(getattr(torch.ops, namespace), _bare(name)) for namespace in namespaces)
