"""Freeze saved PyTorch models or export them to ONNX, verified against their source."""

from freezecli.api import build_targets, convert, export_onnx, freeze
from freezecli.base.errors import FreezeError, UnsupportedError, UsageError, VerificationError
from freezecli.report.data import Report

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
