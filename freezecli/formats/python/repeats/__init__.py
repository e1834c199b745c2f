"""Keep a capture from working out again, in each layer of a stack, what it did in the first."""
