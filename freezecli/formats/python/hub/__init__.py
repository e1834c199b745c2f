"""Models of transformers. Only these modules import it."""
