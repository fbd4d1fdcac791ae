"""The recorded steps of a live run: what is kept, where, and for how long."""
