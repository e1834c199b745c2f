"""The reasoning behind the rewrites, which is the same for TorchScript and exported programs."""
