"""What scripts/architectures.py is made of."""
