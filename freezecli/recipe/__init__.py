"""What the user asks for: recipes, flags and input specs."""
