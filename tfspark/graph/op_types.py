"""TensorFlow's op types, grouped by what they do to shapes, values and state."""

import re


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


VARIABLES = _ops("VarHandleOp Variable VariableV2")
PLACEHOLDERS = _ops("Placeholder PlaceholderV2")
PYTHON_CALLS = _ops("EagerPyFunc PyFunc PyFuncStateless")
#: In the name of a table that only caches results, so that its writes change no output.
CACHE_TABLE = "tfspark_cache_table"
TABLES = _ops("HashTableV2 MutableDenseHashTableV2 MutableHashTableOfTensorsV2 MutableHashTableV2")
CALLS = _ops("PartitionedCall StatefulPartitionedCall")
BRANCHES = _ops("Case If StatelessCase StatelessIf")
LOOPS = _ops("StatelessWhile While")
FUNCTION_CALLS = CALLS | BRANCHES | LOOPS
SWITCHES = _ops("RefSwitch Switch")
# These ops pass on a resource variable's handle, or a reference variable's reference.
HANDLE_FORWARDERS = _ops("Enter Exit Identity IdentityN Merge Switch")
REF_FORWARDERS = _ops("RefEnter RefExit RefIdentity RefMerge RefSwitch")

# These ops return their first input unchanged.
IDENTITIES = _ops(
    "CheckNumerics CheckNumericsV2 DeepCopy Enter Exit Identity LoopCond NextIteration "
    "PlaceholderWithDefault PreventGradient Print RefEnter RefExit RefIdentity RefNextIteration "
    "Snapshot StopGradient"
)
# These ops return the same elements in the same order, in another shape.
RESHAPES = _ops("ExpandDims Reshape Squeeze")
# These ops return the same elements, perhaps in another order or type.
REARRANGEMENTS = IDENTITIES | RESHAPES | _ops("Cast EnsureShape Merge Transpose")
# These ops read only the shape of their input.
SHAPE_READERS = _ops(
    "OnesLike Rank Shape ShapeN Size TensorArraySizeV3 TensorListLength VariableShape ZerosLike"
)

ADDITIONS = _ops("Add AddV2")
DIFFERENCES = _ops("SquaredDifference Sub")
DIVISIONS = _ops("Div DivNoNan RealDiv")
PRODUCTS = _ops("Mul MulNoNan Xlogy")
COMPARISONS = _ops("Equal Greater GreaterEqual Less LessEqual NotEqual")
BROADCASTS = (
    ADDITIONS
    | DIFFERENCES
    | DIVISIONS
    | PRODUCTS
    | COMPARISONS
    | _ops(
        "Atan2 FloorDiv FloorMod LogicalAnd LogicalOr Maximum Minimum Pow SelectV2 Xdivy Xlog1py"
    )
)
# These ops compute each element from the element at the same index of their first input.
POINTWISE = IDENTITIES | _ops(
    "Abs BiasAdd Cast Ceil ClipByValue Cos Elu EnsureShape Erf Exp Expm1 Floor IsFinite IsNan "
    "LeakyRelu Log Log1p LogicalNot Neg Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign "
    "Sin Softplus Softsign Sqrt Square Tanh"
)
STRING_POINTWISE = _ops(
    "AsString StaticRegexFullMatch StaticRegexReplace StringLength StringLower StringStrip "
    "StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper"
)
ELEMENTWISE = POINTWISE | BROADCASTS | _ops("AddN Merge Select")
# The elementwise optimizers among the ops named Apply... and ResourceApply...
OPTIMIZER_KERNELS = _ops(
    "AdaMax Adadelta Adagrad AdagradV2 Adam AdamWithAmsgrad CenteredRMSProp Ftrl FtrlV2 "
    "GradientDescent KerasMomentum Momentum RMSProp"
)

AVERAGES = _ops("Mean Sum")
ARG_EXTREMES = _ops("ArgMax ArgMin")
REDUCTIONS = AVERAGES | ARG_EXTREMES | _ops("All Any EuclideanNorm Max Min Prod")
MATMULS = _ops("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul")
# These ops give a table's gradient as a row for each distinct id, and those ids.
SPARSE_ROW_GRADIENTS = _ops(
    "SparseSegmentMeanGradV2 SparseSegmentSqrtNGradV2 SparseSegmentSumGradV2"
)
SOFTMAXES = _ops("LogSoftmax Softmax")
SPARSE_CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"
DENSE_CROSS_ENTROPY = "SoftmaxCrossEntropyWithLogits"
CROSS_ENTROPIES = frozenset({SPARSE_CROSS_ENTROPY, DENSE_CROSS_ENTROPY})

_DRAWS = re.compile(r"Rng(ReadAnd)?Skip|Stateful(Uniform|StandardNormal|TruncatedNormal|Random).*")
_RANDOM = re.compile(
    r"(Stateless)?(Random(?!Get)\w+|Multinomial|(Parameterized)?TruncatedNormal(V2)?|Shuffle)|"
    r"\w+CandidateSampler"
)
_WRITES = re.compile(
    r"(Resource)?(Assign|Scatter(?!Nd$)|StridedSliceAssign|(Sparse)?Apply|CountUpTo).*|"
    r"LookupTable(Insert|Remove|Import)V2"
)


def is_draw(op_type: str) -> bool:
    """Whether such an op advances the state of a ``tf.random.Generator``."""
    return _DRAWS.fullmatch(op_type) is not None


def is_random(op_type: str) -> bool:
    return _RANDOM.fullmatch(op_type) is not None


def is_write(op_type: str) -> bool:
    """Whether such an op changes the variable or table that is its first input."""
    return is_draw(op_type) or _WRITES.fullmatch(op_type) is not None
