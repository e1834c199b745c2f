"""The three formats. Importing this package must not import torch, since `inspect` reads a .pt2 without it."""
