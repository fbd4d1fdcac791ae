"""`%tfinspect` and `%%tfinspect`. Loading them does not import TensorFlow."""

from tfinspect.magic.extension import load_ipython_extension, unload_ipython_extension

__all__ = ["load_ipython_extension", "unload_ipython_extension"]
