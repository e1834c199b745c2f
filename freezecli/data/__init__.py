"""`--data`: find real examples in files and folders, read them, and group them into batches."""
