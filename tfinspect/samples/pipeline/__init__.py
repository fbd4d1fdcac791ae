"""Follow records through a `tf.data` pipeline.

The user's own pipeline is never iterated, as that would move its shuffles on and fill its caches.
It is rebuilt from its sources and traced functions (`rules`), so that each element carries tags
with its position (`tagged`). `names` and `files` turn positions into names, and `reader` gives
the batches.
"""
