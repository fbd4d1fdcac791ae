"""Each row of the table of ops says what the real kernel does, plain and under XLA."""

import functools
import inspect
import itertools
import math

import numpy as np
import pytest
import tensorflow as tf

from tests.record.op_cases import CASES, PLACE, WITHOUT_FLOATS
from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.record.ops import OPS, facts_of
from tfinspect.replay import indices

pytestmark = pytest.mark.xdist_group("ops")

X, Y = np.random.default_rng(0).uniform(0.3, 0.7, (2, 8, 8)).astype("float32")
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, 2])
INPUTS = {"ordinary": (X, Y), "all pairs": np.broadcast_arrays(SPECIAL[:, None], SPECIAL)}
for value in SPECIAL[:4]:
    INPUTS[str(value)] = planted, _ = X.copy(), Y
    planted[PLACE] = value

GPU_ONLY = {"CTCLossV2", *(name for name in OPS if name.startswith("Cudnn"))}
# These run no arithmetic of their own, so their rows are checked against their definitions.
PLUMBING = {
    name
    for name, row in OPS.items()
    if row.control or row.table or row.all_reduce or row.python_api
} | {"FakeParam", "CollectiveAssignGroupV2"}
RUNNABLE = sorted(CASES.keys() - GPU_ONLY)
NUMERIC = [name for name in RUNNABLE if name not in WITHOUT_FLOATS]
NO_XLA_KERNEL = {
    "EuclideanNorm",  # In TensorFlow 2.19.
    *("CheckNumericsV2", "NthElement", "StatelessMultinomial", "InTopK", "MaxPoolWithArgmax"),
    *("CTCLoss", "OptionalGetValue", "SparseTensorDenseMatMul", "ResizeBicubic"),
    *(name for name in OPS if name.startswith(("Segment", "SparseSegment"))),
}
# XLA takes a second or more to compile each of these. Their rows say that it differs anyway.
SLOW = {"Svd", "Qr", "SelfAdjointEigV2", "MatrixInverse", "MatrixSolve", "LogMatrixDeterminant"}
COMPILED = [
    name
    for name in NUMERIC
    if name not in NO_XLA_KERNEL | SLOW | {"Where", "Multinomial", "_EagerConst"}
    and not facts_of(name).variable
]


def arguments(name, x, y):
    inputs = list(CASES[name](tf.convert_to_tensor(x), tf.convert_to_tensor(y)))
    return (inputs[:-1], inputs[-1]) if isinstance(inputs[-1], dict) else (inputs, {})


def call(name, inputs, attrs):
    """The outputs that hold numbers. A write gives the variable's new value."""
    if name == "_EagerConst":
        return tf_private.run_op(name, 1, inputs, ("T", tf.float32.as_datatype_enum))
    function, facts = getattr(tf.raw_ops, name), facts_of(name)
    given = function(
        **dict(zip(inspect.signature(function).parameters, inputs, strict=False)), **attrs
    )
    if facts.variable == "write":
        given = tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=tf.float32)
    return [
        tensor
        for slot, tensor in enumerate(tf.nest.flatten(given))
        if isinstance(tensor, tf.Tensor) and tensor.dtype != tf.variant
        if not (facts.unwritten and facts.unwritten(slot, attrs))
    ]


@functools.cache
def plain(name, inputs):
    """`None` if the kernel raises."""
    try:
        return [np.asarray(t) for t in call(name, *arguments(name, *INPUTS[inputs]))]
    except tf.errors.InvalidArgumentError:
        return None


@pytest.fixture(scope="module")
def compiled():
    """By inputs and op. One compilation serves them all."""
    every = tf.function(
        lambda x, y: {name: call(name, *arguments(name, x, y)) for name in COMPILED},
        jit_compile=True,
        autograph=False,
    )
    return {key: tf.nest.map_structure(np.asarray, every(*pair)) for key, pair in INPUTS.items()}


def kinds(array):
    """What must agree between two kernels: where the NaNs and infinities are, or whole numbers."""
    if array.dtype.kind == "c":
        return np.isfinite(array)
    if array.dtype.kind != "f":
        return array
    return np.select([np.isnan(array), array == np.inf, array == -np.inf], [1, 2, 3], 0)


def rows_with(**wanted):
    names = [n for n in NUMERIC if all(getattr(facts_of(n), k) == v for k, v in wanted.items())]
    assert names
    return names


def test_every_row_has_a_case_and_every_case_a_row():
    assert CASES.keys() | PLUMBING | GPU_ONLY == OPS.keys()
    assert [name for name in OPS if tf_private.op_def(name) is None] == []
    assert [name for name in RUNNABLE if plain(name, "ordinary") is None] == []


