"""The error for a file that answers otherwise than its source."""

from freezecli.base.errors import VerificationError
from freezecli.base.names import module_label
from freezecli.passes.precision import advice_on_overflow
from freezecli.recipe.pass_table import PRECISION_PASS
from freezecli.report.data import Blame, OutputRecord

# As a multiple of what the tolerance allows.
ROUNDING_CAN_REACH = 10


def mismatch_error(worst: OutputRecord, blame: Blame, dtype: str | None = None) -> VerificationError:
    figures = worst.mismatch
    if figures is None:
        tolerance = f"rtol {worst.rtol:g}, atol {worst.atol:g}"
        figures = f"error {worst.error:.2e}, where the tolerance ({tolerance}) allows {worst.allowed:.2e}"
    place = blame.step
    if blame.module is not None:
        place += f", first in {module_label(blame.module)}"
    return VerificationError(
        f"result '{worst.name}' differs from the source in {worst.call}: {figures}",
        _advice(worst, blame, dtype),
        place=place,
    )


def _advice(worst: OutputRecord, blame: Blame, dtype: str | None) -> str:
    if blame.name == PRECISION_PASS and blame.overflow:
        return f"Its values overflow {dtype}. {advice_on_overflow(blame.module)}"
    if blame.name == PRECISION_PASS:
        return f"{dtype} rounds too coarsely there. Add --keep-float32 for it or, if that is acceptable, raise --atol."
    if blame.is_pass:
        return "Mend that pass or leave it out of the recipe's `passes`."
    if worst.severity < ROUNDING_CAN_REACH:
        return "Rounding alone can do that much in a deep model. If it is acceptable, raise --atol."
    return "Check that the inputs are realistic. If they are, this is a fault in freezecli: please report it."
