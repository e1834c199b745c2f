"""Models that are Python code. Each is captured as an exported program, and stays the reference for it."""
