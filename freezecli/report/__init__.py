"""What a job did: plain data and its views."""
