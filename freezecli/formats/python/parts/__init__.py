"""Cut submodules out of a running model: each becomes a file, on the calls that it gets."""
