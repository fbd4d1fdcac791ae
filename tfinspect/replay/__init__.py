"""One traced step in, one recorded step out."""
