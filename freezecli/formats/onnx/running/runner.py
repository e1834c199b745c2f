"""Call an ONNX file in onnxruntime."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import onnxruntime
import torch

from freezecli.base.errors import UnsupportedError, cause_of, is_out_of_memory
from freezecli.core.model import Results, Runner, Sample
from freezecli.formats.onnx.files import read_state
from freezecli.formats.onnx.running import sessions
from freezecli.formats.onnx.running.packing import is_better_left_mapped
from freezecli.formats.onnx.translating.model import NEXT_STATE, STATE


class FileRunner(Runner):
    """What calling an ONNX file takes in any runtime. Each call's `next_state.*` outputs feed the following call."""

    def __init__(
        self, path: Path, inputs: Collection[str], outputs: Sequence[str], renames: Mapping[str, str] | None
    ) -> None:
        """Samples and results keep the names that they had before `renames`."""
        self._new_names = renames or {}
        self._old_names = {new: old for old, new in self._new_names.items()}
        self._inputs = inputs
        self._outputs = outputs
        self._first_state = read_state(path, inputs)
        self._state = self._first_state

    def reset(self) -> None:
        self._state = self._first_state

    def call(self, method: str, sample: Sample) -> Results:
        results = dict(zip(self._outputs, self._prepared(sample)(), strict=True))
        self._state = {name: results.pop(NEXT_STATE + name.removeprefix(STATE)) for name in self._state}
        return Results({self._old_names.get(name, name): tensor for name, tensor in results.items()})

    def _feeds(self, sample: Sample) -> Sample:
        feeds = {}
        for name, value in (sample | self._state).items():
            own_name = self._new_names.get(name, name)
            if own_name in self._inputs:
                feeds[own_name] = value
        return feeds

    def _prepared(self, sample: Sample) -> Callable[[], list[torch.Tensor]]:
        raise NotImplementedError


class OnnxRunner(FileRunner):
    def __init__(
        self, path: Path, device: torch.device, renames: Mapping[str, str] | None = None, *, saves_memory: bool = False
    ) -> None:
        """With `saves_memory`, onnxruntime does without some speed-ups that hold on to memory."""
        self._path = path
        self._device = device
        try:
            self._is_packed = not is_better_left_mapped(path)
            self._session = sessions.file_session(
                path, device, packs_weights=self._is_packed, saves_memory=saves_memory
            )
        except Exception as error:  # onnxruntime's errors share no class
            if is_out_of_memory(error):
                raise
            hint = "If it lacks an operator for a dtype, convert the model to float32. Or try another --opset."
            raise UnsupportedError(f"onnxruntime cannot load {path.name}: {cause_of(error)}", hint) from error
        self.uses_cuda = sessions.CUDA in self._session.get_providers()
        inputs = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        outputs = [value.name for value in self._session.get_outputs()]
        super().__init__(path, {value.name for value in inputs}, outputs, renames)

    def prepare(self, method: str, sample: Sample) -> Callable[[], object]:
        """Such a call is there to be timed, so it gets packed weights and TF32, as users' do. A draft has no file."""
        if self.uses_cuda:
            session = self._session
            if self._path.exists():
                session = sessions.file_session(self._path, self._device, allows_tf32=True)
            return sessions.BoundCall(session, self._feeds(sample), self._device)
        if not self._is_packed and self._path.exists():
            self._session = sessions.file_session(self._path, self._device)
            self._is_packed = True
        return self._prepared(sample)

    def prepare_as_loaded(self, sample: Sample) -> Callable[[], list[torch.Tensor]]:
        """As `prepare`, but large float weights stay in their file. Packed, they might not fit in memory."""
        return self._prepared(sample)

    def _prepared(self, sample: Sample) -> Callable[[], list[torch.Tensor]]:
        feeds = self._feeds(sample)
        run = sessions.prepared(self._session, feeds)
        if not self.uses_cuda:
            return run

        def run_on_gpu() -> list[torch.Tensor]:
            """No check raises there. NaN throughout is a rejection if the CPU raises, and otherwise an answer."""
            results = run()
            if any(result.numel() and result.isnan().all() for result in results) and self._path.exists():
                sessions.prepared(self._on_cpu, feeds)()
            return results

        return run_on_gpu

    @functools.cached_property
    def _on_cpu(self) -> onnxruntime.InferenceSession:
        return sessions.file_session(self._path, torch.device("cpu"), packs_weights=False)
