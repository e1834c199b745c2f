"""A model of several files: a job for each part, and then the checks of the whole."""
