"""The dependencies. All else is in pyproject.toml."""

import os
import sysconfig
from importlib import metadata

from setuptools import setup


def runtime() -> str:
    """onnxruntime's builds are separate packages that overwrite each other's files, and pip knows no "either".

    So the build that is installed is the one required. FREEZECLI_ONNXRUNTIME names it where the installer hides the
    environment, and for a wheel that is built for another machine.
    """
    found = metadata.distributions(name="onnxruntime-gpu", path=[sysconfig.get_path("platlib")])
    return os.environ.get("FREEZECLI_ONNXRUNTIME") or ("onnxruntime-gpu" if any(found) else "onnxruntime")


setup(
    install_requires=[
        "click>=8.2",
        "jinja2>=3.1",
        "numpy>=1.26",
        "onnx>=1.24",
        "onnx-ir>=1.2",
        f"{runtime()}>=1.30",
        "onnxscript>=0.7.2",
        "platformdirs>=4",
        "pydantic>=2.7",
        "pyyaml>=6",
        "rich>=14.3",
        "safetensors>=0.4",
        "sympy>=1.14",
        "torch>=2.11",
    ]
)
