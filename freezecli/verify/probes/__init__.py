"""Calls that we make up, to see a file on inputs that nobody gave."""
