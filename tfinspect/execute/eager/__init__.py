"""Steps that run eagerly, whose ops are written down as they run."""