def test_a_nan_ends_only_in_ops_that_are_said_to_end_it(compiled):
    lost = set()
    for name in NUMERIC:
        facts, outputs = facts_of(name), (plain(name, "nan"), compiled["nan"].get(name))
        is_told = facts.makes_number_of_nan or facts.tests_for_nan or facts.shape_only
        if is_told or facts.check or facts.passes == "test":
            continue
        if any(o is not None and not any(np.isnan(a).any() for a in o) for o in outputs):
            lost.add(name)
        if facts.flow == "each" and not (facts.drops or name.endswith("Grad")):
            both = plain(name, "all pairs"), compiled["all pairs"].get(name)
            lost.update(name for o in both if o and not np.isnan(o[0][0]).all())
    assert lost == set()


def test_an_op_that_is_said_to_spread_nan_gives_it_for_a_nan_in_any_operand(compiled):
    for name in rows_with(spreads_nan=True):
        operands = arguments(name, *INPUTS["all pairs"])[0]
        if name not in ("BiasAdd", "ComplexAbs") and not facts_of(name).variable:
            has_nan = np.isnan(tf.nest.flatten(operands)).any(axis=0)
            for outputs in (plain(name, "all pairs"), compiled["all pairs"][name]):
                assert np.isnan(outputs[0][has_nan]).all(), name


def test_ops_that_decide_or_drop_really_give_numbers_for_a_nan():
    for name in (name for name in NUMERIC if facts_of(name).decision and name != "NthElement"):
        outputs = plain(name, "nan")
        assert any(array.dtype.kind in "ib" for array in outputs), name
    for name in rows_with(drops=True):
        has_nan = np.isnan(INPUTS["all pairs"]).any(axis=0)
        assert np.isfinite(plain(name, "all pairs")[0][has_nan]).any(), name
    for name in rows_with(check="check_numerics"):
        assert plain(name, "nan") is plain(name, "inf") is None, name


def test_xla_agrees_with_the_plain_kernel_unless_the_row_says_otherwise(compiled):
    differing = set()
    for name, (inputs, (x, y)) in itertools.product(COMPILED, INPUTS.items()):
        facts, own = facts_of(name), plain(name, inputs)
        is_special = not np.isfinite([x, y]).all()
        if own is None or facts.xla_differs == "always":
            continue
        if is_special and (facts.xla_differs or facts.decision):
            if inputs != "all pairs" or facts.flow != "each":
                continue
            finite = np.isfinite(x) & np.isfinite(y)
            pairs = [(own[0][finite], compiled[inputs][name][0][finite])]
        elif inputs == "all pairs" and facts.flow != "each":
            continue
        else:
            pairs = zip(own, compiled[inputs][name], strict=True)
        if not all(np.array_equal(kinds(one), kinds(other)) for one, other in pairs):
            differing.add((name, inputs))
    assert differing == set()
    assert [name for name in SLOW if not facts_of(name).xla_differs] == []


def test_an_element_reaches_only_what_the_flow_says():
    at_place = np.zeros((8, 8), bool)
    at_place[PLACE] = True
    in_row = at_place.any(axis=1)
    reach = {"each": at_place, "select": at_place, "last_axis": in_row, "reduce": in_row}
    for name, inputs in itertools.product(NUMERIC, ("nan", "inf", "-inf", "0.0")):
        facts, after = facts_of(name), plain(name, inputs)
        if facts.flow not in reach or after is None or facts.random:
            continue
        before = plain(name, "ordinary")[0]
        changed = (after[0] != before) & ((after[0] == after[0]) | (before == before))
        assert not changed[~reach[facts.flow]].any(), name
    for name in rows_with(flow="move"):
        assert all(np.isin(a, [*X.flat, *Y.flat, 0]).all() for a in plain(name, "ordinary")), name
    for name in rows_with(same_values=True):
        assert np.array_equal(plain(name, "ordinary")[0].ravel(), X.ravel()), name
    for name in rows_with(shape_only=True):
        assert np.array_equal(plain(name, "ordinary"), plain(name, "nan")), name


def test_each_failure_of_an_elementwise_op_has_a_reason_and_lies_outside_what_it_accepts():
    x, y = INPUTS["all pairs"]
    for name in rows_with(flow="each"):
        facts, outputs = facts_of(name), plain(name, "all pairs")
        if outputs is None or name.endswith("Grad"):
            continue
        failed = np.isfinite(x) & np.isfinite(y) & ~np.isfinite(outputs[0])
        for operands in zip(x[failed].tolist(), y[failed].tolist(), strict=True):
            assert any(cause.when(*operands) for cause in facts.causes), (name, operands)
            value, accepts = operands[facts.accepts.operand], facts.accepts
            assert value == 0 or not accepts.low < value < accepts.high, (name, operands)


