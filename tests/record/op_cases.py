"""For each row of the table of ops, inputs on which its kernel can be tried.

A case takes two float32 tensors of 8 by 8, and gives the op's inputs, then any attributes.
"""

import numpy as np
import tensorflow as tf

ORDER = np.int32([3, 0, 1, 2, 7, 6, 5, 4])
PAIRS = np.int32([0, 0, 1, 1, 2, 2, 3, 3])
SEED, SHAPE = np.int64([1, 2]), np.int32([8, 8])
STREAM = (SHAPE, np.uint64([1]), np.uint64([2, 3]), np.int32(1))
WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
WINDOW_3D = {"ksize": [1, 2, 2, 1, 1], "strides": [1, 2, 2, 1, 1], "padding": "VALID"}
STRIDE = {"strides": [1] * 4, "padding": "SAME"}
STRIDE_3D = {"strides": [1] * 5, "padding": "SAME"}
ONE = np.float32([1])
NO_PADS = np.zeros((1, 2), "int32")


def image(x):
    return x[None, :, :, None]


def volume(x):
    return x[None, :, :, None, None]


def kernel(rank):
    return tf.ones([2, 2] + [1] * (rank - 2))


def complex_of(x):
    return tf.complex(x, tf.ones_like(x))


def definite(x):
    """Symmetric and well conditioned, with each element of `x` in its lower triangle."""
    return 0.1 * (x + tf.transpose(x)) + 4 * tf.eye(8)


def a_list(x):
    return tf.raw_ops.TensorListFromTensor(tensor=x[None], element_shape=SHAPE)


def variable(x):
    handle = tf.raw_ops.VarHandleOp(dtype=x.dtype, shape=x.shape, shared_name=ANONYMOUS)
    tf.raw_ops.AssignVariableOp(resource=handle, value=x)
    return handle


def ctc(x):
    places = np.int64([[0, 0], [0, 1]])
    return x[:, None], places, np.int32([1, 2]), np.int32([8])


ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow's name for a private resource.
FLOAT = {"element_dtype": tf.float32}

