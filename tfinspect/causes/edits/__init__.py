"""Propose edits to the user's source, and prove each on fresh traces of the step that failed."""
