"""The dtypes by name, for code that runs without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
    name: str
    element_bytes: int
    # Its number in the schema of a .pt2.
    archive_code: int
    # What else a user may call it.
    aliases: tuple[str, ...] = ()
    # Whether --input can generate values of it.
    is_for_inputs: bool = True


DTYPES = (
    Dtype("float32", 4, archive_code=7, aliases=("float", "fp32")),
    Dtype("float64", 8, archive_code=8, aliases=("double",)),
    Dtype("float16", 2, archive_code=6, aliases=("half", "fp16")),
    Dtype("bfloat16", 2, archive_code=13, aliases=("bf16",)),
    Dtype("int64", 8, archive_code=5, aliases=("long",)),
    Dtype("int32", 4, archive_code=4, aliases=("int",)),
    Dtype("int16", 2, archive_code=3),
    Dtype("int8", 1, archive_code=2),
    Dtype("uint8", 1, archive_code=1),
    Dtype("bool", 1, archive_code=12),
    Dtype("complex64", 8, archive_code=10),
    Dtype("complex32", 4, archive_code=9, is_for_inputs=False),
    Dtype("complex128", 16, archive_code=11, is_for_inputs=False),
    Dtype("uint16", 2, archive_code=28, is_for_inputs=False),
    Dtype("uint32", 4, archive_code=34, is_for_inputs=False),
    Dtype("uint64", 8, archive_code=35, is_for_inputs=False),
    Dtype("float8_e4m3fn", 1, archive_code=29, is_for_inputs=False),
    Dtype("float8_e5m2", 1, archive_code=30, is_for_inputs=False),
    Dtype("float8_e4m3fnuz", 1, archive_code=31, is_for_inputs=False),
    Dtype("float8_e5m2fnuz", 1, archive_code=32, is_for_inputs=False),
    Dtype("float8_e8m0fnu", 1, archive_code=33, is_for_inputs=False),
)
INPUT_DTYPE_NAMES = tuple(dtype.name for dtype in DTYPES if dtype.is_for_inputs)
BY_ARCHIVE_CODE = {dtype.archive_code: dtype for dtype in DTYPES}


def canonical_name(spelling: str) -> str:
    """Turn `half`, `fp16` or `torch.float16` into `float16`. An unknown word is left for the caller to reject."""
    word = spelling.removeprefix("torch.")
    for dtype in DTYPES:
        if word in dtype.aliases:
            return dtype.name
    return word


def aliases_of(*names: str) -> list[str]:
    aliases = {dtype.name: dtype.aliases for dtype in DTYPES}
    found: list[str] = []
    for name in names:
        found += aliases[name]
    return found
