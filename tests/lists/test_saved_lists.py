"""Saved models of choices list what the release that wrote them did.

The answers in ``tests/saved`` ask for the list of a user who has every item, which is empty.
"""

from pathlib import Path

import pytest

import bayesmf as bmf

FIRSTS = {
    "format-2/recommender": ({2: 0.06345, 11: 0.03338}, {27: 0.05381, 22: 0.03385}),
    "format-2/pairs": ({11: 0.21953, 23: 0.2014}, {1: 0.13405, 27: 0.11919}),
    "format-2/ease": ({2: 0.32326, 3: 0.22615}, {22: 0.25785, 27: 0.22362}),
    "format-2/dual-ease": ({2: 0.17328, 11: 0.0851}, {25: 0.16282, 27: 0.16282}),
    "format-2/popular": ({11: 0.65, 23: 0.65}, {12: 0.975, 20: 0.95}),
    "format-3/pairs": ({2: 0.20139, 11: 0.17987}, {1: 0.09982, 29: 0.0909}),
    "format-3/compact-recommender": ({2: 0.06624, 13: 0.04341}, {27: 0.04293, 1: 0.03555}),
}
"""The scores of the first two items for a known user, and for one who is folded in."""


@pytest.mark.parametrize("name", FIRSTS)
def test_it_lists_what_it_listed(name):
    fit = bmf.load(Path(__file__).parents[1] / "saved" / f"{name}.nc")
    new = [("new", 0), ("new", 3)] if "pairs" in name else [("new", 0, 5), ("new", 3, 1)]
    lists = fit.recommend("u1", n=2), fit.fold_in(new).recommend("new", n=2)
    for found, expected in zip(lists, FIRSTS[name], strict=True):
        assert found.set_index("item")["score"].to_dict() == pytest.approx(expected, abs=1e-5)
