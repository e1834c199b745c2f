"""Capture a tower for any number of pictures or sounds of any sizes.

transformers goes through pictures in Python: it makes a list with an item for each, and loops over a grid's rows. That
would fix their number. While a part is captured, such a list has one item for all, and attention that would run on each
item runs once, under a mask. The file is still compared with the unchanged model.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from freezecli.formats.python.capture import export_module
from freezecli.formats.python.hub import patching
from freezecli.formats.python.hub.multimodal import grids
from freezecli.formats.python.recording.known_values import values_known

HEADS_AND_TOKENS = 4  # the rank of attention's operands


def export_by_name(module: nn.Module, _: tuple[Any, ...], inputs: dict[str, Any], shapes: Any) -> ExportedProgram:
    """Without transformers' exporter, which would turn what follows from a grid into further inputs."""
    forward = module.forward

    def by_name(**given: Any) -> Any:
        return forward(**given)

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in inputs]
    by_name.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.forward = by_name
    with torch.no_grad():
        return export_module(module, (), inputs, shapes)


def export_tower(module: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any], shapes: Any) -> ExportedProgram:
    forward = module.forward

    def in_one_piece(**given: Tensor) -> Any:
        recorded = type(next(iter(given.values())))
        with _without_loops(module), _lengths_kept_whole(recorded), _InOnePiece():
            return forward(**given)

    module.forward = in_one_piece
    return export_by_name(module, args, inputs, shapes)


def export_knowing_sizes(
    module: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any], shapes: Any
) -> ExportedProgram:
    """The code may ask about the sizes that it reads from masks and tables. The file checks the example's answers."""
    forward = module.forward
    examples = {name: value for name, value in inputs.items() if not value.is_floating_point()}

    def knowing(**given: Tensor) -> Any:
        with values_known((given[name], values) for name, values in examples.items()):
            return forward(**given)

    module.forward = knowing
    return export_tower(module, args, inputs, shapes)


@contextlib.contextmanager
def _without_loops(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as patched:
        for code in patching.code_of(model):
            for name, function in grids.REPLACEMENTS.items():
                if getattr(getattr(code, name, None), "__module__", None) == grids.ORIGINALS:
                    patched.enter_context(mock.patch.object(code, name, function))
            if hasattr(code, "get_audio_cu_seqlens"):
                ends = functools.partial(_ends_of_windows, code._get_feat_extract_output_lengths)
                patched.enter_context(mock.patch.object(code, "get_audio_cu_seqlens", ends))
        yield


def _ends_of_windows(
    count_features: Callable[[Tensor, int], Tensor],
    chunk_lengths: Tensor,
    feature_lens: Tensor,
    n_window_infer: int,
    n_window: int,
    kwargs: Any = None,
) -> Tensor:
    """Each sound is cut into windows of a few chunks. Here all get as many windows, of which the last are empty."""
    lengths = count_features(feature_lens, n_window)
    window = count_features(chunk_lengths, n_window).amax() * (n_window_infer // (2 * n_window))
    numbers = torch.arange(chunk_lengths.shape[0], device=lengths.device) + 1
    ends = (lengths.cumsum(0) - lengths)[:, None] + torch.minimum(numbers * window, lengths[:, None])
    return nn.functional.pad(ends.flatten(), (1, 0)).int()


@dataclass(frozen=True)
class _Lengths:
    """What `tolist` gives for a tensor of free length. Anything but splitting by it fixes that length."""

    tensor: Tensor

    def __iter__(self) -> Iterator[float]:
        return (self.tensor[number].item() for number in range(self.tensor.shape[0]))


def _lengths_kept_whole(recorded: type[Tensor]) -> contextlib.AbstractContextManager[object]:
    """The class of the tensors that are being recorded has a `tolist` of its own, which no mode sees."""
    to_list = recorded.tolist

    def whole_if_free(tensor: Tensor) -> object:
        if tensor.dim() == 1 and _has_free_rows(tensor):
            return _Lengths(tensor)
        if tensor.dim() == 1 and tensor.dtype is torch.bool:
            return list(map(bool, to_list(tensor)))  # torch's own truth values cannot be compared with Python's
        return to_list(tensor)

    return mock.patch.object(recorded, "tolist", whole_if_free)


class _InOnePiece(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # Of the pieces that the next attention was to run on.
        self._lengths: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.split, Tensor.split) and isinstance(args[1], _Lengths):
            if args[0].dim() == HEADS_AND_TOKENS and kwargs.get("dim") == 2:
                self._lengths = args[1].tensor
            return (args[0],)
        if func is nn.functional.scaled_dot_product_attention and self._lengths is not None:
            pieces = grids.owners(self._lengths, args[0].shape[2])
            self._lengths = None
            return func(*args, **kwargs | {"attn_mask": pieces[:, None] == pieces})
        if func in (Tensor.__len__, Tensor.unbind) and _has_free_rows(args[0]):
            if func is Tensor.__len__:
                return 1  # `list` asks before it iterates
            if args[1:] == (0,) and args[0].dim() > 2:
                return (args[0].flatten(0, 1),)
        return func(*args, **kwargs)


def _has_free_rows(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and not isinstance(tensor.shape[0], int)
