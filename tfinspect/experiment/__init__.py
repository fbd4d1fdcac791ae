"""Run a recorded step again with one thing changed, on copies of the user's state."""
