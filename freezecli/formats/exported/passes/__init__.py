"""The passes for exported programs. Each takes the module, and returns how many nodes it changed."""
