"""What a job needs from the program that will run its file."""

from collections.abc import Callable
from typing import Protocol

import torch

from freezecli.core.model import Engine, Runner
from freezecli.core.steps import Written


class Runtime(Protocol):
    engine: Engine

    def open(self, written: Written, device: torch.device, warn: Callable[[str], None]) -> Runner:
        """Load a staged file as its users will."""
