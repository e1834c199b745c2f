"""Remember from job to job which operator calls have passed their check."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
from pathlib import Path

import platformdirs
import torch

from freezecli.base.limits import MIB
from freezecli.base.versions import library_versions

FOLDER_VARIABLE = "FREEZECLI_CACHE_DIR"
PACKAGE_FOLDER = Path(__file__).parents[3]
# A file that has grown beyond this is begun again.
MOST_BYTES = 4 * MIB
LINE = re.compile(rb"^([0-9a-f]{64}) ([0-9]{1,9});$", re.MULTILINE)


class PassedCalls:
    """A file with a line for each call: a digest of all that decides its check, and how many runs that took.

    Jobs only append, so several can share it. A file or a line that cannot be read or written only costs time.
    """

    def __init__(self) -> None:
        folder = Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("freezecli"))
        self._path = folder / "operators.txt"
        self._runs: dict[bytes, int] = {}
        self._new_lines: list[bytes] = []
        with contextlib.suppress(OSError):
            if self._path.stat().st_size > MOST_BYTES:
                self._path.unlink()
            self._runs = {digest: int(runs) for digest, runs in LINE.findall(self._path.read_bytes())}

    def runs_of(self, description: bytes) -> int | None:
        """How many runs a call passed, or None if it is not known to."""
        return self._runs.get(_digest(description))

    def add(self, description: bytes, runs: int) -> None:
        self._new_lines.append(b"%s %d;\n" % (_digest(description), runs))

    def save(self) -> None:
        if not self._new_lines:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                # The line before may have been cut short.
                file.write(b"".join([b"\n", *self._new_lines]))
        self._new_lines.clear()


def _digest(description: bytes) -> bytes:
    return hashlib.sha256(_installation() + description).hexdigest().encode()


@functools.cache
def _installation() -> bytes:
    """A digest of the libraries' versions, the kind of processor, which picks their kernels, and our own code."""
    processor = [platform.system(), platform.machine(), torch.backends.cpu.get_cpu_capability()]
    digest = hashlib.sha256(json.dumps([library_versions(), torch.version.git_version, processor]).encode())
    for path in sorted(PACKAGE_FOLDER.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
