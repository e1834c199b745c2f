"""Compare a written file with its source, and find what is to blame if they differ."""
