"""The private names of TensorFlow and Keras that tfinspect relies on."""
