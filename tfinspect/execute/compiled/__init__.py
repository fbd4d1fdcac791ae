"""Steps that are traces of a `tf.function`."""
