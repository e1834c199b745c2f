"""Turn the calls of selected modules in a flat graph into ONNX functions. Both roads to ONNX end here."""
