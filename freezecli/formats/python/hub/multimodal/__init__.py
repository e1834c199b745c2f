"""Models that generate from text with pictures or sounds in it: a tower for each, an embedding, and a decoder."""
