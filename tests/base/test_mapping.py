"""A temporary file goes only when nothing maps it any more."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

from freezecli.base.mapping import TemporaryFiles, map_privately


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the mappings from /proc")
def test_a_file_is_released_before_it_is_removed():
    was_mapped = []

    @contextlib.contextmanager
    def making():
        path = Path("weights.bin").resolve()
        path.write_bytes(bytes(range(8)))
        yield path
        was_mapped.append(str(path) in Path("/proc/self/maps").read_text())

    files = TemporaryFiles()
    tensor = torch.frombuffer(map_privately(files.add(making()), stays_unchanged=True), dtype=torch.uint8)
    del files

    assert (was_mapped, int(tensor.sum())) == ([], 28)
    del tensor
    assert was_mapped == [False]