def test_the_kinds_of_arithmetic():
    holds = {
        "copy": lambda out: np.isin(out, X).all() or out.dtype.kind == "i",
        "positive": lambda out: (out > 0).all(),
        "squash": lambda out: (abs(out) < 1).all(),
        "steps": lambda out: (out == np.round(out)).all(),
        "bound": lambda out: np.isin(out, [*X.flat, *Y.flat]).all(),
        "test": lambda out: out.dtype == bool,
        "lookup": lambda out: out.dtype.kind == "i",
        "size": lambda out: out.dtype.kind == "i",
    }
    for passes, test in holds.items():
        assert [n for n in rows_with(passes=passes) if not test(plain(n, "ordinary")[0])] == []
    for name in rows_with(monotonic=True):
        low, high = (1.1, 3) if name == "Acosh" else (0.1, 0.9)
        steps = np.diff(call(name, [tf.linspace(low, high, 9)], {})[0])
        assert (steps >= 0).all() or (steps <= 0).all(), name
    for name in (name for name in NUMERIC if facts_of(name).gives):
        (low, high), out = facts_of(name).gives, call(name, [tf.constant([[-80.0, 80.0]])], {})[0]
        assert np.allclose(np.clip(out, -9, 9), np.clip([low, high], -9, 9), atol=0.02), name
    for name in rows_with(never_negative=True):
        assert not (plain(name, "all pairs")[0] < 0).any(), name
    for name in rows_with(clips=True):
        assert facts_of(name).passes == "bound", name
        assert len(arguments(name, X, Y)[0]) > 1, name
    for name in rows_with(is_log=True):
        assert np.isclose(call(name, [tf.constant(1e9)], {})[0], math.log(1e9)), name
    for name in rows_with(levels_off=True):
        assert np.isfinite([plain(name, end)[0][PLACE] for end in ("inf", "-inf")]).any(), name
    for name in set(rows_with(zero_masks=True)) - {"LogicalAnd"}:
        assert not plain(name, "all pairs")[0][3:, 3].any(), name


@pytest.mark.parametrize("name", [name for name in NUMERIC if facts_of(name).indexing])
def test_the_bound_of_an_index_is_where_the_kernel_raises(name):
    inputs, attrs = arguments(name, X, Y)
    op = Op(name, name, (), (), attrs)

    def operand(slot, shape_only):
        is_variable = slot == 0 and facts_of(name).variable
        return np.array(
            X.shape if is_variable else np.shape(inputs[slot]) if shape_only else inputs[slot]
        )

    for indexing in indices.indexings(op):
        assert indices.strays(op, indexing, operand) is None
        good = inputs[indexing.indices]
        inputs[indexing.indices] = bad = good.copy()
        bad[-1] = good.max() + 1
        assert indices.strays(op, indexing, operand)[1:] == (bad.max(), bad.max())
        with pytest.raises((tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError)):
            call(name, inputs, attrs)
        inputs[indexing.indices] = good


def test_rows_about_state_and_functions_fit_the_ops_definitions():
    for name in OPS:
        facts, definition = facts_of(name), tf_private.op_def(name)
        functions = {attr.name for attr in definition.attr if "func" in attr.type}
        assert functions == set(facts.functions), name
        first = definition.input_arg[0].type if definition.input_arg else None
        assert bool(facts.variable or facts.table) == (first == tf.resource), name
        assert definition.is_stateful or not (facts.repeatable or facts.all_reduce), name
        assert bool(facts.python_api) == any(attr.name == "token" for attr in definition.attr), name
        assert facts.random or facts.passes != "draw" or name == "StatelessShuffle", name


@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_the_unwritten_outputs_are_the_reserves_and_a_grus_cell_state(mode):
    for name in (name for name, row in OPS.items() if row.unwritten and name != "FakeParam"):
        outputs = [output.name for output in tf_private.op_def(name).output_arg]
        unwritten = [facts_of(name).unwritten(i, {"rnn_mode": mode}) for i in range(len(outputs))]
        cell_states = ("output_c", "input_c_backprop") if mode == "gru" else ()
        assert unwritten == ["reserve" in each or each in cell_states for each in outputs], name


def test_a_failure_has_no_field_that_cannot_be_filled():
    for row in OPS.values():
        for failure in row.causes:
            assert failure.when(math.nan, math.nan) in (True, False)
            assert "{" not in failure.text.format(a=1, b=2, rows="", limit="")
