"""The rows of the table of ops. `facts.py` says what each column means."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tfinspect.record.ops.facts import Accepts, Failure, Indexing, OpFacts, Passes


def _always(a: float, b: float) -> bool:
    return True


_POSITIVE = Accepts(0, guard="keras.ops.maximum(x, {tiny})")
_DIVISOR = Accepts(guard="keras.ops.divide_no_nan")
_UNIT = Accepts(-1, 1, "keras.ops.clip(x, -{near_one}, {near_one})")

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
_DIVISOR_SLOPE = "The divisor is 0 or close to it{rows}."
_ROOT = Failure(lambda a, b: a < 0, "The square root of a negative number, {a}{rows}, is NaN.")
_ROOT_SLOPE = "The square root is taken of 0{rows}, where its slope is infinite."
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
_POWER_SLOPE = "The base is 0 or close to it{rows}, and the gradient raises it to a negative power."
_SOFTMAX = (
    Failure(lambda a, b: b == -math.inf, "Every score{rows} is -inf, so softmax divides 0 by 0."),
    Failure(lambda a, b: b == math.inf, "A score{rows} is +inf, so softmax computes inf - inf."),
)
_OUTSIDE_UNIT = Failure(_always, "It is finite only between -1 and 1, and gets {a}{rows}.")
_UNIT_SLOPE = "Its argument is 1 or -1{rows}, where its slope is infinite."
_PHASE_SLOPE = "The angle is taken of exactly 0{rows}, where it has no slope."
_SINGULAR = (Failure(_always, "The matrix{rows} is singular or not positive definite."),)
_SPECTRUM_SLOPE = (
    "The matrix{rows} has equal or zero singular values, where the slope is undefined."
)
_FOR_EXP = "use expm1(x) in place of exp(x) - 1"
_FOR_ELU = "use softplus(x) in place of elu(x) + 1, and work with its log where it gets small"
_FOR_TANH = (
    "work from what goes into the tanh: 1 - tanh(x) is 2 * sigmoid(-2 * x), and 1 + tanh(x) "
    "is 2 * sigmoid(2 * x), so their logs follow from log_sigmoid"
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


def _levelling(passes: Passes | None, *causes: Failure, **more: Any) -> OpFacts:
    return _each(passes, *causes, monotonic=True, levels_off=True, **more)


def _is_reserve(slot: int, attrs: Mapping[str, Any]) -> bool:
    """On a GPU, the outputs from 3 on are cuDNN's workspace."""
    return slot >= 3


def _is_no_cell_state(slot: int, attrs: Mapping[str, Any]) -> bool:
    """Only an LSTM has a cell state. For a GRU, output 2 is allocated and never written."""
    return slot == 2 and attrs.get("rnn_mode", "lstm") not in ("lstm", b"lstm")


def _is_reserve_or_no_cell_state(slot: int, attrs: Mapping[str, Any]) -> bool:
    return _is_reserve(slot, attrs) or _is_no_cell_state(slot, attrs)


_ACTIVATION = "an activation"
_BOUND = _each("bound", xla_differs="on_non_finite")
_CLIP = replace(_BOUND, clips=True)
_RELU = replace(_BOUND, swallows="a ReLU", monotonic=True, levels_off=True, never_negative=True)
_EXTREME = OpFacts("reduce", passes="bound", xla_differs="on_non_finite")
_QUOTIENT = _each(
    "quotient", *_DIVIDE, gradient=_DIVISOR_SLOPE, accepts=replace(_DIVISOR, operand=1)
)
_INSIDE_UNIT = _each(None, _OUTSIDE_UNIT, gradient=_UNIT_SLOPE, accepts=_UNIT)
_DECOMPOSITION = OpFacts(gradient=_SPECTRUM_SLOPE, xla_differs="on_non_finite")
_SEGMENTS = OpFacts(passes="sum", indexing=Indexing(1, 2, "segments"), keeps_rows=False)

