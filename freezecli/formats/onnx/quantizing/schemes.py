"""The forms that a layer can take, and a layer's numbers in one of them."""

import enum
from dataclasses import dataclass, field

from torch import Tensor

from freezecli.formats.onnx.quantizing.conditioning import Conditioning
from freezecli.formats.onnx.quantizing.layers import Kind, Layer
from freezecli.formats.onnx.quantizing.ranges import MIDDLE_CODE, Range
from freezecli.formats.onnx.quantizing.rounding import BLOCK, Grid

# In 8 bits, longer blocks lose little and run faster.
INT8_BLOCKS = (128, 64, BLOCK)


class Form(enum.StrEnum):
    """The values are as the report has them."""

    INT4 = "int4"
    INT8_BLOCKS = "int8 in blocks"
    STATIC = "int8-static"
    INT8 = "int8"
    WEIGHTS = "int8 weights, float32 arithmetic"
    FLOAT = "float32"

    @property
    def has_blocks(self) -> bool:
        return self in (Form.INT4, Form.INT8_BLOCKS)


LINEAR_LADDERS = {
    "int8": [Form.INT8, Form.WEIGHTS, Form.FLOAT],
    "int8-static": [Form.STATIC, Form.INT8, Form.WEIGHTS, Form.FLOAT],
    "int4": [Form.INT4, Form.INT8_BLOCKS, Form.WEIGHTS, Form.FLOAT],
}


@dataclass(frozen=True, eq=False)
class Intake:
    """What happens to a layer's input. Layers that read one input share it."""

    conditioning: Conditioning = field(default_factory=Conditioning)
    # For a static layer.
    range: Range | None = None
    # For one whose input is scaled row by row: the code that stands for 0.
    zero: int = MIDDLE_CODE


@dataclass(frozen=True)
class Scheme:
    """For experts, the codes and the grid's scales have a further axis in front."""

    form: Form
    grid: Grid
    codes: Tensor
    intake: Intake


def ladder(layer: Layer, mode: str, *, is_seen: bool) -> list[Form]:
    """The forms that a layer can take, from the narrowest. Integer convolutions are fast only with fixed ranges."""
    forms = [Form.WEIGHTS, Form.FLOAT]
    if layer.kind is Kind.LINEAR:
        needs_other_form = (mode == "int8-static" and not is_seen) or (mode == "int4" and layer.is_shared)
        forms = list(LINEAR_LADDERS["int8" if needs_other_form else mode])
    elif layer.kind is Kind.EXPERTS:
        forms = [Form.INT4, Form.INT8_BLOCKS, Form.FLOAT] if mode == "int4" else [Form.INT8_BLOCKS, Form.FLOAT]
        return forms[-2:-1] if layer.is_shared else forms
    elif layer.kind is Kind.CONVOLUTION and layer.watched and mode == "int8-static":
        forms.insert(0, Form.STATIC)
    # One reader in float32 would store a shared weight twice.
    return forms[:-1] if layer.is_shared else forms


def block_of(layer: Layer, form: Form) -> int:
    """onnxruntime's operator for experts has one size of block for both of its stacks."""
    if form is Form.INT4 or layer.kind is Kind.EXPERTS:
        return BLOCK
    return next((block for block in INT8_BLOCKS if not layer.width % block), BLOCK)


def stored_bytes(layer: Layer, form: Form) -> float:
    """About what its weight takes in the file."""
    if form is Form.FLOAT:
        return 4 * layer.size
    channels = layer.size / layer.width
    if not form.has_blocks:
        return layer.size + 4 * channels
    block = block_of(layer, form)
    blocks = channels * -(-layer.width // block)
    if form is Form.INT8_BLOCKS:
        return blocks * (block + 2)
    return blocks * (block / 2 + 2 + (0 if layer.kind is Kind.EXPERTS else 0.5))
