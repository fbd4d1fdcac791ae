"""The patches on Keras and TensorFlow that notice a call, and which watcher gets it."""
