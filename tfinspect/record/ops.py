"""What is known about each op: how values flow through it, and why it gives NaN or Inf.

Texts are format strings. `{a}` and `{b}` are a birth's operands, `{rows}` says where in the
batch it is (or is empty), and `{limit}` names the dtype's largest number.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

Flow = Literal[
    "each",  # Each output element comes from the broadcast inputs' elements at the same place.
    "select",  # The same, but only from the input that the condition picks.
    "move",  # Elements are copied to other places, unchanged.
    "reduce",  # Axes given by input 1 are summed up.
    "last_axis",  # Each element depends on its neighbours along the last axis.
    "mix",  # Anything else.
]


@dataclass(frozen=True, slots=True)
class Cause:
    when: Callable[[float, float], bool]
    why: str
    fix: str


@dataclass(frozen=True, slots=True)
class Indexing:
    """Which input holds indices, and which gives their bound."""

    indices: int
    bound: int
    kind: Literal["rows", "axis", "nd", "nd_shape", "segments", "classes"] = "rows"
    also: "Indexing | None" = None
    """A second input with indices, under a bound of its own."""


@dataclass(frozen=True, slots=True)
class OpFacts:
    flow: Flow = "mix"
    causes: tuple[Cause, ...] = ()
    gradient: tuple[str, str] | None = None
    """Why its gradient fails where the op itself is finite, and the fix."""
    indexing: Indexing | None = None
    xla_differs: Literal["always", "on_nan"] | None = None
    """When XLA's version gives another answer than the plain kernel."""
    keeps_rows: bool = True
    """False if the output has no batch axis, whatever its shape."""
    decision: str | None = None
    """What users call it, if it makes an ordinary result out of a NaN in its first input."""
    reserves_from: int | None = None
    """The first of its reserve outputs. On a GPU they are raw bytes, though typed as floats."""


def _always(a: float, b: float) -> bool:
    return True


_POSITIVE = "keep the argument positive, for example with keras.ops.maximum(x, 1e-7)"
_DIVISOR = "keep the divisor away from 0: add a small constant, or use keras.ops.divide_no_nan"
_MASK = "mask with a large finite number such as -1e9, or pick values with keras.ops.where"
_UNDER_ROOT = "add a small constant under the root, as in sqrt(x + 1e-12)"
_CLIP = "clip the argument to just inside -1 and 1"

_LOG = (
    Cause(lambda a, b: a == 0, "The log of 0{rows} is -inf.", _POSITIVE),
    Cause(lambda a, b: a < 0, "The log of a negative number, {a}{rows}, is NaN.", _POSITIVE),
)
_DIVIDE = (
    Cause(lambda a, b: a == b == 0, "It divides 0 by 0{rows}.", _DIVISOR),
    Cause(lambda a, b: b == 0, "It divides {a} by 0{rows}.", _DIVISOR),
    Cause(lambda a, b: math.isinf(a) and math.isinf(b), "It divides {a} by {b}{rows}.", _MASK),
    Cause(_always, "Dividing {a} by {b}{rows} goes beyond {limit}.", _DIVISOR),
)
_ROOT = Cause(
    lambda a, b: a < 0,
    "The square root of a negative number, {a}{rows}, is NaN.",
    "keep the argument at or above 0, for example with keras.ops.maximum(x, 1e-12)",
)
_ROOT_SLOPE = ("The square root is taken of 0{rows}, where its slope is infinite.", _UNDER_ROOT)
_EXP = Cause(
    _always,
    "The exponential of {a}{rows} goes beyond {limit}.",
    "clip the argument, subtract its maximum first, or use softplus or logsumexp",
)
_BOTH_INFINITE = Cause(
    lambda a, b: math.isinf(a) and math.isinf(b),
    "Infinities cancel{rows}: {a} and {b} give inf - inf, which is NaN.",
    _MASK,
)
_ZERO_TIMES_INF = Cause(
    lambda a, b: 0 in (a, b), "It multiplies {a} by {b}{rows}, which is NaN.", _MASK
)
_POWER = (
    Cause(
        lambda a, b: a < 0 and b % 1 != 0,
        "A negative base, {a}{rows}, has no real power {b}.",
        "keep the base at or above 0, or take the power of its absolute value",
    ),
    Cause(lambda a, b: a == 0, "0 to the power {b}{rows} divides by 0.", _POSITIVE),
)
_SOFTMAX = (
    Cause(
        lambda a, b: b == -math.inf,
        "Every score{rows} is -inf, so softmax divides 0 by 0.",
        "drop empty sequences, or mask with a large finite number",
    ),
    Cause(
        lambda a, b: b == math.inf,
        "A score{rows} is +inf, so softmax computes inf - inf.",
        "keep the scores finite: scale or clip them",
    ),
)
_OUTSIDE_UNIT = Cause(_always, "It is finite only between -1 and 1, and gets {a}{rows}.", _CLIP)
_UNIT_SLOPE = ("Its argument is 1 or -1{rows}, where its slope is infinite.", _CLIP)
_PHASE_SLOPE = (
    "The angle is taken of exactly 0{rows}, where it has no slope.",
    "add a small constant to the value before taking its angle",
)
_SINGULAR = (
    Cause(
        _always,
        "The matrix{rows} is singular or not positive definite.",
        "add a small constant to the diagonal, as in m + 1e-6 * eye(n)",
    ),
)
_SPECTRUM_SLOPE = (
    "The matrix{rows} has equal or zero singular values, where the slope is undefined.",
    "add a little noise or a small constant to the diagonal",
)
_POLE = Cause(_always, "It has a pole at {a}{rows}.", _POSITIVE)