_GROUPS = {
    "Identity Snapshot StopGradient PreventGradient _EagerConst Neg Reciprocal Inv Abs Square Sqrt"
    " Rsqrt Exp Expm1 Sinh Cosh Log Log1p Sin Cos Tan Atan Asinh Acos Asin Atanh Erfinv Acosh"
    " Lgamma Digamma Floor Ceil Rint Round Sign Sigmoid Softplus Erfc Tanh Elu Softsign Erf"
    " Selu Relu Relu6 LeakyRelu Softmax LogSoftmax IsNan IsInf IsFinite Where L2Loss BiasAddGrad"
    " Shape Size Rank ZerosLike OnesLike Svd Qr": lambda x, y: (x,),
    "Add AddV2 Sub SquaredDifference Mul MulNoNan RealDiv Div FloorDiv FloorMod Mod DivNoNan Xdivy"
    " Pow Xlogy Xlog1py Complex Atan2 Maximum Minimum ReluGrad Relu6Grad TanhGrad SigmoidGrad"
    " SoftplusGrad SoftsignGrad ReciprocalGrad LeakyReluGrad EluGrad SeluGrad SqrtGrad RsqrtGrad"
    " Equal NotEqual Less LessEqual Greater GreaterEqual ApproximateEqual MatMul BatchMatMulV2": (
        lambda x, y: (x, y)
    ),
    "BatchMatMulV3": lambda x, y: (x, y, {"Tout": tf.float32}),
    "SparseTensorDenseMatMul": lambda x, y: (np.int64([[0, 2]]), ONE, np.int64([8, 8]), x),
    "ResizeBilinear ResizeBicubic ResizeNearestNeighbor": lambda x, y: (image(x), 2 * SHAPE),
    "Einsum": lambda x, y: ([x, y], {"equation": "ab,bc->ac"}),
    "AddN Pack IdentityN ShapeN": lambda x, y: ([x, y],),
    "ComplexAbs Real Conj Angle FFT IFFT": lambda x, y: (complex_of(x),),
    "Imag": lambda x, y: (tf.complex(tf.ones_like(x), x),),
    "RFFT": lambda x, y: (x, [8]),
    "IRFFT": lambda x, y: (complex_of(x), [14]),
    "EnsureShape": lambda x, y: (x, {"shape": [8, 8]}),
    "CheckNumerics CheckNumericsV2": lambda x, y: (x, {"message": "x"}),
    "Assert": lambda x, y: (tf.reduce_all(tf.math.is_finite(x)), [x]),
    "Cast": lambda x, y: (x, {"DstT": tf.int32}),
    "Bitcast": lambda x, y: (x, {"type": tf.int32}),
    "BiasAdd": lambda x, y: (x, np.ones(8, "float32")),
    "ClipByValue": lambda x, y: (x, 0.25, 0.75),
    "LogicalOr LogicalAnd": lambda x, y: (tf.math.is_nan(x), tf.math.is_nan(y)),
    "LogicalNot": lambda x, y: (tf.math.is_nan(x),),
    "Any All": lambda x, y: (tf.math.is_nan(x), 1),
    "Select SelectV2": lambda x, y: (np.eye(8) == 0, x, y),
    "ArgMax ArgMin Sum Mean Prod EuclideanNorm Max Min Cumsum Cumprod ExpandDims": (
        lambda x, y: (x, 1)
    ),
    "TopKV2 NthElement Multinomial": lambda x, y: (x, 2),
    "StatelessMultinomial": lambda x, y: (x, 2, SEED),
    "InTopK": lambda x, y: (x, ORDER, {"k": 2}),
    "InTopKV2": lambda x, y: (x, ORDER, 2),
    "ApproxTopK": lambda x, y: (x, {"k": 2}),
    "Bucketize": lambda x, y: (x, {"boundaries": [0.25, 0.75]}),
    "LowerBound UpperBound": lambda x, y: (np.float32([[0.25, 0.75]] * 8), x),
    "MaxPool AvgPool MaxPoolWithArgmax": lambda x, y: (image(x), WINDOW),
    "MaxPoolV2": lambda x, y: (image(x), [1, 2, 2, 1], [1, 2, 2, 1], {"padding": "VALID"}),
    "MaxPool3D AvgPool3D": lambda x, y: (volume(x), WINDOW_3D),
    "SegmentSum SegmentMean SegmentMax SegmentMin": lambda x, y: (x, PAIRS),
    "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax": (
        lambda x, y: (x, PAIRS, 4)
    ),
    "SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN": lambda x, y: (x, ORDER, PAIRS),
    "SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments"
    " SparseSegmentSqrtNWithNumSegments": lambda x, y: (x, ORDER, PAIRS, 4),
    "Conv Conv2D DepthwiseConv2dNative": lambda x, y: (image(x), kernel(4), STRIDE),
    "Conv3D": lambda x, y: (volume(x), kernel(5), STRIDE_3D),
    "Conv2DBackpropInput": lambda x, y: ([1, 8, 8, 1], kernel(4), image(x), STRIDE),
    "Conv3DBackpropInputV2": lambda x, y: ([1, 8, 8, 1, 1], kernel(5), volume(x), STRIDE_3D),
    "Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter": (
        lambda x, y: (image(x), [1, 1, 1, 1], image(y), STRIDE)
    ),
    "Conv3DBackpropFilterV2": lambda x, y: (volume(x), [1] * 5, volume(y), STRIDE_3D),
    "Cholesky MatrixInverse LogMatrixDeterminant SelfAdjointEigV2": lambda x, y: (definite(x),),
    "MatrixSolve MatrixTriangularSolve": lambda x, y: (definite(x), y),
    "SparseSoftmaxCrossEntropyWithLogits": lambda x, y: (x, ORDER),
    "CTCLoss CTCLossV2": lambda x, y: ctc(x),
    "FusedBatchNormV3": lambda x, y: (image(x), ONE, ONE, ONE[:0], ONE[:0]),
    "FusedBatchNormGradV3": lambda x, y: (
        image(x),
        image(y),
        ONE,
        ONE,
        ONE,
        ONE,
        {"is_training": False},
    ),
    "Reshape": lambda x, y: (x, [8, 2, 4]),
    "Squeeze": lambda x, y: (x[:, None],),
    "Unpack": lambda x, y: (x, {"num": 8, "axis": 1}),
    "Transpose": lambda x, y: (x, [1, 0]),
    "StridedSlice": lambda x, y: (x, [0, 1], [8, 8], [1, 1]),
    "StridedSliceGrad": lambda x, y: ([8, 9], [0, 1], [8, 9], [1, 1], x),
    "Slice": lambda x, y: (x, [0, 1], [8, 7]),
    "ReverseV2": lambda x, y: (x, [1]),
    "Roll": lambda x, y: (x, 3, 1),
    "ConcatV2": lambda x, y: ([x, y], 1),
    "Split": lambda x, y: (1, x, {"num_split": 2}),
    "SplitV": lambda x, y: (x, [3, 5], 1, {"num_split": 2}),
    "Tile": lambda x, y: (x, [1, 2]),
    "BroadcastTo": lambda x, y: (x, [2, 8, 8]),
    "Pad": lambda x, y: (x, [[0, 0], [1, 1]]),
    "PadV2": lambda x, y: (x, [[0, 0], [1, 1]], 0.0),
    "MirrorPad": lambda x, y: (x, [[0, 0], [1, 1]], {"mode": "REFLECT"}),
    "ReverseSequence": lambda x, y: (x, ORDER, {"seq_dim": 1}),
    "MatrixDiagV3": lambda x, y: (x, 0, -1, -1, 0.0),
    "MatrixDiagPartV3": lambda x, y: (x, [-7, 7], 0.0),
    "MatrixSetDiagV3": lambda x, y: (x, y[0], 0),
    "MatrixBandPart": lambda x, y: (x, -1, 6),
    "SpaceToBatchND BatchToSpaceND": lambda x, y: (x, [2], NO_PADS),
    "DepthToSpace": lambda x, y: (x[None, None], {"block_size": 2}),
    "SpaceToDepth": lambda x, y: (image(x), {"block_size": 2}),
    "Fill": lambda x, y: ([2], x[PLACE]),
    "Gather": lambda x, y: (x, ORDER),
    "GatherV2": lambda x, y: (x, ORDER, 1),
    "GatherNd": lambda x, y: (x, ORDER[:, None]),
    "TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin": (
        lambda x, y: (y, ORDER[:, None], x)
    ),
    "ScatterNd": lambda x, y: (ORDER[:, None], x, SHAPE),
    "OneHot": lambda x, y: (ORDER, 8, x[PLACE], 0.0),
    "Bincount DenseBincount": lambda x, y: (PAIRS, 4, x[PLACE[0]]),
    "TensorListGetItem": lambda x, y: (a_list(x), 0, SHAPE, FLOAT),
    "TensorListPopBack TensorListStack": lambda x, y: (a_list(x), SHAPE, FLOAT),
    "OptionalGetValue": lambda x, y: (
        tf.raw_ops.OptionalFromValue(components=[x]),
        {"output_types": [tf.float32], "output_shapes": [(8, 8)]},
    ),
    "ReadVariableOp": lambda x, y: (variable(x), {"dtype": tf.float32}),
    "VariableShape VarIsInitializedOp": lambda x, y: (variable(x),),
    "ResourceGather": lambda x, y: (variable(x), ORDER, {"dtype": tf.float32}),
    "ResourceGatherNd": lambda x, y: (variable(x), ORDER[:, None], {"dtype": tf.float32}),
    "AssignVariableOp AssignAddVariableOp AssignSubVariableOp": lambda x, y: (variable(y), x),
    "ResourceScatterUpdate ResourceScatterAdd ResourceScatterSub ResourceScatterMul"
    " ResourceScatterDiv ResourceScatterMin ResourceScatterMax": (
        lambda x, y: (variable(y), ORDER, x)
    ),
    "ResourceScatterNdUpdate ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterNdMin"
    " ResourceScatterNdMax": lambda x, y: (variable(y), ORDER[:, None], x),
}
_WITHOUT_FLOATS = {
    "StringToHashBucketFast": (["a"], {"num_buckets": 4}),
    "StringToHashBucketStrong": (["a"], {"num_buckets": 4, "key": [1, 2]}),
    "Range": (0, 8, 1),
    "RandomUniform RandomStandardNormal TruncatedNormal": (SHAPE, {"dtype": tf.float32}),
    "RandomUniformInt": (SHAPE, 0, 8),
    "RandomGamma RandomPoissonV2": (SHAPE, 1.0),
    "StatelessRandomGetKeyCounter": (SEED,),
    "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2"
    " StatelessRandomUniformFullIntV2": STREAM,
    "StatelessRandomUniformIntV2": (*STREAM, 0, 8),
    "StatelessRandomGammaV3": (*STREAM, np.ones(8, "float32")),
    "StatelessShuffle": (ORDER, *STREAM[1:]),
}

PLACE = (2, 5)
"""Where the tests plant a value in `x`."""
WITHOUT_FLOATS = {name for names in _WITHOUT_FLOATS for name in names.split()}
CASES = {name: case for names, case in _GROUPS.items() for name in names.split()} | {
    name: lambda x, y, inputs=inputs: inputs
    for names, inputs in _WITHOUT_FLOATS.items()
    for name in names.split()
}
