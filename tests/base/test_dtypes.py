import torch
from torch._export.serde.serialize import deserialize_scalar_type

from freezecli.base.dtypes import DTYPES, canonical_name
from freezecli.recipe.input_spec import parse_input_spec


def test_the_table_agrees_with_torch():
    for dtype in DTYPES:
        assert getattr(torch, dtype.name).itemsize == dtype.element_bytes
        assert deserialize_scalar_type(dtype.archive_code) is getattr(torch, dtype.name)


def test_an_input_takes_every_spelling():
    spellings = {"fp16": "float16", "torch.half": "float16", "bf16": "bfloat16", "float": "float32", "long": "int64"}
    for spelling, name in spellings.items():
        assert parse_input_spec(f"x:2:{spelling}").dtype == name
        assert canonical_name(spelling) == name
