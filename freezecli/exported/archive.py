"""Read a .pt2 archive: its graph from JSON, and its weights mapped from the file."""

import functools
import io
import json
import mmap
import re
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from freezecli._torch import pytree
from freezecli.errors import UnsupportedError, UsageError, cause_of
from freezecli.exported import _torch
from freezecli.exported.structure import register_missing_types
from freezecli.formats import FETCH_AGAIN, archive_records

# torch joins a node's module stack with these, and cannot split it again if a module's name holds one.
STACK_ENTRY = re.compile(r"(?P<key>.*?),(?P<path>.*?),(?P<cls>[\w.<>]+)(?:;|$)")
LOOKALIKES = str.maketrans(",;", "\uff0c\uff1b")


class Archive:
    def __init__(self, path: Path, device: torch.device) -> None:
        self.path = path
        self.device = device
        with zipfile.ZipFile(path) as archive:
            self._records = archive_records(archive)
        names = [name[7:-5] for name in self._records if name.startswith("models/") and name.endswith(".json")]
        if len(names) > 1:
            raise UnsupportedError(f"{path} holds several programs: {', '.join(names)}", "Save each to its own file.")
        self._name = names[0]

    @functools.cached_property
    def program(self) -> ExportedProgram:
        """The program as saved. Its tensors are shared by all who use it, so it is never run."""
        try:
            document = json.loads(self._read(f"models/{self._name}.json"))
            register_missing_types(document)
            _move_devices(document, self.device)
            _mend_module_stacks(document)
            return _torch.deserialize(document, *self.tensors(), self._example_inputs())
        except (UnsupportedError, ImportError, AttributeError):
            raise
        except Exception as error:
            if missing := re.search(r"resolve (torch\.ops\.\S+)", str(error)):
                hint = "Export the model again without it, or import its library and call freezecli from Python."
                raise UnsupportedError(f"{self.path} uses the unknown operator {missing[1]}", hint) from error
            hint = f"{FETCH_AGAIN} If a newer torch than {torch.__version__} wrote it, use that one."
            raise UsageError(f"cannot load {self.path}: {cause_of(error)}", hint) from error

    def tensors(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The state dict and the constants, on a private mapping: writing to them changes no other load."""
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return self._payload("weights", mapping), self._payload("constants", mapping)

    def extra_files(self) -> dict[str, bytes]:
        return {name[6:]: self._read(name) for name in self._records if name.startswith("extra/")}

    def _read(self, name: str) -> bytes:
        with zipfile.ZipFile(self.path) as archive:
            return archive.read(self._records[name].filename)

    def _payload(self, folder: str, mapping: mmap.mmap) -> dict[str, torch.Tensor]:
        if (pickled := f"data/{folder}/{self._name}.pt") in self._records:
            return dict(self._unpickle(pickled))  # the layout of torch 2.8
        config = json.loads(self._read(f"data/{folder}/{self._name}_{folder}_config.json"))["config"]
        flat = functools.cache(lambda record, dtype: self._flat(record, dtype, mapping))
        tensors = {}
        for name, entry in config.items():
            if entry["use_pickle"]:
                hint = "Export the model with plain tensors in its place."
                raise UnsupportedError(f"'{name}' in {self.path} is a pickled object or tensor subclass", hint)
            meta = entry["tensor_meta"]
            sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
            buffer = flat(f"data/{folder}/{entry['path_name']}", _torch.dtype_from_code(meta["dtype"]))
            if 0 in sizes:
                tensor = buffer.new_empty(sizes)
            else:
                tensor = buffer.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
            tensors[name] = torch.nn.Parameter(tensor, meta["requires_grad"]) if entry["is_param"] else tensor
        return tensors

    def _flat(self, record: str, dtype: torch.dtype, mapping: mmap.mmap) -> torch.Tensor:
        entry = self._records[record]
        name_length, extra_length = struct.unpack_from("<HH", mapping, entry.header_offset + 26)
        start = entry.header_offset + 30 + name_length + extra_length
        if not entry.file_size:
            flat = torch.empty(0, dtype=dtype)
        elif entry.compress_type != zipfile.ZIP_STORED or start % dtype.itemsize:
            flat = torch.frombuffer(bytearray(self._read(record)), dtype=dtype)
        else:
            flat = torch.frombuffer(mapping, dtype=dtype, count=entry.file_size // dtype.itemsize, offset=start)
        return flat.to(self.device)

    def _unpickle(self, record: str) -> Any:
        return torch.load(io.BytesIO(self._read(record)), map_location=self.device, weights_only=True)

    def _example_inputs(self) -> Any:
        """None if there are none, or if they are of classes that only the author has."""
        try:
            examples = self._unpickle(f"data/sample_inputs/{self._name}.pt")
        except Exception:
            return None
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, examples)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
        pending.extend(
            part for part in (value.values() if isinstance(value, dict) else value) if type(part) in (dict, list)
        )


def _move_devices(document: dict[str, Any], device: torch.device) -> None:
    """Move what was on the model's own device; a GPU model's deliberate CPU tensors stay on the CPU."""
    devices = [
        each[key] for each in _objects(document) for key in ("device", "as_device") if "type" in each.get(key, ())
    ]
    for saved in [each for each in devices if each["type"] != "cpu"] or devices:
        saved.update(type=device.type, index=device.index)


def _mend_module_stacks(document: dict[str, Any]) -> None:
    @functools.cache
    def mended(stack: str) -> str:
        if all(entry.count(",") == 2 for entry in stack.split(";")):
            return stack
        return ";".join(_mended_entry(entry[0].removesuffix(";")) for entry in STACK_ENTRY.finditer(stack))

    for metadata in _objects(document["graph_module"]["graph"]):
        if isinstance(metadata.get("nn_module_stack"), str):
            metadata["nn_module_stack"] = mended(metadata["nn_module_stack"])


def _mended_entry(entry: str) -> str:
    """`key,path,class`, where the key repeats the path and so holds as many commas."""
    *words, cls = entry.split(",")
    key, path = ",".join(words[: len(words) // 2]), ",".join(words[len(words) // 2 :])
    return ",".join([key.translate(LOOKALIKES), path.translate(LOOKALIKES), cls])
