"""Each job as a list of steps, the one loop that runs them, tuning and gates."""
