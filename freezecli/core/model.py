"""What a job needs from a model file of any format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, TypeAlias, runtime_checkable

import sympy
import torch

from freezecli.base.file_formats import Format
from freezecli.core.examples import Batches, Feeder
from freezecli.core.results import Results, Sample
from freezecli.report.data import Summary

__all__ = [
    "CACHE_INPUT",
    "ONNXRUNTIME",
    "TORCH",
    "TORCHSCRIPT",
    "UNNAMED",
    "Argument",
    "Decoder",
    "Engine",
    "FreeAxes",
    "Hints",
    "Inputs",
    "IsolatedRunner",
    "Results",
    "Runner",
    "Sample",
    "Source",
    "TorchRunner",
]

# Begins the name of a weight that the file holds without one. No attribute has a space in its name.
UNNAMED = "constant "
# For each input, the axes that are free and their sizes in terms of named symbols.
FreeAxes: TypeAlias = dict[str, dict[int, sympy.Expr]]
# For some inputs, the sizes of some axes.
SizesByAxis: TypeAlias = dict[str, dict[int, int]]


@dataclass(frozen=True)
class Argument:
    """One argument of a method, with as much as the file records about it."""

    name: str
    kind: Literal["tensor", "int", "float", "bool", "str", "nested"]
    required: bool = True
    dtype: torch.dtype | None = None
    shape: tuple[int | sympy.Expr, ...] | None = None  # only where the file accepts no other


@dataclass(frozen=True)
class Inputs:
    samples: list[Sample]
    free_axes: FreeAxes
    origin: str  # completes "inputs ..."
    # Free axes that nobody asked for may be given up if the job cannot keep them.
    axes_are_guessed: bool = False
    # The examples that calibrate and judge a lossy file. None if there are only made-up ones.
    real: Batches | None = None
    real_origin: str = ""  # completes "16 examples ..."
    # A decoder's calls for the tokens after the user's prompts. Only verification makes them.
    steps: list[Sample] = field(default_factory=list)


@dataclass(frozen=True)
class Hints:
    """What a file offers towards inputs when the user gives none."""

    sample: Sample = field(default_factory=dict)
    free_axes: FreeAxes | None = None  # None: the file does not say
    # For each input, the shapes and dtypes worth trying, the likeliest first.
    candidates: dict[str, list[tuple[tuple[int, ...], torch.dtype]]] = field(default_factory=dict)
    guessed: bool = False
    # A hub model offers more: samples after the first, where they come from, and others to calibrate on.
    further: list[Sample] = field(default_factory=list)
    origin: str = ""
    calibration: list[Sample] = field(default_factory=list)
    # For a part of a pipeline: the calls that it gets on the real examples of the whole.
    real: Batches | None = None
    real_origin: str = ""
    # For --data.
    feeder: Feeder | None = None
    # Adds the inputs that follow from those that a user gave.
    complete: Callable[[Sample], Sample] | None = None
    # A decoder's calls for the tokens after a prompt.
    steps_after: Callable[[Sample], list[Sample]] | None = None
    # For a random model whose inputs set how much noise it adds: the sample with that at zero.
    without_noise: Callable[[Sample], Sample] | None = None
    # The model is a library's own, which has answered `sample` already, and keeps nothing from call to call.
    is_stock: bool = False
    # Sizes for which the model may have a shortcut that its program lacks. They are always probed.
    trained_sizes: SizesByAxis = field(default_factory=dict)


# By the custom among exporters, the inputs that carry a decoder's cache have names that start with this.
CACHE_INPUT = "past_key_values."


@dataclass(frozen=True)
class Decoder:
    """What a source states of itself if it generates token by token, through a cache."""

    # The results that only carry the cache to the next call. They are no answer of their own.
    cache_outputs: frozenset[str]
    # Whether all of its attention is known to be causal and over that cache.
    is_causal: bool = False
    # How far its logits through the cache lie from those without one, as a share of the largest. None if not known.
    cache_error: float | None = None


@dataclass(frozen=True)
class Engine:
    """What verification must know of the program that runs a model."""

    name: str
    # Whether it has torch's kernels, and draws torch's random numbers from a seed.
    has_torch_kernels: bool
    # Whether it rewrites a model after the first calls, unless that is switched off.
    optimizes_late: bool = False


TORCH = Engine("torch", has_torch_kernels=True)
TORCHSCRIPT = Engine("TorchScript", has_torch_kernels=True, optimizes_late=True)
ONNXRUNTIME = Engine("onnxruntime", has_torch_kernels=False)


class Runner(Protocol):
    """A loaded model with state of its own. A subclass needs only `call`."""

    def call(self, method: str, sample: Sample) -> Results: ...

    def prepare(self, method: str, sample: Sample) -> Callable[[], object]:
        """The call, with as little of our own work in it as can be, for timing."""
        return lambda: self.call(method, sample)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """The parameters and buffers that can be edited in place."""
        return {}


class IsolatedRunner(Runner):
    """Runs the model in another process, whose end is only a failed call."""


@runtime_checkable
class TorchRunner(Runner, Protocol):
    """A model that can be differentiated."""

    def bind(self, method: str, arguments: Sample) -> Callable[[], object]:
        """The call with these very tensors, in the caller's grad mode."""


class Source(Protocol):
    path: Path
    format: Format
    device: torch.device
    # The path, and then the files that go with it.
    files: list[Path]
    # What runs its reference.
    engine: Engine
    decoder: Decoder | None
    # Whether even its reference maps its weights, so that a load which is no longer used costs no memory.
    maps_its_loads: bool

    def signature(self, method: str) -> list[Argument] | None:
        """A method's arguments, or None if there is no such method."""

    def hints(self, method: str) -> Hints: ...

    def runner(self) -> Runner:
        """A separate load, in the state that the file was saved in."""

    def reference(self) -> Runner:
        """As `runner`, but loaded by plain torch where it can, so that a fault in our loader cannot hide itself."""

    def checker(self) -> Runner | None:
        """Accepts the inputs that the model does without running it, if the file states them all."""

    def weights(self) -> dict[str, torch.Tensor]:
        """Every stored tensor by name, for reading only."""

    def weight_bytes(self) -> dict[str, int]:
        """The size of each of those, without reading any."""

    def summary(self) -> Summary: ...

    def module_classes(self) -> dict[str, str]:
        """Each module's qualified class name by its path, or "" where the file does not say."""

    def check_mode(self, warn: Callable[[str], None]) -> None:
        """Refuse a model that was captured in training mode."""
