"""Keep libraries' noise off the terminal, and turn what they raise into errors with a cause and a next step."""

import contextlib
import gc
import io
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from freezecli.base import limits
from freezecli.base.errors import FreezeError, UnsupportedError, UsageError, cause_of, is_out_of_memory, root_of

TESTED_TORCH = "2.11 to 2.16"
RARE_COLLECTIONS = (2_000_000, 20, 100)
# Of Python's, for each level of modules. The lifter takes the most.
FRAMES_PER_MODULE = 20


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hide Python's warnings and logs."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.showwarning = lambda *_, **__: None  # torch turns some of its warnings back on
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def collector_relaxed() -> Iterator[None]:
    """Collect garbage rarely. torch and its graphs are millions of objects that stay, and searching takes seconds."""
    before = gc.get_threshold()
    gc.set_threshold(*RARE_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def room_for_nesting() -> Iterator[None]:
    """Let Python recurse as deep as the deepest model that is accepted needs."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, 1000 + FRAMES_PER_MODULE * limits.MODULE_NESTING))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


@contextlib.contextmanager
def native_output_discarded() -> Iterator[int]:
    """Discard what C++ code and the model itself print. Yields a descriptor for the real standard error."""
    if sys.platform == "win32":
        # There, Python's streams hold the console's own handle, which dup2 would close.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield 2
        return
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with tempfile.TemporaryFile() as sink:
            for descriptor in saved:
                os.dup2(sink.fileno(), descriptor)
            yield saved[2]
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


@contextlib.contextmanager
def explained(stage: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # all that nothing else expected; each still ends the job
        if is_out_of_memory(error):
            raise out_of_memory(stage(), cause_of(error)) from error
        if isinstance(error, FreezeError):
            raise _faulty_install(error) or error  # noqa: B904 (the error keeps its own cause)
        raise _faulty_install(error) or UnsupportedError(
            f"{type(error).__name__} while {stage()}: {cause_of(error)}",
            "freezecli did not expect this. Run again with --debug, and report the traceback.",
        ) from error


def out_of_memory(stage: str, cause: str) -> UsageError:
    if "CUDA" in cause or "CUBLAS" in cause or "CUDNN" in cause:
        hint = "Use a smaller batch in --input, free the GPU, or name another with --device cuda:N."
        return UsageError(f"out of GPU memory while {stage}: {cause}", hint)
    return UsageError(f"out of memory while {stage}: {cause}", "Use smaller inputs or a larger machine.")


def _faulty_install(error: BaseException) -> FreezeError | None:
    error = root_of(error)
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "onnxruntime":
        hint = "Install one of its builds: `pip install onnxruntime`, or `pip install onnxruntime-gpu` for CUDA."
        return UsageError("ONNX files need onnxruntime, which is not installed", hint)
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, AttributeError | ImportError) and frames and Path(frames[-1].filename).name == "_torch.py":
        from importlib import metadata  # a quarter of the time of --help

        return UsageError(
            f"torch {metadata.version('torch')} lacks something that freezecli needs: {cause_of(error)}",
            f"freezecli is tested with torch {TESTED_TORCH}. Install one of those, or a newer freezecli.",
        )
    return None
