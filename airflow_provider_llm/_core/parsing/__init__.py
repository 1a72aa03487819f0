"""What a reply's text means, and the column that it becomes."""
