"""The inputs that a job runs the model on: given, taken from the file, or guessed."""
