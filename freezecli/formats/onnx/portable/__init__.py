"""What makes a file run beyond onnxruntime: plain nodes, checks that hold everywhere, and other forms."""
