"""From the rows of a batch back to the data that the user passed."""
