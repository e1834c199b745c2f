"""Switch off TF32 and its like, and put the process's settings back afterwards.

torch has older flags and newer `fp32_precision` settings for this. Reading an older flag raises while the two disagree.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from freezecli.base._torch import allow_cudnn_tf32


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn = backends.cudnn
    onednn = backends.mkldnn
    settings = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn]
    with contextlib.ExitStack() as restore:
        for setting in settings:
            restore.callback(_restore, setting, setting.fp32_precision)
        with contextlib.suppress(RuntimeError):
            restore.callback(allow_cudnn_tf32, cudnn.allow_tf32)
            allow_cudnn_tf32(False)
        with contextlib.suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for setting in settings:
            if setting.fp32_precision != "none":
                setting.fp32_precision = "ieee"
        yield


def _restore(setting: Any, precision: str) -> None:
    """Put a setting back. One that was inherited goes on following its parent."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != precision:
        setting.fp32_precision = precision
