"""Follow records through a `tf.data` pipeline.

The user's own pipeline is never iterated, as that would move its shuffles on and fill its caches.
It is rebuilt from its sources and traced functions, and each element carries its position along.
"""
