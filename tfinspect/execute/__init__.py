"""Run a step: for real on the user's variables, or again on a snapshot."""
