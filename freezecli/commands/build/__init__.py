"""`build`: write a recipe's targets, skipping those that are up to date. Skipping needs no torch."""
