"""ONNX: translating exported programs to it, and giving it functions."""
