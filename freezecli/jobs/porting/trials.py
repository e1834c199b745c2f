"""Try a graph in one runtime, with onnxruntime as the judge: there, the file has been verified."""

import contextlib
import enum
import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy
import onnx_ir as ir
import torch

from freezecli.base.errors import is_out_of_memory
from freezecli.base.file_formats import data_path
from freezecli.formats.onnx import files
from freezecli.formats.onnx.portable.plain import use_plain_attributes
from freezecli.formats.onnx.running.sessions import file_session
from freezecli.formats.onnx.tidy import tidy
from freezecli.runtimes.child.process import Child, RuntimeFailure
from freezecli.runtimes.child.runner import loading_of
from freezecli.runtimes.further import Array, Loading
from freezecli.runtimes.table import further_runtime
from freezecli.verify.compare import Tolerance, compare

Feeds = Mapping[str, Array]
# How many of two messages' last words must be equal for them to have one cause.
TELLING_WORDS = 3


class Symptom(enum.StrEnum):
    """Each completes "the runtime ... the graph"."""

    OBJECTS = "does not support"
    REFUSES = "cannot load"
    RAISES = "fails on"
    WRONG = "miscomputes"


@dataclass(frozen=True)
class Failure:
    symptom: Symptom
    detail: str

    def is_like(self, other: "Failure") -> bool:
        """A piece of a graph may fail for a reason that the whole does not have."""
        if self.symptom is not other.symptom:
            return False
        return self.symptom is Symptom.WRONG or _gist(self.detail) == _gist(other.detail)


def _gist(message: str) -> list[str]:
    """Its last words, without the names and sizes that differ from piece to piece."""
    return re.findall(r"(?<!\S)[A-Za-z]{3,}(?![^\s,.:])", message)[-TELLING_WORDS:]


class Trials:
    def __init__(self, child: Child, folder: Path, keeps_attributes: bool) -> None:
        self.child = child
        self.name = child.name
        self.can_run = child.runtime.why_not_run is None
        self._folder = folder
        self._keeps_attributes = keeps_attributes
        self._numbers = itertools.count()

    def objected_node(self, model: ir.Model) -> tuple[ir.Node, Failure] | None:
        for graph in [model.graph, *(function.graph for function in model.functions.values())]:
            for node in graph.all_nodes():
                is_call = node.op_identifier() in model.functions
                if not is_call and (objection := self.child.runtime.objection(node)):
                    return node, Failure(Symptom.OBJECTS, objection)
        return None

    def failure(self, model: ir.Model, feeds: Feeds, tolerance: Tolerance | None) -> Failure | None:
        """Without a tolerance, any answer will do. A graph that onnxruntime cannot run shows nothing."""
        if objected := self.objected_node(model):
            return objected[1]
        if not self.can_run:
            return None
        with self.written(model) as loading:
            own = {name: feeds[name] for name in loading.inputs}
            try:
                self.child.load(loading)
            except RuntimeFailure as error:
                return Failure(Symptom.REFUSES, str(error))
            try:
                actual = self.child.run(loading, own)
            except RuntimeFailure as error:
                return Failure(Symptom.RAISES, str(error)) if _in_onnxruntime(loading, own) else None
            expected = tolerance and _in_onnxruntime(loading, own)
        if tolerance and expected and (difference := difference_of(expected, actual, tolerance)):
            return Failure(Symptom.WRONG, difference)
        return None

    def in_onnxruntime(self, model: ir.Model, feeds: Feeds) -> list[Array] | None:
        with self.written(model) as loading:
            return _in_onnxruntime(loading, {name: feeds[name] for name in loading.inputs})

    @contextlib.contextmanager
    def written(self, model: ir.Model) -> Iterator[Loading]:
        loading = self.write(model)
        try:
            yield loading
        finally:
            for path in (Path(loading.path), data_path(Path(loading.path))):
                with contextlib.suppress(OSError):  # on Windows, while it is mapped; the folder goes in the end
                    path.unlink()

    def write(self, model: ir.Model) -> Loading:
        path = self._folder / f"{self.name}-{next(self._numbers)}.onnx"
        if not self._keeps_attributes:
            use_plain_attributes(model)
        tidy(model)
        files.write_model(model, {}, path)
        return loading_of(path, model.graph, list(filter(Path.exists, [data_path(path)])))


@contextlib.contextmanager
def trials_in(names: Sequence[str], scratch: Path | None, *, keeps_attributes: bool = False) -> Iterator[list[Trials]]:
    """A process for each runtime, which starts when it is first needed and ends on leaving.

    Graphs get plain attributes, as a job's file will, unless they are to show a fault of a file as it is.
    """
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True))
        children = [cleanup.enter_context(Child(name, further_runtime(name))) for name in names]
        yield [Trials(child, Path(folder), keeps_attributes) for child in children]


def _in_onnxruntime(loading: Loading, feeds: Feeds) -> list[Array] | None:
    try:
        results = file_session(Path(loading.path), torch.device("cpu")).run(None, feeds)
    except Exception as error:  # onnxruntime's errors share no class
        if is_out_of_memory(error):
            raise
        return None
    if not all(isinstance(result, numpy.ndarray) for result in results):
        return None
    # numpy has two types for uint64. onnxruntime gives the one that torch does not take.
    return [result.view(result.dtype.name) for result in results]


def difference_of(expected: Sequence[Array], actual: Sequence[Array], tolerance: Tolerance) -> str | None:
    if len(actual) != len(expected):
        return f"it gives {len(actual)} results, not {len(expected)}"
    for wanted, found in zip(expected, actual, strict=True):
        record = compare("", torch.from_numpy(wanted), torch.from_numpy(found), tolerance, "")
        if record.severity > 1:
            return record.mismatch or f"error {record.error:.2e}, where the tolerance allows {record.allowed:.2e}"
    return None
