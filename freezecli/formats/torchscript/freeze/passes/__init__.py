"""The passes for TorchScript. Each takes the kept methods, and returns how many nodes it changed."""
