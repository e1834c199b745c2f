"""Freeze TorchScript: inline the kept methods, find what they write, and build a new module around them.

torch's own freezer is not used. It keeps attributes by class and not by instance, misses writes in forks and helper
objects, and folds without checking preconditions.
"""
