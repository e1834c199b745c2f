"""What each command does to each format. `build` runs them all the same way."""