OPS: dict[str, OpFacts] = {
    # Ops that hand a value on.
    "Identity": _each("copy", same_values=True, monotonic=True),
    **_rows("Snapshot StopGradient PreventGradient EnsureShape", _each("copy", same_values=True)),
    **_rows(
        "CheckNumerics CheckNumericsV2", _each("copy", check="check_numerics", repeatable=True)
    ),
    "Assert": OpFacts(check="an assertion"),
    **_rows(
        "_EagerConst IdentityN TensorListGetItem TensorListPopBack TensorListStack"
        " OptionalGetValue",
        OpFacts(passes="copy"),
    ),
    "Cast": _each("copy", decision="a cast to integers", overflow="The value {a}"),
    # Arithmetic on each element.
    **_rows("Add AddV2", _each("sum", _BOTH_INFINITE, overflow="Adding {a} and {b}")),
    "AddN": _each("sum", _BOTH_INFINITE),
    "BiasAdd": _each("sum"),
    "Sub": _each("difference", _BOTH_INFINITE),
    "SquaredDifference": _each("difference", _BOTH_INFINITE, never_negative=True),
    "Neg": _each("product", monotonic=True),
    "Mul": _each("product", _ZERO_TIMES_INF, overflow="Multiplying {a} by {b}", zero_masks=True),
    "MulNoNan": _each("product", drops=True, zero_masks=True),
    **_rows("RealDiv Div FloorDiv FloorMod Mod", _QUOTIENT),
    **_rows("DivNoNan Xdivy", replace(_QUOTIENT, drops=True)),
    **_rows(
        "Reciprocal Inv",
        _each("quotient", Failure(_always, "It divides 1 by {a}{rows}."), accepts=_DIVISOR),
    ),
    **_rows("Abs ComplexAbs", _each("power", never_negative=True)),
    "Square": _each("power", overflow="Squaring {a}", never_negative=True),
    "Sqrt": _each(
        "power", _ROOT, gradient=_ROOT_SLOPE, accepts=_POSITIVE, monotonic=True, never_negative=True
    ),
    "Rsqrt": _each(
        "quotient",
        _ROOT,
        Failure(_always, "It divides 1 by the square root of {a}{rows}."),
        gradient="The argument is so near 0{rows} that its slope overflows.",
        accepts=_POSITIVE,
        monotonic=True,
    ),
    "Pow": _each(
        "power",
        *_POWER,
        gradient=_POWER_SLOPE,
        overflow="{a} to the power {b}",
        accepts=_POSITIVE,
        swallows="a power",
    ),
    "Exp": _levelling("positive", _EXP, gives=(0, math.inf), unsaturated=_FOR_EXP),
    "Expm1": _levelling(None, _EXP),
    "Sinh": _each(None, _EXP, monotonic=True),
    "Cosh": _each(None, _EXP),
    "Log": _each(
        None,
        *_LOG,
        gradient="The log is taken of 0 or nearly 0{rows}, where its slope is infinite.",
        accepts=_POSITIVE,
        monotonic=True,
        is_log=True,
    ),
    "Log1p": _each(
        None,
        Failure(_always, "log1p needs more than -1, and gets {a}{rows}."),
        accepts=Accepts(-1, guard="keras.ops.maximum(x, -{near_one})"),
        monotonic=True,
        is_log=True,
    ),
    "Xlogy": _each(
        None,
        Failure(lambda a, b: b <= 0, "Its log gets {b}{rows}."),
        accepts=replace(_POSITIVE, operand=1),
        drops=True,
    ),
    "Xlog1py": _each(
        None,
        Failure(lambda a, b: b <= -1, "Its log1p gets {b}{rows}."),
        accepts=Accepts(-1, guard="keras.ops.maximum(y, -{near_one})", operand=1),
        drops=True,
    ),
    **_rows("Sin Cos Tan Real Imag Conj Complex", _each()),
    **_rows("Atan Asinh", _each(monotonic=True)),
    **_rows("Acos Asin Atanh", replace(_INSIDE_UNIT, monotonic=True)),
    "Erfinv": _INSIDE_UNIT,
    "Acosh": _each(
        None,
        Failure(_always, "acosh needs at least 1, and gets {a}{rows}."),
        gradient="Its argument is 1{rows}, where its slope is infinite.",
        accepts=Accepts(1, guard="keras.ops.maximum(x, 1 / {near_one})"),
        monotonic=True,
    ),
    **_rows("Atan2 Angle", _each(gradient=_PHASE_SLOPE)),
    **_rows(
        "Lgamma Digamma",
        _each(None, Failure(_always, "It has a pole at {a}{rows}."), accepts=_POSITIVE),
    ),
    **_rows("Floor Ceil Rint", _each("steps", monotonic=True)),
    "Round": _each("steps"),
    "Sign": _each("steps", swallows="a sign", monotonic=True),
    # Activations and bounds. A kernel that is fused with a layer's product may swallow a NaN.
    "Sigmoid": _levelling("positive", gives=(0, 1), swallows=_ACTIVATION),
    "Softplus": _levelling("positive", gives=(0, math.inf)),
    "Erfc": _levelling("positive"),
    "Tanh": _levelling("squash", gives=(-1, 1), swallows=_ACTIVATION, unsaturated=_FOR_TANH),
    "Elu": _levelling("squash", gives=(-1, math.inf), swallows=_ACTIVATION, unsaturated=_FOR_ELU),
    "Erf": _levelling("squash", unsaturated="use erfc(x) in place of 1 - erf(x)"),
    "Softsign": _each("squash", gives=(-1, 1), monotonic=True),
    "Selu": _levelling(None, gives=(-1.76, math.inf), swallows=_ACTIVATION),
    "Relu": replace(_RELU, gives=(0, math.inf)),
    "Relu6": replace(_RELU, gives=(0, 6)),
    "LeakyRelu": _each(xla_differs="on_non_finite", swallows="a leaky ReLU"),
    "Maximum": replace(_CLIP, swallows="a maximum"),
    "Minimum": replace(_CLIP, swallows="a minimum"),
    "ClipByValue": replace(_CLIP, swallows="a clip"),
    "Softmax": OpFacts(
        "last_axis", _SOFTMAX, passes="positive", gives=(0, 1), xla_differs="on_non_finite"
    ),
    "LogSoftmax": OpFacts("last_axis", _SOFTMAX),
    # Their gradients. Where a plain kernel multiplies by 0 or 1, XLA's picks, and so drops a NaN.
    **_rows("ReluGrad Relu6Grad", _BOUND),
    **_rows("TanhGrad SigmoidGrad SoftplusGrad SoftsignGrad", _each()),
    **_rows("LeakyReluGrad SeluGrad", _each()),
    **_rows("EluGrad ReciprocalGrad", _each(xla_differs="on_non_finite")),
    "SqrtGrad": _each(accepts=_POSITIVE, xla_differs="always"),
    "RsqrtGrad": _each(xla_differs="always"),
    # Tests and choices.
    **_rows(
        "Equal NotEqual Less LessEqual Greater GreaterEqual ApproximateEqual",
        _each("test", swallows="a comparison"),
    ),
    **_rows("LogicalOr LogicalNot", _each("test")),
    "LogicalAnd": _each("test", zero_masks=True),
    **_rows("Any All", OpFacts(passes="test")),
    **_rows("IsNan IsInf IsFinite", _each(tests_for_nan=True)),
    "Bitcast": OpFacts(tests_for_nan=True),
    **_rows("Select SelectV2", OpFacts("select", drops=True)),
    "Where": OpFacts(keeps_rows=False, uneven="parts", swallows="a test for 0"),
    "ArgMax": OpFacts("reduce", passes="lookup", decision="argmax"),
    "ArgMin": OpFacts("reduce", passes="lookup", decision="argmin"),
    "TopKV2": OpFacts("last_axis", decision="a top-k or sort"),
    **_rows("InTopK InTopKV2 ApproxTopK", OpFacts(decision="a top-k")),
    "NthElement": OpFacts(decision="a sort"),
    "Bucketize": _each("lookup", decision="a bucketing"),
    **_rows("LowerBound UpperBound", OpFacts(swallows="a search among boundaries")),
    # Reductions and products.
    **_rows("Sum Mean", OpFacts("reduce", (_BOTH_INFINITE,), passes="sum")),
    "Prod": OpFacts("reduce", passes="product"),
    "EuclideanNorm": OpFacts("reduce", gradient=_ROOT_SLOPE, passes="power"),
    "Max": replace(_EXTREME, swallows="a maximum"),
    "Min": replace(_EXTREME, swallows="a minimum"),
    **_rows(
        "MaxPool MaxPoolV2 MaxPool3D MaxPoolWithArgmax",
        OpFacts(passes="bound", xla_differs="on_non_finite", swallows="a max pooling"),
    ),
    **_rows("Cumsum AvgPool AvgPool3D SegmentSum SegmentMean", OpFacts(passes="sum")),
    "Cumprod": OpFacts(passes="product"),
    **_rows("SegmentMax SegmentMin", OpFacts(passes="bound", swallows="a segment's extreme")),
    **_rows("FFT IFFT RFFT IRFFT", OpFacts(passes="spectrum")),
    **_rows("MatMul BatchMatMulV2 BatchMatMulV3", OpFacts(passes="weighted", axes="matmul")),
    "SparseTensorDenseMatMul": OpFacts(passes="weighted"),
    **_rows("ResizeBilinear ResizeBicubic", OpFacts(passes="sum", xla_differs="on_non_finite")),
    "Einsum": OpFacts(passes="weighted", axes="einsum"),
    **_rows(
        "Conv Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv3DBackpropInputV2",
        OpFacts(passes="weighted"),
    ),
    **_rows(
        "BiasAddGrad Conv2DBackpropFilter Conv3DBackpropFilterV2 L2Loss"
        " DepthwiseConv2dNativeBackpropFilter",
        OpFacts(keeps_rows=False),
    ),
    # Linear algebra.
    "Cholesky": OpFacts(causes=_SINGULAR, xla_differs="always"),
    **_rows(
        "MatrixInverse MatrixSolve MatrixTriangularSolve LogMatrixDeterminant",
        OpFacts(causes=_SINGULAR, xla_differs="on_non_finite"),
    ),
    **_rows("Svd Qr", _DECOMPOSITION),
    "SelfAdjointEigV2": replace(_DECOMPOSITION, swallows="an eigendecomposition"),
    # Losses and fused layers.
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
    **_rows("CTCLoss CTCLossV2", OpFacts(causes=(_NO_ALIGNMENT,))),
    **_rows("FusedBatchNormV3 FusedBatchNormGradV3", OpFacts(unwritten=_is_reserve)),
    **_rows(
        "CudnnRNN CudnnRNNV2 CudnnRNNV3",
        OpFacts(unwritten=_is_reserve_or_no_cell_state, repeatable=True),
    ),
    **_rows(
        "CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3",
        OpFacts(unwritten=_is_no_cell_state, repeatable=True),
    ),
    # Ops that move elements about.
    "Reshape": OpFacts("move", same_values=True, axes="reshape"),
    "ExpandDims": OpFacts("move", same_values=True, axes="insert"),
    "Squeeze": OpFacts("move", same_values=True, axes="remove"),
    "Pack": OpFacts("move", axes="insert"),
    "Unpack": OpFacts("move", axes="remove"),
    "Transpose": OpFacts("move", axes="transpose"),
    "StridedSlice": OpFacts("move", axes="slice"),
    **_rows("ReverseV2 Roll", OpFacts("move", axes="reverse")),
    **_rows(
        "ConcatV2 Split SplitV Slice StridedSliceGrad Tile BroadcastTo Pad PadV2 MirrorPad"
        " ReverseSequence MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3 MatrixBandPart"
        " SpaceToBatchND BatchToSpaceND DepthToSpace SpaceToDepth Fill"
        " ResizeNearestNeighbor",
        OpFacts("move"),
    ),
    # Ops that take indices.
    "Gather": OpFacts("move", indexing=Indexing(1, 0)),
    "GatherV2": OpFacts("move", indexing=Indexing(1, 0, "axis"), axes="gather"),
    "GatherNd": OpFacts("move", indexing=Indexing(1, 0, "nd"), axes="gather_nd"),
    **_rows(
        "TensorScatterUpdate TensorScatterAdd TensorScatterSub",
        OpFacts(indexing=Indexing(1, 0, "nd")),
    ),
    **_rows(
        "TensorScatterMax ResourceScatterNdMax",
        OpFacts(indexing=Indexing(1, 0, "nd"), swallows="a maximum"),
    ),
    **_rows(
        "TensorScatterMin ResourceScatterNdMin",
        OpFacts(indexing=Indexing(1, 0, "nd"), swallows="a minimum"),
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
    "OneHot": OpFacts(passes="marks"),
    **_rows("Bincount DenseBincount", OpFacts(passes="marks", uneven="dense", segment_ids=0)),
    **_rows("StringToHashBucketFast StringToHashBucketStrong Range", OpFacts(passes="lookup")),
    # Shapes.
    **_rows("Shape ShapeN Size Rank", OpFacts(passes="size", keeps_rows=False, shape_only=True)),
    **_rows("ZerosLike OnesLike", OpFacts(shape_only=True)),
    # Random numbers.
    **_rows(
        "RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal RandomGamma"
        " RandomPoissonV2",
        OpFacts(passes="draw"),
    ),
    **_rows(
        "StatelessRandomGetKeyCounter StatelessRandomUniformV2 StatelessRandomNormalV2"
        " StatelessTruncatedNormalV2 StatelessRandomUniformIntV2"
        " StatelessRandomUniformFullIntV2 StatelessRandomGammaV3 StatelessShuffle",
        OpFacts(passes="draw", xla_differs="always"),
    ),
    "Multinomial": OpFacts("last_axis", decision="categorical sampling"),
    "StatelessMultinomial": OpFacts(
        "last_axis", xla_differs="always", decision="categorical sampling"
    ),
    # Variables and lookup tables.
    "ReadVariableOp": OpFacts(passes="copy", variable="read", same_values=True),
    "VariableShape": OpFacts(variable="read", shape_only=True),
    "VarIsInitializedOp": OpFacts(variable="read", shape_only=True),
    "ResourceGather": OpFacts(passes="copy", indexing=Indexing(1, 0), variable="read"),
    "ResourceGatherNd": OpFacts(indexing=Indexing(1, 0, "nd"), variable="read"),
    "AssignVariableOp": OpFacts(passes="copy"),
    "AssignAddVariableOp": _each("sum", _BOTH_INFINITE, assigns="AddV2"),
    "AssignSubVariableOp": _each("difference", _BOTH_INFINITE, assigns="Sub"),
    **_rows(
        "ResourceScatterUpdate ResourceScatterAdd ResourceScatterSub"
        " ResourceScatterMul ResourceScatterDiv",
        OpFacts(indexing=Indexing(1, 0)),
    ),
    **_rows(
        "ResourceScatterNdUpdate ResourceScatterNdAdd ResourceScatterNdSub",
        OpFacts(indexing=Indexing(1, 0, "nd")),
    ),
    "ResourceScatterMax": OpFacts(indexing=Indexing(1, 0), swallows="a maximum"),
    "ResourceScatterMin": OpFacts(indexing=Indexing(1, 0), swallows="a minimum"),
    "LookupTableFindV2": OpFacts(passes="lookup", table="find"),
    "LookupTableSizeV2": OpFacts(table="read", repeatable=True),
    "LookupTableExportV2": OpFacts(table="read"),
    **_rows("LookupTableInsertV2 LookupTableRemoveV2 LookupTableImportV2", OpFacts(table="write")),
    # Ops that run functions. A branch's are listed by the value that picks them, from 0.
    **_rows("PartitionedCall StatefulPartitionedCall", OpFacts(control="call", functions=("f",))),
    **_rows("While StatelessWhile", OpFacts(control="loop", functions=("cond", "body"))),
    **_rows("If StatelessIf", OpFacts(control="branch", functions=("else_branch", "then_branch"))),
    **_rows("Case StatelessCase", OpFacts(control="branch", functions=("branches",))),
    **_rows("ReduceDataset ScanDataset", OpFacts(control="dataset_loop", functions=("f",))),
    # Under XLA, a branch gives this in place of what only the other branch computes.
    "FakeParam": OpFacts(unwritten=lambda slot, attrs: True),
    "EagerPyFunc": OpFacts(python_api="tf.py_function"),
    **_rows("PyFunc PyFuncStateless", OpFacts(python_api="tf.numpy_function")),
    # Replicas.
    **_rows("CollectiveReduceV2 NcclAllReduce", OpFacts(all_reduce=True)),
    "CollectiveAssignGroupV2": OpFacts(repeatable=True),
}

FAMILIES: dict[str, dict[str, Any]] = {
    "^(Assign|RngSkip|RngReadAndSkip)": {"variable": "write"},
    "^Resource(Scatter|Apply|SparseApply|StridedSliceAssign|CountUpTo)": {"variable": "write"},
    "Random|TruncatedNormal|Multinomial|^SampleDistorted": {"random": True},
    "^IteratorGetNext": {"takes_batch": True},
    "^(Decode|Parse|StringToNumber|ReadFile|RaggedTensorFromVariant)": {"parses": True},
    "^FusedBatchNorm": {"axes": "statistics"},
    "Ragged|Sparse(?!Softmax)|StringSplit|NGrams|Unicode|Tokenize": {"uneven": "parts"},
    "(Ragged|Sparse).*(Dense|Segment|ToTensor|ToVariant|Bincount)|SparseReduce": {
        "uneven": "dense"
    },
    "Dense.*Sparse": {"uneven": "dense"},
    "Segment(?!.*Grad)": {"uneven": "dense", "segment_ids": 1},
    "^SparseSegment(?!.*Grad)": {"segment_ids": 2},
}
"""Facts that hold for every op whose type matches a pattern. A later entry overrides an earlier."""
