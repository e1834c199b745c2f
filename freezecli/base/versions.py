"""The versions of what a result depends on, found without importing any of it."""

import contextlib
import functools
import sysconfig

LIBRARIES = ("freezecli", "torch", "numpy", "sympy", "onnx", "onnx-ir", "onnxscript", "onnxruntime", "onnxruntime-gpu")


@functools.cache
def library_versions() -> dict[str, str]:
    from importlib import metadata  # a quarter of the time of --help

    found = {"python": sysconfig.get_python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
