"""Freeze saved PyTorch models or export them to ONNX, verified against their source."""

import os

from freezecli.api import build_targets, convert, export_onnx, freeze
from freezecli.base.errors import FreezeError, UnsupportedError, UsageError, VerificationError
from freezecli.report.data import Report

# onnxruntime's official builds send telemetry unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "FreezeError",
    "Report",
    "UnsupportedError",
    "UsageError",
    "VerificationError",
    "build_targets",
    "convert",
    "export_onnx",
    "freeze",
]
