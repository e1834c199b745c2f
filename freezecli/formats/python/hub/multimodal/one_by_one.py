"""A vision part that takes one picture at a time, of any size.

Some models go through the pictures in Python, and crop or resample each by the sizes in a table such as `image_sizes`.
For one picture, the loop goes away. The sizes that are read from the table stay free. Where the code asks a question
about them, it gets the example's answer, and the file checks that answer when it runs.
"""

from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from transformers import vision_utils

from freezecli.core.model import Sample
from freezecli.formats.python.hub import patching
from freezecli.formats.python.hub.multimodal import tiles
from freezecli.formats.python.hub.multimodal.any_number import export_knowing_sizes
from freezecli.formats.python.recording.numbers import symbolic_builtins

MOST_SIZES_OF_A_PICTURE = 3


def table_of_sizes(pictures: Sample) -> str | None:
    """The name of the input that has a row for each picture, with its height and width."""
    for name, value in pictures.items():
        if value.dim() == 2 and not value.is_floating_point() and 2 <= value.shape[1] <= MOST_SIZES_OF_A_PICTURE:
            return name
    return None


def one_by_one(pictures: Sample) -> list[Sample]:
    """Each input has a row for each picture, or else their patches in turn along its longest axis that fits."""
    table = pictures[str(table_of_sizes(pictures))]
    patches = table.prod(1)
    total = int(patches.sum())
    pieces = {}
    for name, value in pictures.items():
        if len(value) == len(table):
            pieces[name] = value.split(1)
            continue
        axis = 0 if len(value) == total else value.dim() - 1
        pieces[name] = value.split((patches * (value.shape[axis] // total)).tolist(), axis)
    return [{name: pieces[name][number].contiguous() for name in pictures} for number in range(len(table))]


def export_for_one(module: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any], shapes: Any) -> ExportedProgram:
    forward = module.forward
    code = [each for each in (*patching.code_of(module), vision_utils) if not each.__name__.startswith("torch.")]

    def with_free_sizes(**picture: Tensor) -> Any:
        with symbolic_builtins(map(vars, code)), tiles.without_branches(module):
            return forward(**picture)

    module.forward = with_free_sizes
    return export_knowing_sizes(module, args, inputs, shapes)
