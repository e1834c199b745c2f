"""`diff`: how two model files differ, in any two formats."""
