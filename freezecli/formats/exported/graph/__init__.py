"""The FX graph of a program: its nodes, weights and bodies, and the shapes of its values."""
