"""A traced function as plain data: its ops, and the layer, phase and line of each."""
