"""Keep a module's parameters in a temporary file, from which each copy of the module maps them."""

import errno
import functools
import mmap
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from freezecli.base.errors import UsageError
from freezecli.base.limits import MIB
from freezecli.base.mapping import map_open_file, trim_heap
from freezecli.formats.python._torch import exchange_memory, write_count

# As torch's allocator aligns, since kernels may sum in another order on memory that is aligned otherwise.
ALIGNMENT = 64


@dataclass(frozen=True)
class Place:
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class WeightFile:
    """It has no name, and so is gone when the process ends, however that happens."""

    def __init__(self, folder: Path, capacity: int) -> None:
        """The part of `capacity` that stays unused takes no space."""
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._file.truncate(capacity + ALIGNMENT)
        # What is written to a parameter while its model is still being loaded must reach the file.
        self._shared = mmap.mmap(self._file.fileno(), 0)
        self._end = 0
        self._places: weakref.WeakKeyDictionary[torch.UntypedStorage, Place] = weakref.WeakKeyDictionary()
        # What was moved, so that parameters which were one view of one buffer stay that.
        self._moved: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Place, Tensor]] = weakref.WeakKeyDictionary()

    def take(self, parameter: nn.Parameter) -> None:
        """Move a parameter's numbers to the file. One that is no plain tensor or finds no room stays in memory."""
        is_plain = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.layout is torch.strided
        if not is_plain or parameter.is_quantized or not parameter.numel() or self.place_of(parameter):
            return
        moved = self._moved.setdefault(parameter.untyped_storage(), {})
        view = Place(int(parameter.storage_offset()), (*parameter.shape, *parameter.stride()), parameter.dtype)
        if view not in moved:
            if self._end + parameter.nbytes > len(self._shared):
                return
            storage = parameter.untyped_storage()
            owns_its_memory = storage.resizable() and storage.nbytes() == parameter.nbytes and parameter.is_contiguous()
            place = self._append(parameter.detach())
            moved[view] = self._mapped(self._shared, place)
            if owns_its_memory:
                # A loader may hold on to the tensor that it made the parameter of, while it makes the next.
                exchange_memory(parameter, self._mapped(self._shared, place))
        parameter.data = moved[view]
        if parameter.nbytes >= MIB:
            trim_heap()

    def _append(self, tensor: Tensor) -> Place:
        place = Place(self._end, tuple(tensor.shape), tensor.dtype)
        # Written through the mapping, a full disk would end the process instead of raising an error.
        try:
            self._file.seek(place.offset)
            self._file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            message = f"cannot keep a temporary copy of the weights in {self._folder}: {error.strerror}"
            raise UsageError(message, "Free some space, or set TMPDIR to a folder on a larger disk.") from error
        self._end += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        return place

    def place_of(self, tensor: Tensor) -> Place | None:
        """Where the tensor was mapped from, if it is the whole of such a weight."""
        if tensor.layout is not torch.strided:
            return None
        place = self._places.get(tensor.untyped_storage())
        if place is None or (place.shape, place.dtype) != (tensor.shape, tensor.dtype) or not tensor.is_contiguous():
            return None
        return place

    def places_of(self, tensors: Mapping[str, Tensor]) -> dict[str, Place]:
        """For those of the tensors that are still what the file holds."""
        places = {}
        for name, tensor in tensors.items():
            if not write_count(tensor) and (place := self.place_of(tensor)):
                places[name] = place
        return places

    def tensors(self, places: Mapping[str, Place], *, stays_unchanged: bool) -> dict[str, Tensor]:
        """On a mapping of their own: writing to them changes no other load."""
        mapping = map_open_file(self._file, stays_unchanged=stays_unchanged)
        mapped = functools.cache(functools.partial(self._mapped, mapping))
        return {name: mapped(place) for name, place in places.items()}

    def twins(self, module: nn.Module) -> dict[int, nn.Parameter]:
        """A new parameter for each of the module's that is in the file, by id, as `copy.deepcopy` takes them."""
        parameters = dict(module.named_parameters())
        places = {name: place for name, parameter in parameters.items() if (place := self.place_of(parameter))}
        twins = {}
        for name, tensor in self.tensors(places, stays_unchanged=False).items():
            twins[id(parameters[name])] = nn.Parameter(tensor, parameters[name].requires_grad)
        return twins

    def _mapped(self, mapping: mmap.mmap, place: Place) -> Tensor:
        count = torch.Size(place.shape).numel()
        tensor = torch.frombuffer(mapping, dtype=place.dtype, count=count, offset=place.offset).view(place.shape)
        self._places[tensor.untyped_storage()] = place
        return tensor
