"""The recipe's conditions on an output."""

import fnmatch
import re

import torch

from freezecli.base.errors import VerificationError
from freezecli.base.names import listing
from freezecli.core.findings import Finding
from freezecli.jobs.checks.staged import Staged
from freezecli.report.verdict import verdict_of


def check_max_size(staged: Staged) -> Finding:
    limit = staged.job.recipe.gates.max_size
    assert limit is not None
    if staged.total_bytes <= limit:
        return Finding.passed()
    message = f"gate max_size failed: the output has {staged.total_bytes:,} bytes, and the limit is {int(limit):,}"
    return Finding.failed(VerificationError(message, "Try `dtype: float16`, or raise the limit."))


def check_forbid_operators(staged: Staged) -> Finding:
    counts = staged.written.summary.operators
    for pattern in staged.job.recipe.gates.forbid_operators:
        found = [name for name in counts if fnmatch.fnmatchcase(_plain(name), _plain(pattern))]
        if found:
            operators = listing([f"{name} ({counts[name]})" for name in found])
            hint = "`freezecli inspect --code` shows where. Replace them in the model or in a pass of your own."
            return Finding.failed(VerificationError(f"gate forbid_operators failed: the output has {operators}", hint))
        is_glob = re.search(r"[*?\[]", pattern)
        if not is_glob and not _is_operator(pattern):
            staged.report.warn(f"gate forbid_operators: neither torch nor ONNX has an operator '{pattern}'")
    return Finding.passed()


def check_require_verification(staged: Staged) -> Finding:
    verdict, reason = verdict_of(staged.report.verification.checks)
    if verdict == "passed":
        return Finding.passed()
    message = "gate require_verification failed: the output was not verified"
    return Finding.failed(VerificationError(message, f"That is because {reason}"))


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
