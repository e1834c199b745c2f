"""The text of an --input option: `ids:batch=2,length=9:int64`, `x:1x3` or `sr=16000`."""

import re
from dataclasses import dataclass

from freezecli.base import limits
from freezecli.base.dtypes import INPUT_DTYPE_NAMES, canonical_name
from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean

FORMS = "Write NAME:SIZES[:DTYPE], as in ids:batch=2,length=9:int64, or NAME=VALUE for a scalar."
AXIS = re.compile(r"(?:(?P<name>[^\W\d]\w*)\s*=\s*)?(?P<size>[0-9]{1,12})")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    sizes: tuple[int, ...]
    free_axes: dict[int, str]
    dtype: str | None


@dataclass(frozen=True)
class ScalarSpec:
    name: str
    text: str  # the model's signature decides its type


def parse_input_spec(text: str) -> TensorSpec | ScalarSpec:
    parts = re.fullmatch(r"\s*([^\s:=]+)\s*([:=])(.*)", text)
    if not parts:
        raise UsageError(f"input '{text}' does not start with the input's name", FORMS)
    name, separator, rest = parts.groups()
    if separator == "=":
        return ScalarSpec(name, rest.strip())
    shape, _, dtype = rest.partition(":")
    sizes, free_axes = [], {}
    for position, word in enumerate(_axis_words(shape)):
        axis = AXIS.fullmatch(word)
        if not axis:
            raise UsageError(f"input '{text}': '{word}' is neither a size nor NAME=SIZE", FORMS)
        sizes.append(int(axis["size"]))
        if axis["name"]:
            free_axes[position] = axis["name"]
    if len(sizes) > limits.INPUT_AXES:
        raise UsageError(f"input '{name}' has {len(sizes)} axes; the limit is {limits.INPUT_AXES}", FORMS)
    return TensorSpec(name, tuple(sizes), free_axes, _dtype(dtype.strip(), text))


def _axis_words(shape: str) -> list[str]:
    shape = shape.strip()
    if shape[:1] + shape[-1:] in ("[]", "()"):
        shape = shape[1:-1].strip().removesuffix(",")
    if not shape:
        return []
    separator = "x" if re.fullmatch(r"\d+(\s*x\s*\d+)+", shape) else ","
    return [word.strip() for word in shape.split(separator)]


def _dtype(word: str, text: str) -> str | None:
    word = canonical_name(word)
    if word and word not in INPUT_DTYPE_NAMES:
        hint = f"{did_you_mean(word, INPUT_DTYPE_NAMES)}The dtypes are {', '.join(INPUT_DTYPE_NAMES)}."
        raise UsageError(f"input '{text}' has the unknown dtype '{word}'", hint)
    return word or None
