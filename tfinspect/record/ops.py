"""What is known about each op: how values flow through it, and why it gives NaN or Inf.

Texts are format strings. `{a}` and `{b}` are a birth's operands, `{rows}` says where in the
batch it is (or is empty), and `{limit}` names the dtype's largest number. `{tiny}` and `{near_one}`
are numbers that the op's dtype can tell from 0 and from 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

Flow = Literal[
    "each",  # Each output element comes from the broadcast inputs' elements at the same place.
    "select",  # The same, but only from the input that the condition picks.
    "move",  # Elements are copied to other places, unchanged.
    "reduce",  # Axes given by input 1 are summed up.
    "last_axis",  # Each element depends on its neighbours along the last axis.
    "mix",  # Anything else.
]

Passes = Literal[
    "copy",  # It hands a value on, at most in another dtype.
    "sum",
    "difference",
    "product",
    "quotient",
    "power",  # It gives 0 only for 0, and grows with its operand's size.
    "weighted",  # A sum of products.
    "spectrum",  # A Fourier transform along the last axis.
    "bound",  # It picks one of its operands, or a limit.
    "positive",  # In exact arithmetic it never gives 0.
    "squash",  # In exact arithmetic it never gives its limit, 1 or -1.
    "steps",  # It rounds on purpose.
    "test",
    "marks",  # It gives 0 except in a few places.
    "lookup",  # It gives ids or positions.
    "size",
    "draw",
]


@dataclass(frozen=True, slots=True)
class Failure:
    """One way in which an op gives NaN or an infinity."""

    when: Callable[[float, float], bool]
    text: str


@dataclass(frozen=True, slots=True)
class Accepts:
    """The range that an operand must lie in. The op or its slope may fail at 0 or at an end."""

    low: float = -math.inf
    high: float = math.inf
    guard: str = ""
    """How to keep a value in it."""
    operand: int = 0

    def excess(self, value: float) -> float:
        return max(self.low - value, value - self.high, 0.0)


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
    causes: tuple[Failure, ...] = ()
    gradient: tuple[str, str] | None = None
    """Why its gradient fails where the op itself is finite, and how to mend its operand."""
    passes: Passes | None = None
    """How an unfit value gets through it, beyond what `flow` says."""
    accepts: Accepts | None = None
    indexing: Indexing | None = None
    xla_differs: Literal["always", "on_nan"] | None = None
    """When XLA's version gives another answer than the plain kernel."""
    keeps_rows: bool = True
    """False if the output has no batch axis, whatever its shape."""
    decision: str | None = None
    """What users call it, if it makes an ordinary result out of a NaN in its first input."""
    swallows: str | None = None
    """The same for an op that is too common to be tested at every step, or whose kernels differ."""
    tests_for_nan: bool = False
    drops: bool = False
    """It is a way to mask a value on purpose: it leaves out a NaN where another input says so."""
    zero_masks: bool = False
    """Where one of its two operands is 0, a finite value in the other has no effect."""
    reserves_from: int | None = None
    """The first of its reserve outputs. On a GPU they are raw bytes, though typed as floats."""


def _always(a: float, b: float) -> bool:
    return True


_FLOOR = "keras.ops.maximum(x, {tiny})"
_POSITIVE = Accepts(0, guard=_FLOOR)
_DIVISOR = Accepts(guard="keras.ops.divide_no_nan")
_UNIT = Accepts(-1, 1, "keras.ops.clip(x, -{near_one}, {near_one})")
_UNDER_ROOT = "add a small constant under the root, as in sqrt(x + {tiny})"

