"""The passes that are written once for both formats, over an Editor."""

from collections.abc import Callable

from freezecli.passes.convolutions import channels_last, fold_padding
from freezecli.passes.fusion import fuse_conv_activation
from freezecli.passes.linears import merge_linears
from freezecli.passes.precision import set_precision
from freezecli.passes.reuse import reuse_memory

SHARED_PASSES: dict[str, Callable[..., int]] = {
    function.__name__: function
    for function in (set_precision, fold_padding, channels_last, fuse_conv_activation, merge_linears, reuse_memory)
}
