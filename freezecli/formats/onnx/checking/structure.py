"""Give operands the structure that their operator relies on and does not check: without it, kernels crash or guess."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A call's arguments by name. Each function here returns those to replace, or None if none can fit these shapes.
Arguments = dict[str, Any]
LONGEST_BOX = 12


def _lengths(arguments: Arguments) -> Arguments:
    steps = arguments["input"].shape[int(arguments["batch_first"])]
    return {"lengths": (arguments["lengths"] % max(steps, 1) + 1).sort(descending=True).values}


def _batch_sizes(arguments: Arguments) -> Arguments | None:
    """How many sequences are still running at each time: all at first, and at least one to the end."""
    rows, steps, hidden = len(arguments["data"]), len(arguments["batch_sizes"]), arguments.get("hx")
    if not steps:
        return None
    batch = (
        -(-rows // steps) if hidden is None else (hidden[0] if isinstance(hidden, list | tuple) else hidden).shape[1]
    )
    if not (batch and batch + steps - 1 <= rows <= batch * steps):
        return None
    spare = rows - steps - torch.arange(steps) * (batch - 1)
    return {"batch_sizes": 1 + spare.clamp(0, batch - 1)}


def _group_ends(arguments: Arguments) -> Arguments | None:
    rows, ends = next(iter(arguments.values())).shape[0], arguments["offs"]
    if ends is None:
        return {}
    ends = (ends % (rows + 1)).sort().values
    return {"offs": torch.cat([ends[:-1], ends.new_tensor([rows])])}


def _far_from_singular(name: str, *, needs_pivots: bool) -> Callable[[Arguments], Arguments]:
    def adjust(arguments: Arguments) -> Arguments:
        key = name if name in arguments else "self"
        matrix = arguments[key]
        if not matrix.numel():
            return {}
        weight = 2 * matrix.shape[-1] * (float(matrix.abs().nan_to_num(0, 0, 0).max()) or 1)
        return {key: matrix + weight * torch.eye(*matrix.shape[-2:]).roll(int(needs_pivots), 0)}

    return adjust


def _grid(arguments: Arguments) -> Arguments:
    zero_point = arguments["zero_point"]
    scale = arguments["scale"].abs().nan_to_num(1, 1, 1).clamp(1e-3, 10)
    return {"scale": scale, "zero_point": zero_point * (zero_point.dtype is not torch.int32)}


def _corners(values: Tensor) -> Tensor:
    first = values[:, :2].nan_to_num(0, 0, 0) % LONGEST_BOX - 1
    return torch.cat([first, first + values[:, 2:].nan_to_num(0, 0, 0) % LONGEST_BOX], 1)


def _regions(arguments: Arguments) -> Arguments:
    regions, images = arguments["rois"], len(arguments["input"])
    owners = torch.arange(len(regions))[:, None] % max(images, 1)
    return {"rois": torch.cat([owners, _corners(regions[:, 1:]) / arguments["spatial_scale"]], 1)}


# By a pattern for the operator's whole name. The first that matches applies.
RULES: dict[str, Callable[[Arguments], Arguments | None]] = {
    r"aten::_pack_padded_sequence": _lengths,
    r"aten::_grouped_mm|transformers::grouped_mm_fallback": _group_ends,
    r"aten::(linalg_solve_triangular|triangular_solve)": _far_from_singular("A", needs_pivots=False),
    r"aten::(linalg_)?cholesky(_ex|_inverse|_solve)?": _far_from_singular("input2", needs_pivots=False),
    r"aten::linalg_lu_solve": _far_from_singular("LU", needs_pivots=False),
    r"aten::lu_solve": _far_from_singular("LU_data", needs_pivots=False),
    r"aten::_?(linalg_)?(inv|inverse|solve|det|s?logdet|lu|lu_factor|lu_with_info|matrix_power|cond)(_ex)?": (
        _far_from_singular("A", needs_pivots=True)
    ),
    r"freezecli::(de)?quantize": _grid,
    r"torchvision::deform_conv2d": lambda arguments: {"offset": arguments["offset"].nan_to_num(0, 0, 0).fmod(3)},
    r"torchvision::nms": lambda arguments: {"dets": _corners(arguments["dets"])},
    r"torchvision::roi_(align|pool)": _regions,
}


def structured(operator: str, arguments: Arguments) -> Arguments | None:
    if "batch_sizes" in arguments:
        return _batch_sizes(arguments)
    return next((rule(arguments) for pattern, rule in RULES.items() if re.fullmatch(pattern, operator)), {})


def is_safe_to_probe(operator: str) -> bool:
    """Another library's kernel may not survive operands that make no sense to it."""
    is_torchs = "::" not in operator or operator.startswith(("aten::", "prims::"))
    return is_torchs or any(re.fullmatch(each, operator) for each in RULES)
