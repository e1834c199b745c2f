"""Run the source operator by operator: to see how it uses its inputs, to stop it, or to change how it rounds."""
