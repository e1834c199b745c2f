"""Tell the files of libraries from a user's own."""

import functools
import os
import site
import sysconfig
from pathlib import Path


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to freezecli."""
    return file.startswith("<frozen") or (os.path.realpath(file) + os.sep).startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    ours = str(Path(__file__).parents[1])
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), ours]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)
