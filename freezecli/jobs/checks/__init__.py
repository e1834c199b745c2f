"""What follows writing. Each check looks at the staged file, and returns a finding."""
