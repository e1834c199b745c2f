"""Passes on the ONNX graph. They run before functions are cut, and keep each node in its module."""
