"""What can be told about an op's operand or result from the graph alone."""

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Body, Op
from tfinspect.record.ops import facts_of

_MONOTONIC = (
    "Acos Acosh Asin Asinh Atan Atanh Ceil Elu Erf Erfc Exp Expm1 Floor Log Log1p Neg Relu Relu6"
    " Rint Rsqrt Selu Sigmoid Sign Sinh Softplus Softsign Sqrt Tanh Identity"
)
_TOTAL = frozenset({"Add", "AddV2", "Sub", "Mul", "Sum", "Cast"})


def may_be_nan(ref: str, body: Body) -> bool:
    """False for plain arithmetic on whole numbers, constants and noise, such as labels or sizes."""
    seen, pending = {ref}, [ref]
    while pending:
        op = body.makers.get(ref := pending.pop())
        if op is None:
            return True
        if op.type == "Cast" and not _is_float(op.attrs["SrcT"]):
            continue
        is_noise = "RandomUniform" in op.type
        if op.type == "Const" or is_noise or not _is_float(op.dtypes[op.outputs.index(ref)]):
            continue
        facts = facts_of(op.type)
        scales = op.type == "RealDiv" and body.constant(op.inputs[1]) is not None
        if not (scales or op.type in _TOTAL) and (facts.causes or facts.flow == "mix"):
            return True
        pending.extend(set(op.inputs) - seen)
        seen.update(op.inputs)
    return False


def _is_float(dtype: int) -> bool:
    return bool(tf.as_dtype(dtype).is_floating or tf.as_dtype(dtype).is_complex)


def makes_bad_index(cast: Op, body: Body) -> bool:
    """Whether a NaN would leave a cast as an index out of range, as from an embedding's cast."""
    with np.errstate(invalid="ignore"):  # On x86 it becomes the least integer, and on ARM 0.
        is_negative = np.float32("nan").astype(np.int32) < 0
    refs = (
        set(cast.outputs) if is_negative and cast.attrs["DstT"] in (tf.int32, tf.int64) else set()
    )
    for later in body.ops:
        if later not in body.live or refs.isdisjoint(later.inputs):
            continue
        indexing = facts_of(later.type).indexing
        if indexing and indexing.kind != "segments" and later.inputs[indexing.indices] in refs:
            return not later.attrs.get("bad_indices_policy")
        # Keras wraps negative ids, with `where(ids < 0, ids + size, ids)`.
        wraps = later.type == "SelectV2" and refs.issuperset(later.inputs[1:])
        widens = later.type == "Cast" and later.attrs["DstT"] == tf.int64
        if wraps or widens or later.type in ("Identity", "Reshape", "Squeeze", "AddV2"):
            refs.update(later.outputs)
    return False


def as_optimised(op: Op, body: Body) -> str:
    """The tensor that an op really reads. Grappler turns `argmax(sigmoid(x))` into `argmax(x)`.

    It does so only while nothing else reads the sigmoid, so a tap there could change the result.
    """
    ref = op.inputs[0]
    while op.type in ("ArgMax", "ArgMin") and body.readers[ref] == 1:
        maker = body.makers.get(ref)
        if maker is None or maker.type not in _MONOTONIC.split():
            break
        before = body.maker(maker.inputs[0])
        if maker.type == "Relu" and before and before.type.startswith(("BiasAdd", "FusedBatch")):
            break  # These are fused instead.
        ref = maker.inputs[0]
    return ref
