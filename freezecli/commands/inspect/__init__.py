"""What `inspect` shows of a model file."""
