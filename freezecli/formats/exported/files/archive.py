"""Load a .pt2 archive: its graph from JSON, and its weights mapped from the file."""

import functools
import io
import mmap
import re
import zipfile
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram

from freezecli.base._torch import pytree
from freezecli.base.archives import FETCH_AGAIN
from freezecli.base.digests import stamp_of
from freezecli.base.errors import FreezeError, UnsupportedError, UsageError, cause_of, is_out_of_memory
from freezecli.base.mapping import data_offset, map_privately, release_pages
from freezecli.base.operator_libraries import UnknownOperator, import_known
from freezecli.formats.exported.files import _torch, screening
from freezecli.formats.exported.files.devices import move_devices
from freezecli.formats.exported.files.document import Document, Json, graphs_in
from freezecli.formats.exported.files.structure import register_missing_types

# What torch.export.save writes for plain tensors. torch's loader would unpickle or run some other kinds of entry.
ORDINARY_ENTRY = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)|extra/.*|models/model\.json"
    r"|data/(sample_inputs/model\.pt|weights/weight_\d+|constants/tensor_\d+|(\w+)/model_\3_config\.json)"
)
ADD_TRUST = "Loading that can run any code. If you trust the file's author, add --trust."


class OutsideWeights(Protocol):
    """Maps the parameters, by name, for which an archive of our own holds only empty tensors."""

    def __call__(self, *, stays_unchanged: bool) -> dict[str, torch.Tensor]: ...


