"""Translate an exported program to a flat ONNX graph that checks its conditions."""
