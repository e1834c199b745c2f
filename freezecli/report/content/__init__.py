"""What a report says, in blocks that the terminal, Markdown and the page each draw in their own way."""