class Archive:
    def __init__(
        self, path: Path, device: torch.device, *, trust: bool = False, outside: OutsideWeights | None = None
    ) -> None:
        self.path = path
        self.device = device
        self._was_on_a_gpu = False
        self.document = Document(path)
        self.has_unread_examples = False
        self._trust = trust
        self._outside = outside
        self._stamp = stamp_of(path)
        # Whether torch would load the same program that `load` has screened and adapted.
        self._is_as_saved = outside is None
        self._payloads = {folder: self.document.payload(folder) for folder in ("weights", "constants")}

    def load(self) -> ExportedProgram:
        """The program as saved, with tensors that show shapes and ties but stay in the file. It is never run."""
        program = self.document.read_program()
        with self.document.understood():
            if not self._trust:
                if finding := next(screening.findings(program), None):
                    raise UsageError(f"{self.path} holds {finding}", ADD_TRUST)
                provenance = _provenance(program)
                screening.drop_unusual_provenance(program)
                self._is_as_saved = _provenance(program) == provenance
            register_missing_types(program)
            import_known(_namespaces(program))
            graphs = [] if self._trust else graphs_in(program["graph_module"]["graph"])
            for name in (name for graph in graphs for name in screening.operators_in(graph)):
                if name.startswith("torch.ops.") and not _torch.is_harmless_operator(name):
                    raise UsageError(f"{self.path} holds a call of {name!r:.80}", ADD_TRUST)
            self._was_on_a_gpu = move_devices(program, self.device)
            self._is_as_saved &= not self._was_on_a_gpu
        try:
            tensors = self.tensors(torch.device("cpu"), stays_unchanged=True)
            return _torch.deserialize(program, *tensors, self._example_inputs())
        except Exception as error:  # torch's reader raises any kind for a damaged or newer program
            if isinstance(error, FreezeError) or is_out_of_memory(error):
                raise
            if missing := re.search(r"resolve torch\.ops\.(\w+)\.(\w+)", str(error)):
                raise UnknownOperator(self.path, "::".join(missing.groups())) from error
            hint = f"{FETCH_AGAIN} If a newer torch than {torch.__version__} wrote it, use that one."
            raise UsageError(f"cannot load {self.path}: {cause_of(error)}", hint) from error

    def load_with_torch(self) -> ExportedProgram | None:
        """The program as torch.export.load gives it. None if that fails, or would run what has not been screened."""
        if not (self._is_as_saved and self.device.type == "cpu" and (self._trust or self._holds_only_tensors())):
            return None
        with self.path.open("rb") as file:
            if stamp_of(file.fileno()) != self._stamp:
                return None
            try:
                exported = _torch.load_with_torch(file)
            except Exception as error:  # any kind; it only means that torch itself cannot load the file
                if is_out_of_memory(error):
                    raise
                return None
        # The weights may have been on a GPU even if the graph names none.
        return exported if all(each.is_cpu for each in exported.state_dict.values()) else None

    def _holds_only_tensors(self) -> bool:
        records = self.document.records
        folders = {name.partition("/")[0] for name in records.full_names}
        if self.has_unread_examples or len(folders) > 1 or not all(map(ORDINARY_ENTRY.fullmatch, records.entries)):
            return False
        return not any(entry["use_pickle"] for config in self._payloads.values() for entry in (config or {}).values())

    def tensors(
        self, device: torch.device, *, stays_unchanged: bool
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The state dict and the constants, on a mapping of their own: writing to them changes no other load."""
        stays_unchanged = stays_unchanged or device.type != "cpu"
        mapping = map_privately(self.path, stays_unchanged=stays_unchanged)
        weights = self._payload("weights", mapping, device)
        if self._outside is not None:
            # Tied weights are one tensor, and are moved once.
            moved = functools.cache(lambda tensor: tensor.to(device))
            for name, tensor in self._outside(stays_unchanged=stays_unchanged).items():
                weights[name] = torch.nn.Parameter(moved(tensor), weights[name].requires_grad)
        return weights, self._payload("constants", mapping, device)

    def _payload(self, folder: str, mapping: mmap.mmap, device: torch.device) -> dict[str, torch.Tensor]:
        config = self._payloads[folder]
        if config is None:
            return dict(self._unpickle(f"data/{folder}/{self.document.name}.pt", f"its {folder}", device))
        flat = functools.cache(lambda record, dtype, place: self._flat(record, dtype, mapping, place))
        tensors = {}
        for name, entry in config.items():
            record, meta = f"data/{folder}/{entry['path_name']}", entry["tensor_meta"]
            if entry["use_pickle"] and meta is None:
                hint = "Export the model with plain tensors in its place."
                raise UnsupportedError(f"'{name}' in {self.path} is a pickled object, not a tensor", hint)
            if entry["use_pickle"]:
                tensors[name] = self._unpickle(record, f"'{name}'", device)
                continue
            sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
            is_meant_for_cpu = self._was_on_a_gpu and meta["device"]["type"] == "cpu"
            place = torch.device("cpu") if is_meant_for_cpu else device
            buffer = flat(record, _torch.dtype_from_code(meta["dtype"]), place)
            if 0 in sizes:
                tensor = buffer.new_empty(sizes)
            else:
                tensor = buffer.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
            tensors[name] = torch.nn.Parameter(tensor, meta["requires_grad"]) if entry["is_param"] else tensor
        return tensors

    def _flat(self, record: str, dtype: torch.dtype, mapping: mmap.mmap, device: torch.device) -> torch.Tensor:
        entry = self.document.records.entries[record]
        start = data_offset(mapping, entry)
        if not entry.file_size:
            flat = torch.empty(0, dtype=dtype)
        elif entry.compress_type != zipfile.ZIP_STORED or start % dtype.itemsize:
            flat = torch.frombuffer(bytearray(self.document.records.read(record)), dtype=dtype)
        else:
            flat = torch.frombuffer(mapping, dtype=dtype, count=entry.file_size // dtype.itemsize, offset=start)
        if device.type != "cpu":
            flat = flat.to(device)
            release_pages()
        return flat

    def _unpickle(self, record: str, what: str, device: torch.device) -> Any:
        data = self.document.records.read(record)
        try:
            return torch.load(io.BytesIO(data), map_location=device, weights_only=True)
        except Exception as error:  # a pickle that is damaged or holds other objects can raise anything
            if not self._trust:
                raise UsageError(f"{self.path} holds {what} as a pickle of more than tensors", ADD_TRUST) from error
        return torch.load(io.BytesIO(data), map_location=device, weights_only=False)

    def _example_inputs(self) -> Any:
        """None if there are none, or if they cannot be read. The graph's own shapes then stand in for them."""
        record = f"data/sample_inputs/{self.document.name}.pt"
        if not getattr(self.document.records.entries.get(record), "file_size", 0):
            return None
        try:
            args, kwargs = self._unpickle(record, "its example inputs", self.device)
            examples = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (tuple(args), dict(kwargs)))
            keys = [getattr(key, "key", 0) for path, _ in pytree.tree_leaves_with_path(examples) for key in path]
            if self._trust or all(map(screening.is_plain_key, keys)):
                return examples
        except Exception as error:  # a pickle that is damaged, is refused, or holds no arguments
            if is_out_of_memory(error):
                raise
        self.has_unread_examples = True
        return None


def _namespaces(program: Json) -> set[str]:
    targets = {node["target"] for graph in graphs_in(program["graph_module"]["graph"]) for node in graph["nodes"]}
    return {target.split(".")[2] for target in targets if target.startswith("torch.ops.")}


def _provenance(program: Json) -> int:
    """How many nodes say which function they were traced from."""
    graphs = graphs_in(program["graph_module"]["graph"])
    return sum("source_fn_stack" in node["metadata"] for graph in graphs for node in graph["nodes"])
