"""Run ONNX graphs in onnxruntime: files, drafts, and the few nodes that a pass or a check evaluates."""
