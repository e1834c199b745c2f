"""Read a `.pt2` archive."""