_LOG = (
    Failure(lambda a, b: a == 0, "The log of 0{rows} is -inf."),
    Failure(lambda a, b: a < 0, "The log of a negative number, {a}{rows}, is NaN."),
)
_DIVIDE = (
    Failure(lambda a, b: a == b == 0, "It divides 0 by 0{rows}."),
    Failure(lambda a, b: b == 0, "It divides {a} by 0{rows}."),
    Failure(lambda a, b: math.isinf(a) and math.isinf(b), "It divides {a} by {b}{rows}."),
    Failure(_always, "Dividing {a} by {b}{rows} goes beyond {limit}."),
)
_DIVISOR_SLOPE = (
    "The divisor is 0 or close to it{rows}.",
    "keep the divisor's size at {tiny} or more before dividing",
)
_ROOT = Failure(lambda a, b: a < 0, "The square root of a negative number, {a}{rows}, is NaN.")
_ROOT_SLOPE = ("The square root is taken of 0{rows}, where its slope is infinite.", _UNDER_ROOT)
_EXP = Failure(_always, "The exponential of {a}{rows} goes beyond {limit}.")
_BOTH_INFINITE = Failure(
    lambda a, b: math.isinf(a) and math.isinf(b),
    "Infinities cancel{rows}: {a} and {b} give inf - inf, which is NaN.",
)
_ZERO_TIMES_INF = Failure(lambda a, b: 0 in (a, b), "It multiplies {a} by {b}{rows}, which is NaN.")
_POWER = (
    Failure(
        lambda a, b: a < 0 and b % 1 != 0, "A negative base, {a}{rows}, has no real power {b}."
    ),
    Failure(lambda a, b: a == 0, "0 to the power {b}{rows} divides by 0."),
)
_POWER_SLOPE = (
    "The base is 0 or close to it{rows}, and the gradient raises it to a negative power.",
    "build a whole power by multiplying, as in x * x; for any other, add {tiny} to the base",
)
_SOFTMAX = (
    Failure(lambda a, b: b == -math.inf, "Every score{rows} is -inf, so softmax divides 0 by 0."),
    Failure(lambda a, b: b == math.inf, "A score{rows} is +inf, so softmax computes inf - inf."),
)
_OUTSIDE_UNIT = Failure(_always, "It is finite only between -1 and 1, and gets {a}{rows}.")
_UNIT_SLOPE = (
    "Its argument is 1 or -1{rows}, where its slope is infinite.",
    f"keep the argument just inside them, with {_UNIT.guard}",
)
_PHASE_SLOPE = (
    "The angle is taken of exactly 0{rows}, where it has no slope.",
    "add a small constant such as 0.01 to the value before taking its angle",
)
_SINGULAR = (Failure(_always, "The matrix{rows} is singular or not positive definite."),)
_SPECTRUM_SLOPE = (
    "The matrix{rows} has equal or zero singular values, where the slope is undefined.",
    "add a little noise to the matrix",
)
_NO_ALIGNMENT = Failure(
    _always,
    "A label{rows} has no alignment: it needs a time step for each of its characters, and one "
    "more between two that are the same.",
)


def _rows(names: str, facts: OpFacts) -> dict[str, OpFacts]:
    return dict.fromkeys(names.split(), facts)


def _each(passes: Passes | None = None, *causes: Failure, **more: Any) -> OpFacts:
    return OpFacts("each", causes, passes=passes, **more)


_SEGMENTS = OpFacts(passes="sum", indexing=Indexing(1, 2, "segments"), keeps_rows=False)

