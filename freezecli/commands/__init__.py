"""The commands that are made of jobs, or only read: `build`, `diff`, `inspect` and `init`."""
