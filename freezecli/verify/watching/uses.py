"""Watch one call, to learn how the model uses each input and how much work a call is."""

import collections
import enum
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from freezecli.base._torch import Interceptor, Operator, unoptimized
from freezecli.base.errors import is_out_of_memory
from freezecli.core.model import Runner, Sample
from freezecli.verify.preconditions.table import check_for
from freezecli.verify.rejection import Rejection, as_rejection
from freezecli.verify.watching.operands import Arguments, by_name, is_plain, is_view, name_of, tensors_in


class Use(enum.Enum):
    SELECTS = enum.auto()  # it decides where, as in `masked_fill`
    SCALES = enum.auto()  # it is a factor of another tensor
    BIASES = enum.auto()  # it is added to the scores of a softmax
    INDEXES = enum.auto()
    DATA = enum.auto()  # anything else that depends on its values


# After these, a mask is still a mask.
CARRIERS = frozenset(
    {
        "_to_copy",
        "clone",
        "copy",
        "cat",
        "stack",
        "repeat",
        "constant_pad_nd",
        "flip",
        "tril",
        "triu",
        "index",
        "gather",
    }
    | {"index_select", "eq", "ne", "logical_not", "logical_and", "logical_or", "bitwise_not", "bitwise_and"}
    | {"bitwise_or", "neg", "rsub"}
    | {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"}
)
ORDERINGS = frozenset({"gt", "ge", "lt", "le"})
ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
# Models count a mask's positions, check it, and make tensors of its shape.
NEUTRAL = frozenset({"sum", "cumsum", "all", "any", "_assert_tensor_metadata", "_local_scalar_dense"})
SELECTING_ARGUMENTS = frozenset({"condition", "mask"})
INDEX_ARGUMENTS = frozenset({"index", "indices"})
SOFTMAXES = frozenset({"_softmax", "_safe_softmax", "_log_softmax"})
# A factor from this size on turns zeros and ones into an additive mask.
HIDING_FACTOR = 1e4


@dataclass
class Uses:
    by_input: dict[str, set[Use]] = field(default_factory=lambda: collections.defaultdict(set))
    operator_calls: int = 0
    # The bytes of all the tensors that the call computed, and of the largest.
    work: int = 0
    largest: int = 0
    # A number that depends on the inputs leaves its tensor, and so may become a size or a count of turns.
    reads_numbers: bool = False
    # A truth value does, and so may end a loop.
    reads_truths: bool = False
    # A kernel reads as far as its operands say, without checking them.
    trusts_bounds: bool = False
    # False for onnxruntime, whose operators cannot be watched.
    is_known: bool = False


def observe_uses(runner: Runner, method: str, sample: Sample) -> Uses:
    """Watch a call. If it fails under the watcher, be it by the model's fault or ours, the worst is assumed."""
    watcher = UsesWatcher(sample)
    try:
        with unoptimized(), torch.random.fork_rng([]), watcher, as_rejection():
            runner.call(method, sample)
    except Rejection as rejection:
        if is_out_of_memory(rejection.error):
            raise rejection.error from rejection.error.__cause__
        watcher.uses.reads_numbers = watcher.uses.reads_truths = True  # the rest of the call might have
    return watcher.uses


@dataclass(frozen=True)
class _Origin:
    """How a tensor that depends on the inputs relates to them."""

    copy_of: frozenset[str] = frozenset()  # inputs that it holds in another form
    sum_with: frozenset[str] = frozenset()  # inputs that were added to it


class UsesWatcher(Interceptor):
    def __init__(self, sample: Sample) -> None:
        super().__init__()
        self.uses = Uses()
        self._origins = WeakIdKeyDictionary()
        for name, value in sample.items():
            if isinstance(value, Tensor):
                self._origins[value] = _Origin(frozenset([name]))

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        result = operator(*args, **kwargs)
        results = list(tensors_in(result))
        self._count(operator, results)
        arguments = by_name(operator, args, kwargs)
        origins = []
        for key, value in arguments.items():
            for operand in tensors_in(value):
                if operand in self._origins:
                    origins.append(self._follow(operator, key, operand, arguments))
        if not origins:
            return result
        name = name_of(operator)
        if name in ("_local_scalar_dense", "equal", "allclose") and isinstance(result, bool):
            self.uses.reads_truths = True
        elif name in ("_local_scalar_dense", "repeat_interleave", "bincount"):
            self.uses.reads_numbers = True
        merged = _Origin()
        for origin in origins:
            merged = _Origin(merged.copy_of | origin.copy_of, merged.sum_with | origin.sum_with)
        for tensor in results:
            self._origins[tensor] = merged
        return result

    def _count(self, operator: Operator, results: list[Tensor]) -> None:
        self.uses.operator_calls += 1
        self.uses.trusts_bounds |= check_for(operator) is not None
        if is_view(operator):
            return
        self.uses.is_known |= name_of(operator) not in ("_to_copy", "lift_fresh")
        size = sum(tensor.numel() * tensor.element_size() for tensor in results if is_plain(tensor))
        self.uses.work += size
        self.uses.largest = max(self.uses.largest, size)

    def _follow(self, operator: Operator, key: str, operand: Tensor, arguments: Arguments) -> _Origin:
        """Note what a call does with one operand, and return what its result keeps of it."""
        name = name_of(operator)
        origin = self._origins[operand]
        assert isinstance(origin, _Origin)
        if key in ("attn_mask", "attn_bias", "mask") and operand.is_floating_point():
            return self._note(origin.copy_of | origin.sum_with, Use.BIASES)
        if key in SELECTING_ARGUMENTS or (key in INDEX_ARGUMENTS and operand.dtype is torch.bool):
            return self._note(origin.copy_of, Use.SELECTS)
        if key in INDEX_ARGUMENTS:
            return self._note(origin.copy_of, Use.INDEXES)
        if is_view(operator) or name in CARRIERS or (name in ORDERINGS and not operand.is_floating_point()):
            return origin
        if name in ARITHMETIC:
            if key == "self":
                return self._arithmetic(name, origin, arguments.get("other"))
            return self._arithmetic(name, origin, arguments.get("self"))
        if name in SOFTMAXES:
            self._note(origin.sum_with, Use.BIASES)
        if name in NEUTRAL or name.endswith("_like") or name.startswith("new_"):
            return _Origin()
        if name == "masked_fill":
            return origin  # an additive mask is often made from the inverted mask itself
        return self._note(origin.copy_of, Use.DATA)

    def _arithmetic(self, name: str, origin: _Origin, other: Any) -> _Origin:
        if not isinstance(other, Tensor) or not other.dim():
            if name == "mul" and other is not None and abs(other) >= HIDING_FACTOR:
                return self._note(origin.copy_of, Use.SELECTS)
            return origin
        if name == "mul":
            return self._note(origin.copy_of, Use.SCALES)
        if name == "add":
            return _Origin(sum_with=origin.copy_of | origin.sum_with)
        return self._note(origin.copy_of, Use.DATA)

    def _note(self, inputs: frozenset[str], use: Use) -> _Origin:
        for name in inputs:
            self.uses.by_input[name].add(use)
        return _Origin()