OPS: dict[str, OpFacts] = {
    **_rows(
        "Identity Snapshot StopGradient PreventGradient EnsureShape CheckNumerics CheckNumericsV2",
        _each("copy"),
    ),
    **_rows(
        "ReadVariableOp AssignVariableOp _EagerConst IdentityN TensorListGetItem TensorListPopBack"
        " TensorListStack OptionalGetValue",
        OpFacts(passes="copy"),
    ),
    "ResourceGather": OpFacts(passes="copy", indexing=Indexing(1, 0)),
    **_rows(
        "Sin Cos Tan Atan Asinh Selu Real Imag Conj Complex TanhGrad SigmoidGrad"
        " LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad ReciprocalGrad",
        _each(),
    ),
    "Neg": _each("product"),
    "MulNoNan": _each("product", drops=True, zero_masks=True),
    **_rows("Abs Square ComplexAbs", _each("power")),
    **_rows("Floor Ceil Round Rint", _each("steps")),
    "Sign": _each("steps", swallows="a sign"),
    **_rows("Sigmoid Softplus Erfc", _each("positive")),
    **_rows("Tanh Softsign Erf Elu", _each("squash")),
    **_rows(
        "Equal NotEqual Less LessEqual Greater GreaterEqual ApproximateEqual",
        _each("test", swallows="a comparison"),
    ),
    **_rows("LogicalOr LogicalNot", _each("test")),
    "LogicalAnd": _each("test", zero_masks=True),
    **_rows("IsNan IsInf IsFinite", _each(tests_for_nan=True)),
    "Bitcast": OpFacts(tests_for_nan=True),
    **_rows("Any All", OpFacts(passes="test")),
    "BiasAdd": _each("sum"),
    "Cast": _each("copy", decision="a cast to integers"),
    "Bucketize": _each("lookup", decision="a bucketing"),
    **_rows("LowerBound UpperBound", OpFacts(swallows="a search among boundaries")),
    "ArgMax": OpFacts("reduce", passes="lookup", decision="argmax"),
    "ArgMin": OpFacts("reduce", passes="lookup", decision="argmin"),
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
    **_rows("Relu Relu6", _each("bound", xla_differs="on_nan", swallows="a ReLU")),
    "Maximum": _each("bound", xla_differs="on_nan", swallows="a maximum"),
    "Minimum": _each("bound", xla_differs="on_nan", swallows="a minimum"),
    "ClipByValue": _each("bound", xla_differs="on_nan", swallows="a clip"),
    **_rows("ReluGrad Relu6Grad", _each("bound")),
    "LeakyRelu": _each(xla_differs="on_nan", swallows="a leaky ReLU"),
    "SqrtGrad": _each(accepts=_POSITIVE, xla_differs="always"),
    "RsqrtGrad": _each(xla_differs="always"),
    **_rows("Add AddV2 AddN AssignAddVariableOp", _each("sum", _BOTH_INFINITE)),
    **_rows("Sub SquaredDifference AssignSubVariableOp", _each("difference", _BOTH_INFINITE)),
    "Mul": _each("product", _ZERO_TIMES_INF, zero_masks=True),
    **_rows(
        "RealDiv Div FloorDiv FloorMod Mod DivNoNan Xdivy",
        _each("quotient", *_DIVIDE, gradient=_DIVISOR_SLOPE, accepts=replace(_DIVISOR, operand=1)),
    ),
    **_rows(
        "Reciprocal Inv",
        _each("quotient", Failure(_always, "It divides 1 by {a}{rows}."), accepts=_DIVISOR),
    ),
    "Log": _each(
        None,
        *_LOG,
        gradient=(
            "The log is taken of 0 or nearly 0{rows}, where its slope is infinite.",
            f"keep the argument positive, with {_FLOOR}",
        ),
        accepts=_POSITIVE,
    ),
    "Log1p": _each(
        None,
        Failure(_always, "log1p needs more than -1, and gets {a}{rows}."),
        accepts=Accepts(-1, guard="keras.ops.maximum(x, -{near_one})"),
    ),
    "Xlogy": _each(
        None,
        Failure(lambda a, b: b <= 0, "Its log gets {b}{rows}."),
        accepts=replace(_POSITIVE, operand=1),
    ),
    "Xlog1py": _each(
        None,
        Failure(lambda a, b: b <= -1, "Its log1p gets {b}{rows}."),
        accepts=Accepts(-1, guard="keras.ops.maximum(y, -{near_one})", operand=1),
    ),
    "Sqrt": _each("power", _ROOT, gradient=_ROOT_SLOPE, accepts=_POSITIVE),
    "Rsqrt": _each(
        "quotient",
        _ROOT,
        Failure(_always, "It divides 1 by the square root of {a}{rows}."),
        gradient=("The argument is so near 0{rows} that its slope overflows.", _UNDER_ROOT),
        accepts=_POSITIVE,
    ),
    "Pow": _each("power", *_POWER, gradient=_POWER_SLOPE, accepts=_POSITIVE),
    "Exp": _each("positive", _EXP),
    **_rows("Expm1 Sinh Cosh", _each(None, _EXP)),
    **_rows(
        "Acos Asin Atanh Erfinv", _each(None, _OUTSIDE_UNIT, gradient=_UNIT_SLOPE, accepts=_UNIT)
    ),
    "Acosh": _each(
        None,
        Failure(_always, "acosh needs at least 1, and gets {a}{rows}."),
        gradient=(
            "Its argument is 1{rows}, where its slope is infinite.",
            "keep the argument above 1, with keras.ops.maximum(x, 1 / {near_one})",
        ),
        accepts=Accepts(1, guard="keras.ops.maximum(x, 1 / {near_one})"),
    ),
    **_rows("Atan2 Angle", _each(gradient=_PHASE_SLOPE)),
    **_rows(
        "Lgamma Digamma",
        _each(None, Failure(_always, "It has a pole at {a}{rows}."), accepts=_POSITIVE),
    ),
    **_rows("Select SelectV2", OpFacts("select", drops=True)),
    "Softmax": OpFacts("last_axis", _SOFTMAX, passes="positive"),
    "LogSoftmax": OpFacts("last_axis", _SOFTMAX),
    **_rows("Sum Mean", OpFacts("reduce", (_BOTH_INFINITE,), passes="sum")),
    "Prod": OpFacts("reduce", passes="product"),
    "EuclideanNorm": OpFacts("reduce", gradient=_ROOT_SLOPE, passes="power"),
    "Max": OpFacts("reduce", passes="bound", xla_differs="on_nan", swallows="a maximum"),
    "Min": OpFacts("reduce", passes="bound", xla_differs="on_nan", swallows="a minimum"),
    **_rows("Cumsum AvgPool AvgPool3D SegmentSum SegmentMean", OpFacts(passes="sum")),
    **_rows("SegmentMax SegmentMin", OpFacts(passes="bound", swallows="a segment's extreme")),
    **_rows("FFT IFFT RFFT IRFFT", OpFacts(passes="spectrum")),
    "Cumprod": OpFacts(passes="product"),
    **_rows(
        "MatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv Conv2D Conv3D DepthwiseConv2dNative"
        " Conv2DBackpropInput Conv3DBackpropInputV2",
        OpFacts(passes="weighted"),
    ),
    **_rows("OneHot Bincount DenseBincount", OpFacts(passes="marks")),
    **_rows(
        "LookupTableFindV2 StringToHashBucketFast StringToHashBucketStrong Range",
        OpFacts(passes="lookup"),
    ),
    **_rows(
        "RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal RandomGamma"
        " RandomPoissonV2",
        OpFacts(passes="draw"),
    ),
    **_rows("CTCLoss CTCLossV2", OpFacts(causes=(_NO_ALIGNMENT,))),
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
        "ResourceScatterUpdate ResourceScatterAdd ResourceScatterSub"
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
    **_rows(
        "UnsortedSegmentMin UnsortedSegmentMax",
        replace(_SEGMENTS, passes="bound", xla_differs="always", swallows="a segment's extreme"),
    ),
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
            Failure(
                lambda a, b: not 0 <= a < b,
                "The label {a}{rows} is out of range: there are {b} classes, numbered from 0.",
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
    **_rows(
        "MaxPool MaxPoolV2 MaxPool3D MaxPoolWithArgmax",
        OpFacts(passes="bound", xla_differs="on_nan", swallows="a max pooling"),
    ),
    **_rows(
        "StatelessRandomGetKeyCounter StatelessRandomUniformV2 StatelessRandomNormalV2"
        " StatelessTruncatedNormalV2 StatelessRandomUniformIntV2"
        " StatelessRandomUniformFullIntV2 StatelessRandomGammaV3 StatelessShuffle",
        OpFacts(passes="draw", xla_differs="always"),
    ),
    **_rows(
        "BiasAddGrad Conv2DBackpropFilter Conv3DBackpropFilterV2 L2Loss"
        " DepthwiseConv2dNativeBackpropFilter Where",
        OpFacts(keeps_rows=False),
    ),
    **_rows("Shape ShapeN Size Rank", OpFacts(passes="size", keeps_rows=False)),
}

for _name in ("DivNoNan", "Xdivy", "Xlogy", "Xlog1py"):
    OPS[_name] = replace(OPS[_name], drops=True)
for _name in ("Elu", "Selu", "Sigmoid", "Tanh"):
    OPS[_name] = replace(OPS[_name], swallows="an activation")

_UNKNOWN = OpFacts()
_SPOKEN = {
    "EagerPyFunc": "tf.py_function",
    "PyFunc": "tf.numpy_function",
    "PyFuncStateless": "tf.numpy_function",
}


def spoken(op_type: str) -> str:
    """An op's type, or what the user wrote to get it."""
    return _SPOKEN.get(op_type, op_type)


def facts_of(op_type: str) -> OpFacts:
    return OPS.get(op_type, _UNKNOWN)
