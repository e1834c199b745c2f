"""torch.export programs: reading, freezing and writing them."""
