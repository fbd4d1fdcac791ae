"""The steps inside a Keras model's own train, test and predict functions."""
