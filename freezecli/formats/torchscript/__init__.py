"""TorchScript files: reading, freezing and lifting them."""
