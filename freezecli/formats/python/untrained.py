"""Find the weights that are as random as the constructor made them."""

import contextlib
import random
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.optim.optimizer import register_optimizer_step_post_hook

from freezecli.base._torch import Interceptor, Operator, pytree, schema_of
from freezecli.base.errors import UsageError
from freezecli.base.names import listing
from freezecli.formats.python.variables import are_equal

OVERWRITING = {"aten::copy_", "aten::fill_", "aten::zero_"}
# The memory that holds random numbers: all of it (None), or the bytes that a mask marks. It outlasts a job, as an
# imported module's tensors do.
_DRAWN: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor | None] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators of torch, numpy and Python, and put them back on leaving."""
    numpy_state = numpy.random.get_state()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            numpy.random.seed(seed)
            random.seed(seed)
            yield
    finally:
        numpy.random.set_state(numpy_state)
        random.setstate(python_state)


class Draws(Interceptor):
    """Follows random numbers through memory, until something else is written over them or they are trained."""

    has_trained = False

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with self, register_optimizer_step_post_hook(self._after_step):
            yield

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.has_trained = True
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                _mark(parameter, is_drawn=False)

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = schema_of(operator)
        assert schema is not None
        values = dict(zip([argument.name for argument in schema.arguments], args, strict=False)) | kwargs
        read: list[Tensor] = []
        written: list[Tensor] = []
        for argument in schema.arguments:
            tensors = _tensors_in(values.get(argument.name))
            is_written = bool(argument.alias_info and argument.alias_info.is_write)
            if is_written:
                written += tensors
            if not (is_written and (argument.is_out or schema.name in OVERWRITING)):
                read += tensors
        takes_only_a_shape = schema.name.endswith("_like") or schema.name.startswith("aten::new_")
        from_chance = torch.Tag.nondeterministic_seeded in operator.tags
        from_chance = from_chance or (not takes_only_a_shape and any(map(is_drawn, read)))
        result = operator(*args, **kwargs)
        if torch.Tag.inplace_view not in operator.tags:
            if from_chance and not any(returned.alias_info for returned in schema.returns):
                written += _tensors_in(result)
            for tensor in written:
                _mark(tensor, is_drawn=from_chance)
        return result


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _has_memory(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not tensor.is_meta and tensor.numel() > 0


def is_drawn(tensor: Tensor) -> bool:
    if not _has_memory(tensor) or tensor.untyped_storage() not in _DRAWN:
        return False
    mask = _DRAWN[tensor.untyped_storage()]
    return mask is None or len(mask) != tensor.untyped_storage().nbytes() or bool(_bytes_of(tensor, mask).any())


def _mark(tensor: Tensor, *, is_drawn: bool) -> None:
    if not _has_memory(tensor):
        return
    storage = tensor.untyped_storage()
    if tensor.nbytes >= storage.nbytes():
        _DRAWN.pop(storage, None)
        if is_drawn:
            _DRAWN[storage] = None
    elif is_drawn or storage in _DRAWN:
        mask = _DRAWN.get(storage)
        if mask is None or len(mask) != storage.nbytes():
            mask = torch.full([storage.nbytes()], storage in _DRAWN, device="cpu")
        _bytes_of(tensor, mask).fill_(is_drawn)
        _DRAWN[storage] = mask


def _bytes_of(tensor: Tensor, mask: Tensor) -> Tensor:
    width = tensor.element_size()
    strides = [stride * width for stride in tensor.stride()]
    return mask.as_strided([*tensor.shape, width], [*strides, 1], int(tensor.storage_offset()) * width)


def random_weights(tensors: Mapping[str, Tensor], twins: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """`twins` are the tensors of a second build with another seed, if there is one.

    A parameter that was drawn is untrained whatever its seed. Any other tensor may be drawn by design, as a fixed
    projection is, and counts only if it comes out differently. So do numbers that were drawn outside torch.
    """
    found = {}
    for name, tensor in tensors.items():
        twin = (twins or {}).get(name, tensor)
        may_be_by_design = not isinstance(tensor, nn.Parameter) and twin is not tensor
        if nn.parameter.is_lazy(tensor) or not are_equal(tensor, twin) or (is_drawn(tensor) and not may_be_by_design):
            found[name] = tensor
    return found


def refuse_random_weights(program: ExportedProgram, weights: Mapping[str, Tensor], *, has_checkpoint: bool) -> None:
    """One that the program does not read, such as a head for training, does no harm."""
    stored = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    read = []
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if node.users and isinstance(tensor := stored.get(str(spec.target)), Tensor):
            read.append(tensor)
    names = []
    for name, weight in weights.items():
        # By value, since the program has copies, and no names for those in lists and helper objects.
        if nn.parameter.is_lazy(weight) or any(are_equal(weight, tensor) for tensor in read):
            names.append(name)
    if not names:
        return
    hint = "Give trained ones with --weights FILE, or add --weights random to write the model as it is."
    if has_checkpoint:
        hint = "The checkpoint does not set them. Save them in it as buffers, or draw them with the seed of training."
    raise UsageError(f"these weights are as random as the model's code made them: {listing(names)}", hint)
