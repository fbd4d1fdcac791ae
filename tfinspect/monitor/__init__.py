"""Notice that a step went wrong, find which one, and enter it in the record."""
