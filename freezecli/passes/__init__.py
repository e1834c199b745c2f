"""Running passes, and the passes that are written once for several formats. `recipe/pass_table.py` lists all."""
