"""Models that generate text from pictures and text: a vision part, an embedding, and a decoder."""
