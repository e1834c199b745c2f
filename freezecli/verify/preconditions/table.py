"""The kernels that have a precondition, with how to check it and how to make it hold."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from freezecli.base._torch import Operator
from freezecli.verify.preconditions import checks, repairs
from freezecli.verify.watching.operands import Arguments


@dataclass(frozen=True)
class Precondition:
    # A pattern for the whole name, with the library: another's operator of that name may take other arguments.
    operators: str
    # For a probe of the whole model, which is stopped if this raises. It gets the most bytes that a kernel may take.
    check: Callable[[Arguments, int], None] | None = None
    # For a probe of one operator. Returns the arguments to replace, or None if no values can fit their shapes.
    repair: Callable[[Arguments], Arguments | None] | None = None


# The first row that matches applies.
PRECONDITIONS = (
    Precondition(r"aten::segment_reduce", check=checks.segments),
    Precondition(r"aten::_ctc_loss", check=checks.labels),
    Precondition(r"aten::_pack_padded_sequence", repair=repairs.lengths),
    Precondition(r"aten::_grouped_mm|transformers::grouped_mm_fallback", repair=repairs.group_ends),
    Precondition(r"aten::(linalg_solve_triangular|triangular_solve)", repair=repairs.far_from_singular("A")),
    Precondition(r"aten::(linalg_)?cholesky(_ex|_inverse|_solve)?", repair=repairs.far_from_singular("input2")),
    Precondition(r"aten::linalg_lu_solve", repair=repairs.far_from_singular("LU")),
    Precondition(r"aten::lu_solve", repair=repairs.far_from_singular("LU_data")),
    Precondition(
        r"aten::_?(linalg_)?(inv|inverse|solve|det|s?logdet|lu|lu_factor|lu_with_info|matrix_power|cond)(_ex)?",
        repair=repairs.far_from_singular("A", needs_pivots=True),
    ),
    Precondition(r"freezecli::(de)?quantize", repair=repairs.quantization_grid),
    Precondition(r"torchvision::deform_conv2d", check=checks.offsets, repair=repairs.offsets),
    Precondition(r"torchvision::nms", repair=repairs.boxes),
    Precondition(r"torchvision::roi_align", check=checks.sampled_regions, repair=repairs.regions),
    Precondition(r"torchvision::roi_pool", check=checks.regions, repair=repairs.regions),
    Precondition(r"torchvision::ps_roi_align", check=checks.sampled_regions),
    Precondition(r"torchvision::ps_roi_pool", check=checks.regions),
)
NO_PRECONDITION = Precondition("")


@functools.cache
def precondition_of(operator_name: str) -> Precondition:
    for precondition in PRECONDITIONS:
        if re.fullmatch(precondition.operators, operator_name):
            return precondition
    return NO_PRECONDITION


@functools.cache
def check_for(operator: Operator) -> Callable[[Arguments, int], None] | None:
    """The check that an operator's kernel leaves out, if there is one."""
    name_without_overload = str(operator.name()).partition(".")[0]
    return precondition_of(name_without_overload).check


def repaired(operator_name: str, arguments: Arguments) -> Arguments | None:
    """The arguments to replace so that the kernel can run, or None if no values can fit their shapes."""
    if "batch_sizes" in arguments:
        # Every operator on packed sequences, under whichever name.
        return repairs.batch_sizes(arguments)
    repair = precondition_of(operator_name).repair
    if repair is None:
        return {}
    return repair(arguments)


def is_safe_to_probe(operator_name: str) -> bool:
    """Whether the kernel survives made-up operands. Another library's is trusted to only once they are repaired."""
    is_torchs = "::" not in operator_name or operator_name.startswith(("aten::", "prims::"))
    return is_torchs or precondition_of(operator_name).repair is not None
