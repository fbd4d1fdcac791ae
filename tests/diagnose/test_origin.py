"""Blame on small records, with no TensorFlow."""

import math

import pytest

from tfinspect import diagnose
from tfinspect.diagnose import origin
from tfinspect.record import Birth, Call, Dump, Harm, Node, Summary, Trace

NAN, INF = math.nan, math.inf


def blamed(births, harms, ignored=()):
    """`births` are (layer, value, parents), `harms` are (role, the births that it holds)."""
    holds = [(n,) for n in range(len(births))] + [held for _, held in harms]
    names = [layer for layer, _, _ in births] + [None] * len(harms)
    dumps = tuple(
        Dump(None, i, Node("op", "Op", "forward", name), 0, (), (), "float32", Summary(1), (), held)
        for i, (name, held) in enumerate(zip(names, holds, strict=True))
    )
    done = tuple(
        Harm(role, role, any(math.isnan(births[n][1]) for n in held), len(births) + i)
        for i, (role, held) in enumerate(harms)
    )
    born = tuple(Birth(i, value, parents=parents) for i, (_, value, parents) in enumerate(births))
    found = origin.blames(Trace(dumps, born, done), done, ignored.__contains__)
    return [(births[blame.birth][0], blame.intended) for blame in found]


def test_a_value_that_never_reaches_the_harm_is_not_the_origin():
    assert blamed([("early", NAN, ()), ("late", NAN, ())], [("loss", (1,))]) == [("late", False)]


def test_of_several_births_the_first_wins_and_nan_comes_before_infinity():
    births = [("inf", INF, ()), ("first", NAN, ()), ("second", NAN, ())]
    assert blamed(births, [("loss", (0, 2, 1))]) == [("first", False)]


def test_ignoring_moves_the_origin_to_the_op_that_makes_the_nan():
    births, harms = [("mask", -INF, ()), ("softmax", NAN, (0,))], [("loss", (1,))]
    assert blamed(births, harms) == [("mask", False)]
    assert blamed(births, harms, {"mask"}) == [("softmax", False)]
    assert blamed(births, harms, {"mask", "softmax"}) == [("softmax", False)]


def test_an_ignored_infinity_is_harmless_only_in_a_prediction():
    births = [("mask", -INF, ())]
    assert blamed(births, [("prediction", (0,))], {"mask"}) == []
    assert blamed(births, [("loss", (0,))], {"mask"}) == [("mask", True)]


def test_a_metric_with_a_fault_of_its_own_is_a_second_finding():
    births = [("a", NAN, ()), ("b", NAN, ())]
    assert blamed(births, [("loss", (1,)), ("metric", (0,))]) == [("b", False), ("a", False)]
    assert blamed(births, [("loss", (0,)), ("metric", (0, 1))]) == [("a", False)]


PATHS = ["net/a", "net/a/dense", "net/a/mask", "net/b", "net/b/dense", "net/dense_1"]
CALLS = [Call("fit", "net", step_count=1, layers=dict.fromkeys(PATHS, "Layer"))]


@pytest.mark.parametrize(
    ("ignore", "expected"),
    [
        (" mask ", ["net/a/mask"]),
        ("a", ["net/a", "net/a/dense", "net/a/mask"]),
        (["dense"], ["net/a/dense", "net/b/dense"]),
        ("b/dense, mask", ["net/a/mask", "net/b/dense"]),
        ({"net/dense*"}, ["net/dense_1"]),
        ("n*", []),
        (None, []),
    ],
)
def test_what_an_entry_matches(ignore, expected):
    assert sorted(diagnose.ignored_paths(diagnose.ignore_entries(ignore), CALLS)) == expected


@pytest.mark.parametrize("entries", [(), ("a",), ("dense", "mask"), ("*",)])
@pytest.mark.parametrize("path", PATHS)
def test_a_switch_changes_only_its_own_branch(entries, path):
    before = diagnose.ignored_paths(entries, CALLS)
    flipped = diagnose.with_switch(entries, CALLS, path, path not in before)
    changed = before ^ diagnose.ignored_paths(flipped, CALLS)
    assert path in changed
    assert all(f"{c}/".startswith(f"{path}/") or path.startswith(f"{c}/") for c in changed)


def test_an_entry_that_matches_nothing_names_the_closest():
    with pytest.warns(UserWarning, match="no layer matches 'maks'.*closest are 'mask'"):
        diagnose.warn_of_unmatched(["maks", "a"], CALLS)
