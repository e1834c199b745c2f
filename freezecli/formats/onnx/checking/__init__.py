"""Check each distinct operator call alone: its ONNX form against torch's kernel, on operands chosen to break it."""
