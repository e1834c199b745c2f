"""Call an ONNX file in a child process."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import onnx_ir as ir
import torch

from freezecli.core.model import Decoder, IsolatedRunner, Runner
from freezecli.core.results import Results, Sample
from freezecli.formats.onnx.loading import load_model
from freezecli.formats.onnx.running.runner import FileRunner
from freezecli.formats.onnx.running.sessions import as_array
from freezecli.runtimes.child.process import Child, RuntimeFailure
from freezecli.runtimes.further import Array, Loading


def loading_of(path: Path, graph: ir.Graph, data_files: Collection[Path]) -> Loading:
    return Loading(
        str(path.absolute()),
        [file.relative_to(path.parent).as_posix() for file in data_files],
        [str(value.name) for value in graph.inputs if not value.is_initializer()],
        [str(value.name) for value in graph.outputs],
        torch.get_num_threads(),
    )


class ChildRunner(FileRunner):
    """It loads the file at the first call, so a file that does not load fails that call."""

    def __init__(self, child: Child, path: Path, renames: Mapping[str, str] | None = None) -> None:
        model, data_files = load_model(path)
        self._child = child
        self._loading = loading_of(path, model.graph, data_files)
        super().__init__(path, self._loading.inputs, self._loading.outputs, renames)

    def arrays(self, sample: Sample) -> dict[str, Array]:
        """The file's inputs for the next call, by its own names."""
        return {name: as_array(value) for name, value in self._feeds(sample).items()}

    def prepare(self, method: str, sample: Sample) -> Callable[[], list[torch.Tensor]]:
        return self._prepared(sample)

    def _prepared(self, sample: Sample) -> Callable[[], list[torch.Tensor]]:
        arrays = self.arrays(sample)

        def run() -> list[torch.Tensor]:
            results = self._child.run(self._loading, arrays)
            if len(results) != len(self._loading.outputs):
                raise RuntimeFailure(f"it gives {len(results)} results, not {len(self._loading.outputs)}")
            return list(map(torch.from_numpy, results))

        return run


class RejectingByNan(IsolatedRunner):
    """In a runtime where nothing raises, NaN throughout the float results is how a file rejects an input."""

    def __init__(self, runner: Runner, unwelcome: Collection[Sample], decoder: Decoder | None) -> None:
        """`unwelcome` are the samples on which the file raises in onnxruntime. On others, NaN is an answer."""
        self._runner = runner
        self._unwelcome = unwelcome
        self._cache_outputs = decoder.cache_outputs if decoder else frozenset()

    def call(self, method: str, sample: Sample) -> Results:
        results = self._runner.call(method, sample)
        if any(sample is other for other in self._unwelcome):
            answers = [value for name, value in results.values.items() if name not in self._cache_outputs]
            floats = [value for value in answers if value.is_floating_point()]
            if floats and all(value.isnan().all() for value in floats):
                raise RuntimeFailure("its float results are NaN throughout")
        return results
