"""Rid a program of what ONNX cannot express: writes in place, and strides."""
