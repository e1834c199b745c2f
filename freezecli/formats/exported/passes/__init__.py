"""The built-in passes for exported programs. Each takes the module and returns how many nodes it changed."""

from collections.abc import Callable

from freezecli.formats.exported.passes.constants import fold_constants
from freezecli.formats.exported.passes.layers import fold_arithmetic, fold_batch_norm
from freezecli.formats.exported.passes.removal import remove_dead_code, remove_dropout, remove_no_ops

PASSES: dict[str, Callable[..., int]] = {
    function.__name__: function
    for function in (remove_dropout, remove_no_ops, fold_constants, fold_batch_norm, fold_arithmetic, remove_dead_code)
}
