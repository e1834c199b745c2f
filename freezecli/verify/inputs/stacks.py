"""A file in --data may stack more examples than one call takes. Verification gets the first of them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from freezecli.core.examples import rows_in, with_rows
from freezecli.core.model import Argument, Sample
from freezecli.data.batching import MOST_EXAMPLES_IN_A_CALL
from freezecli.recipe.input_spec import ScalarSpec, TensorSpec


def first_examples(
    stack: Sample,
    specs: Mapping[str, TensorSpec | ScalarSpec],
    arguments: Sequence[Argument],
    accepts: Callable[[Sample], bool],
) -> Sample:
    """As many as the batch is fixed at, or a few if it is free. All, if nothing says which: they then set its size."""
    rows = rows_in(stack)
    if not rows:
        return stack
    name = next(name for name, value in stack.items() if isinstance(value, Tensor) and value.dim() > 1)
    shape = _declared_shape(name, specs, arguments)
    if shape is None or len(shape) != stack[name].dim():
        return stack
    if isinstance(shape[0], int):
        return with_rows(stack, torch.arange(shape[0]) % rows)
    if rows <= MOST_EXAMPLES_IN_A_CALL:
        return stack
    few = with_rows(stack, torch.arange(MOST_EXAMPLES_IN_A_CALL))
    # The first axis may be something else than examples, such as the nodes of a graph.
    if accepts(few):
        return few
    return stack


def _declared_shape(
    name: str, specs: Mapping[str, TensorSpec | ScalarSpec], arguments: Sequence[Argument]
) -> Sequence[object] | None:
    """A fixed size is an integer."""
    spec = specs.get(name)
    if isinstance(spec, TensorSpec):
        return [spec.free_axes.get(axis, size) for axis, size in enumerate(spec.sizes)]
    return next((argument.shape for argument in arguments if argument.name == name), None)
