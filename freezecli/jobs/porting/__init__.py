"""Make a file right in the runtimes that `--runtime` names: find the nodes at fault, and swap them or blame them."""
