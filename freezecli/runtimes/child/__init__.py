"""Run a file in a child process, since some runtimes end the process on what they cannot do."""
