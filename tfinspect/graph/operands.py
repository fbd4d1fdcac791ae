"""What can be told about an op's operand or result from the graph alone."""

from collections.abc import Collection

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Body, Op


def may_be_nan(ref: str, body: Body) -> bool:
    """Whether a tensor could hold a NaN, so that it is worth a test at every step.

    Plain arithmetic on whole numbers, constants and noise cannot, as with labels or sizes.
    """
    seen, pending = {ref}, [ref]
    while pending:
        op = body.makers.get(ref := pending.pop())
        if op is None:
            return True
        if op.type == "Cast" and not _is_float(op.attrs["SrcT"]):
            continue
        is_noise = op.facts.passes == "draw" and "Uniform" in op.type
        if op.type == "Const" or is_noise or not _is_float(op.dtypes[op.outputs.index(ref)]):
            continue
        facts = op.facts
        is_total = facts.passes in ("sum", "difference", "product") and op.type != "Mean"
        scales = op.type == "RealDiv" and body.constant(op.inputs[1]) is not None
        if facts.flow == "mix" or (facts.causes and not (scales or is_total)):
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
        indexing = later.facts.indexing
        if indexing and indexing.kind != "segments" and later.inputs[indexing.indices] in refs:
            return not later.attrs.get("bad_indices_policy")
        # Keras wraps negative ids, with `where(ids < 0, ids + size, ids)`.
        wraps = later.type == "SelectV2" and refs.issuperset(later.inputs[1:])
        widens = later.type == "Cast" and later.attrs["DstT"] == tf.int64
        if wraps or widens or later.facts.same_values or later.type == "AddV2":
            refs.update(later.outputs)
    return False


def as_optimised(op: Op, body: Body) -> str:
    """The tensor that an op really reads. Grappler turns `argmax(sigmoid(x))` into `argmax(x)`.

    It does so only while nothing else reads the sigmoid, so a tap there could change the result.
    """
    ref = op.inputs[0]
    while op.type in ("ArgMax", "ArgMin") and body.readers[ref] == 1:
        maker = body.makers.get(ref)
        if maker is None or not maker.facts.monotonic:
            break
        before = body.maker(maker.inputs[0])
        if maker.type == "Relu" and before and before.type.startswith(("BiasAdd", "FusedBatch")):
            break  # These are fused instead.
        ref = maker.inputs[0]
    return ref


def exposed_to_swallowing(body: Body, sources: Collection[Op]) -> list[str]:
    """The tensors in which a NaN from these ops would enter a layer's product, a bound or a test.

    They are the last places to look for it, since the next kernel may be fused with a ReLU. A test
    there leaves the arithmetic before and after it to be rewritten and fused as it was, and does
    not see a NaN that a `where` has dropped on the way.
    """
    suspect: set[str] = set()
    exposed: dict[str, None] = {}
    for op in (op for op in body.ops if op in body.live and not op.facts.shape_only):
        read = [ref for ref in op.inputs if ref in suspect]
        if read and _begins_a_kernel(op, body):
            exposed.update(dict.fromkeys(read))
        elif op in sources or (read and not op.facts.tests_for_nan):
            floats = zip(op.outputs, op.dtypes, strict=True)
            suspect.update(ref for ref, dtype in floats if tf.as_dtype(dtype).is_floating)
    return [*exposed, *(ref for ref in body.returns if ref in suspect)]


def _begins_a_kernel(op: Op, body: Body) -> bool:
    """Whether the op may swallow a NaN, or be fused with later ops that do."""
    facts = op.facts
    if facts.flow == "mix" or facts.passes in ("bound", "test") or op.type == "Pad":
        return True
    makers = filter(None, map(body.maker, op.inputs)) if facts.passes == "sum" else ()
    return any(
        maker.type == "BiasAdd" or maker.facts.flow == "mix" for maker in makers if maker.inputs
    )


def can_leave_its_domain(op: Op, body: Body) -> bool:
    """Whether it is a log, a root, a division or the like, of something that is no constant."""
    accepts = op.facts.accepts
    if accepts is None or body.constant(op.inputs[accepts.operand]) is not None:
        return False
    exponent = body.constant(op.inputs[1]) if op.type == "Pow" else None
    return exponent is None or bool((exponent % 1).any())
