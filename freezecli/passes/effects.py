"""What an operator does besides computing: what it writes to, and what its result may share memory with.

Schemas declare most of it. The tables hold what they leave out.
"""

import re
from collections.abc import Mapping
from typing import Any

from freezecli.base._torch import Schema

DROPOUTS = frozenset(
    f"aten::{name}{suffix}"
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    for suffix in ("", "_")
)
# These may hand back their argument, or a view of it, without declaring so.
UNDECLARED_VIEWS = DROPOUTS | {
    f"aten::{name}"
    for name in (
        *("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "cartesian_prod", "meshgrid", "einsum"),
        *("conj_physical", "sum_to_size", "to_dense", "type_as", "data", "dequantize", "diff", "lift"),
        *("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes", "_unsafe_view"),
    )
}
# These update their running statistics unless the named flag is false.
STATISTICS_FLAGS = {
    "aten::batch_norm": "training",
    "aten::native_batch_norm": "training",
    "aten::cudnn_batch_norm": "training",
    "aten::_batch_norm_impl_index": "training",
    "aten::instance_norm": "use_input_stats",
}
# For all others, the schema alone says what they write and show.
DEPEND_ON_ARGUMENTS = {*STATISTICS_FLAGS, "aten::einsum"}


def written_arguments(schema: Schema, arguments: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that a call changes. `arguments` holds plain values where they are known."""
    written = [each.name for each in schema.arguments if each.alias_info is not None and each.alias_info.is_write]
    flag = STATISTICS_FLAGS.get(schema.name)
    if flag and arguments.get(flag) is not False:
        written += [name for name in ("running_mean", "running_var") if arguments.get(name) is not None]
    return written


def aliased_arguments(schema: Schema, arguments: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that the result may share memory with."""
    if schema.name == "aten::einsum" and "," in str(arguments.get("equation")):
        return []
    if schema.name in UNDECLARED_VIEWS:
        return [each.name for each in schema.arguments if "Tensor" in str(each.type)][:1]
    return [each.name for each in schema.arguments if each.alias_info is not None]


def only_computes(schema: Schema) -> bool:
    """Whether no call of the operator, whatever its arguments, writes to one or returns a view of one."""
    is_undeclared = schema.name in UNDECLARED_VIEWS or schema.name in STATISTICS_FLAGS
    return not is_undeclared and all(each.alias_info is None for each in schema.arguments)


def is_idle_dropout(name: str, arguments: Mapping[str, Any]) -> bool:
    probability = arguments.get("p")
    return name in DROPOUTS and (arguments["train"] is False or (isinstance(probability, float) and probability == 0))


def is_uninitialised(name: str) -> bool:
    """Whether the operator returns whatever was in memory, which must not be saved as a constant."""
    return name.removeprefix("aten::").removeprefix("new_").startswith("empty")


def training_operator(name: str, arguments: Mapping[str, Any]) -> str | None:
    """How to describe a call that behaves as in training; None for any other."""
    if "dropout" in name and arguments.get("train") is True and arguments.get("p") != 0:
        return "dropout with train=True"
    if "batch_norm" in name and arguments.get("training") is True and arguments.get("running_mean") is not None:
        return "batch_norm with training=True"
    return None


def follows_training_mode(class_name: str) -> bool:
    """In these classes of torch's, such a call proves training mode. Elsewhere it may be the model's design."""
    return re.fullmatch(r"(Feature|Alpha)*Dropout(\dd)?|(Sync)?BatchNorm(\dd)?", class_name) is not None
