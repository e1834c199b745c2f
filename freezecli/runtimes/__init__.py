"""The programs that run written files, one in each file. `table.py` lists them."""
