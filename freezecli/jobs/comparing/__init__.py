"""Compare two model files, for `diff` and for `--baseline`."""
