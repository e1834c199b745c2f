"""Errors, limits, names, archives and staging. Only `_torch.py` imports torch."""
