"""Arguments on their way into a model, and results on their way out."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from freezecli.core.model import Results, Sample


def fresh_copy(sample: Sample, device: torch.device) -> Sample:
    """A model may write to its inputs, so each call gets its own."""
    return {
        name: value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value
        for name, value in sample.items()
    }


def named_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten a result. Keys and fields name their values; positions give `output_0`, `output_1`."""
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, part in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from named_leaves(part, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from named_leaves(part, f"{name or 'output'}_{index}")
    else:
        yield name or "output", value


def snapshot(leaves: Iterator[tuple[str, Any]]) -> Results:
    """Copies of the results, since a later call may write to the tensors that this one returned."""
    results: Results = {}
    for name, value in leaves:
        while name in results:
            name += "_"
        if value is not None:
            results[name] = value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
    return results