def _rows(names: str, facts: OpFacts) -> dict[str, OpFacts]:
    return dict.fromkeys(names.split(), facts)


def _each(*causes: Cause, gradient: tuple[str, str] | None = None) -> OpFacts:
    return OpFacts("each", causes, gradient)


_SEGMENTS = OpFacts(indexing=Indexing(1, 2, "segments"), keeps_rows=False)

OPS: dict[str, OpFacts] = {
    **_rows(
        "Identity Snapshot StopGradient PreventGradient EnsureShape CheckNumerics Neg Abs"
        " Square Sign Floor Ceil Round Rint Sin Cos Tan Atan Tanh Asinh Sigmoid Softplus Softsign"
        " Elu Selu Erf Erfc Real Imag Conj Complex ComplexAbs Equal NotEqual Less LessEqual"
        " Greater GreaterEqual LogicalAnd LogicalOr LogicalNot TanhGrad SigmoidGrad ReluGrad"
        " Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad ReciprocalGrad"
        " MulNoNan BiasAdd CheckNumericsV2",
        _each(),
    ),
    "Cast": OpFacts("each", decision="a cast to integers"),
    "ArgMax": OpFacts("reduce", decision="argmax"),
    "ArgMin": OpFacts("reduce", decision="argmin"),
    **_rows("TopK TopKV2", OpFacts("last_axis", decision="a top-k or sort")),
    **_rows("InTopK InTopKV2 ApproxTopK", OpFacts(decision="a top-k")),
    "NthElement": OpFacts(decision="a sort"),
    "Multinomial": OpFacts("last_axis", decision="categorical sampling"),
    "StatelessMultinomial": OpFacts(
        "last_axis", xla_differs="always", decision="categorical sampling"
    ),
    **_rows(
        "CudnnRNN CudnnRNNV2 CudnnRNNV3 FusedBatchNormV3 FusedBatchNormGradV3",
        OpFacts(reserves_from=3),
    ),
    **_rows(
        "Relu Relu6 LeakyRelu Maximum Minimum ClipByValue", OpFacts("each", xla_differs="on_nan")
    ),
    **_rows("SqrtGrad RsqrtGrad", OpFacts("each", xla_differs="always")),
    **_rows(
        "Add AddV2 AddN Sub SquaredDifference AssignAddVariableOp AssignSubVariableOp",
        _each(_BOTH_INFINITE),
    ),
    "Mul": _each(_ZERO_TIMES_INF),
    **_rows(
        "RealDiv Div FloorDiv FloorMod Mod DivNoNan Xdivy",
        _each(*_DIVIDE, gradient=("The divisor is 0 or close to it{rows}.", _DIVISOR)),
    ),
    **_rows("Reciprocal Inv", _each(Cause(_always, "It divides 1 by {a}{rows}.", _DIVISOR))),
    "Log": _each(
        *_LOG, gradient=("The log is taken of 0{rows}, where its slope is infinite.", _POSITIVE)
    ),
    "Log1p": _each(
        Cause(
            _always,
            "log1p needs more than -1, and gets {a}{rows}.",
            "replace marker values such as -1 or -999 first, or clip the argument",
        )
    ),
    **_rows(
        "Xlogy Xlog1py",
        _each(Cause(lambda a, b: b <= 0, "Its log gets {b}{rows}.", _POSITIVE)),
    ),
    "Sqrt": _each(_ROOT, gradient=_ROOT_SLOPE),
    "Rsqrt": _each(
        _ROOT,
        Cause(_always, "It divides 1 by the square root of {a}{rows}.", _UNDER_ROOT),
        gradient=("The argument is so near 0{rows} that its slope overflows.", _UNDER_ROOT),
    ),
    "Pow": _each(
        *_POWER,
        gradient=(
            "The base is 0{rows}, where a power below 1 has an infinite slope.",
            "add a small constant to the base",
        ),
    ),
    **_rows("Exp Expm1 Sinh Cosh", _each(_EXP)),
    **_rows("Acos Asin Atanh Erfinv", _each(_OUTSIDE_UNIT, gradient=_UNIT_SLOPE)),
    "Acosh": _each(
        Cause(_always, "acosh needs at least 1, and gets {a}{rows}.", "clip the argument above 1"),
        gradient=("Its argument is 1{rows}, where its slope is infinite.", "clip it above 1"),
    ),
    **_rows("Atan2 Angle", _each(gradient=_PHASE_SLOPE)),
    **_rows("Lgamma Digamma", _each(_POLE)),
    **_rows("Select SelectV2", OpFacts("select")),
    **_rows("Softmax LogSoftmax", OpFacts("last_axis", _SOFTMAX)),
    **_rows("Sum Mean", OpFacts("reduce", (_BOTH_INFINITE,))),
    "Prod": OpFacts("reduce"),
    "EuclideanNorm": OpFacts("reduce", gradient=_ROOT_SLOPE),
    **_rows("Max Min", OpFacts("reduce", xla_differs="on_nan")),
    **_rows(
        "Reshape ExpandDims Squeeze Transpose ConcatV2 Pack Unpack Split SplitV Slice StridedSlice"
        " StridedSliceGrad Tile BroadcastTo Pad PadV2 MirrorPad ReverseV2 ReverseSequence Roll"
        " MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3 MatrixBandPart SpaceToBatchND"
        " BatchToSpaceND DepthToSpace SpaceToDepth Fill",
        OpFacts("move"),
    ),
    "Gather": OpFacts("move", indexing=Indexing(1, 0)),
    "GatherV2": OpFacts("move", indexing=Indexing(1, 0, "axis")),
    "GatherNd": OpFacts("move", indexing=Indexing(1, 0, "nd")),
    **_rows(
        "ResourceGather ResourceScatterUpdate ResourceScatterAdd ResourceScatterSub"
        " ResourceScatterMul ResourceScatterDiv ResourceScatterMin ResourceScatterMax",
        OpFacts(indexing=Indexing(1, 0)),
    ),
    **_rows(
        "ResourceGatherNd ResourceScatterNdUpdate ResourceScatterNdAdd ResourceScatterNdSub"
        " ResourceScatterNdMin ResourceScatterNdMax"
        " TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax",
        OpFacts(indexing=Indexing(1, 0, "nd")),
    ),
    "ScatterNd": OpFacts(indexing=Indexing(0, 2, "nd_shape")),
    **_rows("UnsortedSegmentSum UnsortedSegmentProd", _SEGMENTS),
    **_rows("UnsortedSegmentMin UnsortedSegmentMax", replace(_SEGMENTS, xla_differs="always")),
    **_rows(
        "SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", OpFacts(indexing=Indexing(1, 0))
    ),
    **_rows(
        "SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments"
        " SparseSegmentSqrtNWithNumSegments",
        OpFacts(indexing=Indexing(1, 0, also=Indexing(2, 3, "segments"))),
    ),
    "SparseSoftmaxCrossEntropyWithLogits": OpFacts(
        causes=(
            Cause(
                lambda a, b: not 0 <= a < b,
                "The label {a}{rows} is out of range: there are {b} classes, numbered from 0.",
                "number the labels from 0, or widen the output layer",
            ),
        ),
        indexing=Indexing(1, 0, "classes"),
        xla_differs="always",
    ),
    "Cholesky": OpFacts(causes=_SINGULAR, xla_differs="always"),
    **_rows(
        "MatrixInverse MatrixSolve MatrixTriangularSolve LogMatrixDeterminant",
        OpFacts(causes=_SINGULAR),
    ),
    **_rows("Svd SelfAdjointEigV2 Qr", OpFacts(gradient=_SPECTRUM_SLOPE)),
    "MaxPool": OpFacts(xla_differs="on_nan"),
    **_rows(
        "StatelessRandomGetKeyCounter StatelessRandomUniformV2 StatelessRandomNormalV2"
        " StatelessTruncatedNormalV2 StatelessRandomUniformIntV2"
        " StatelessRandomUniformFullIntV2 StatelessRandomGammaV3 StatelessShuffle",
        OpFacts(xla_differs="always"),
    ),
    **_rows(
        "BiasAddGrad Conv2DBackpropFilter Conv3DBackpropFilterV2 L2Loss"
        " DepthwiseConv2dNativeBackpropFilter Shape ShapeN Size Rank Where",
        OpFacts(keeps_rows=False),
    ),
}

_UNKNOWN = OpFacts()


def facts_of(op_type: str) -> OpFacts:
    return OPS.get(op_type, _UNKNOWN)
