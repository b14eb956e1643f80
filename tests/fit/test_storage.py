import os
import pickle
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesmf as bmf
from bayesmf.fit.record import Recipe
from tests.fit.helpers import all_pairs, random_fit

pytestmark = pytest.mark.slow

PAIRS = all_pairs([0, 1, 999], [0, 1, 999])


@pytest.fixture
def saved(tmp_path):
    random_fit("posterior").save(tmp_path / "model.nc")
    return tmp_path / "model.nc"


def python(code, *args):
    command = [sys.executable, "-c", f"import sys, bayesmf as bmf\n{code}", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def rewrite(path, change):
    tree = xr.load_datatree(path)
    change(tree)
    tree.to_netcdf(path)


def test_a_loaded_model_gives_the_same_answers(fit, tmp_path):
    path = tmp_path / "model.nc"
    fit.save(path)
    bmf.load(path).save(path)
    loaded = bmf.load(path)
    for ask in (
        lambda f: f.predict(PAIRS),
        lambda f: f.recommend(),
        lambda f: f.similar_items(),
        lambda f: f.fold_in([(999, 0, 5)]).predict(PAIRS),
        lambda f: f.history,
    ):
        pd.testing.assert_frame_equal(ask(loaded), ask(fit))
    assert repr(loaded) == repr(fit)
    assert [each.name for each in tmp_path.iterdir()] == ["model.nc"]


def test_a_new_process_serves_without_a_compiler(saved):
    run = python(
        """
fit = bmf.load(sys.argv[1]).fold_in([(999, 0, 5)])
fit.predict([(1, 1)]), fit.similar_items(1), fit.to_dense(), fit.score_ranking([(999, 1, 5)])
print(fit.recommend(999).to_json(double_precision=15))
print([name for name in ("pymc", "pytensor", "numba") if name in sys.modules])
""",
        saved,
    )
    lists = random_fit("posterior").fold_in([(999, 0, 5)]).recommend(999)
    assert run.stdout.splitlines() == [lists.to_json(double_precision=15), "[]"], run.stderr


@pytest.mark.parametrize("fate", ["SIG_DFL", "SIG_IGN"], ids=["killed", "no space"])
def test_a_failed_save_leaves_the_earlier_file_whole(saved, fate):
    before = saved.read_bytes()
    # Past the limit a write kills the process or, with the signal ignored, fails as on a full disk.
    run = python(
        f"""
import resource, signal
fit = bmf.load(sys.argv[1]).fold_in([(999, 0, 5)])
signal.signal(signal.SIGXFSZ, signal.{fate})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before) // 2},) * 2)
try:
    fit.save(sys.argv[1])
except OSError as error:
    print(error.filename)
""",
        saved,
    )
    assert saved.read_bytes() == before
    if fate == "SIG_DFL":
        assert run.returncode < 0
        assert len(list(saved.parent.glob(".*.partial"))) == 1
        bmf.load(saved).save(saved)
    else:
        assert (run.returncode, run.stdout.strip(), run.stderr) == (0, str(saved), "")
    assert list(saved.parent.iterdir()) == [saved]


def test_a_save_in_progress_is_not_cleared(saved, monkeypatch):
    fit, sync = bmf.load(saved), os.fsync

    def another_save_first(descriptor):
        monkeypatch.undo()
        fit.save(saved)
        sync(descriptor)

    (theirs := saved.with_name(".download.partial")).write_text("not a draft of a model")
    monkeypatch.setattr(os, "fsync", another_save_first)
    fit.fold_in([(999, 0, 5)]).save(saved)
    assert 999 in bmf.load(saved).users
    assert set(saved.parent.iterdir()) == {saved, theirs}


@pytest.mark.parametrize("name", ["ratings.csv", "trace.nc"])
def test_what_is_no_model_is_not_replaced(tmp_path, name):
    fit, path = random_fit("point"), tmp_path / name
    if name == "ratings.csv":
        fit.ratings.to_frame().to_csv(path)
    else:
        xr.Dataset({"mu": ("draw", [1.0, 2.0])}).to_netcdf(path, engine="h5netcdf")
    before = path.read_bytes()
    with pytest.raises(bmf.DataError, match="which is not a model"):
        fit.save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kept", [slice(0), slice(-23)], ids=["empty", "unsealed"])
def test_an_empty_file_or_any_model_is_replaced(saved, kept):
    saved.write_bytes(saved.read_bytes()[kept])
    random_fit("point").save(saved)
    assert bmf.load(saved).idata.attrs["estimate"] == "point"


def test_saving_again_keeps_a_file_private(saved):
    saved.chmod(0o600)
    mode = saved.stat().st_mode
    bmf.load(saved).save(saved)
    assert saved.stat().st_mode == mode


@pytest.mark.parametrize("name", [".", "missing/model.nc"])
def test_a_place_that_cannot_be_written_is_named(tmp_path, name):
    with pytest.raises(OSError, match=r"folder does not exist|Not a regular file") as caught:
        random_fit("point").save(tmp_path / name)
    assert caught.value.filename == str(tmp_path / name)


def test_damage_anywhere_is_noticed(saved):
    whole = saved.read_bytes()
    for at in range(0, len(whole) - 30, len(whole) // 60):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            saved.write_bytes(damaged)
            with pytest.raises(bmf.DataError, match="is damaged"):
                bmf.load(saved)


def test_a_pickle_is_refused_and_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "model.nc").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(bmf.DataError, match="not a saved bayesmf model"):
        bmf.load(tmp_path / "model.nc")
    assert not (tmp_path / "ran").exists()


def out_of_range(tree):
    tree["constant_data/item_index"] = tree["constant_data/item_index"] + 1000


def without_factors(tree):
    del tree["posterior"]["item_factors"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tree: tree.attrs.clear(), "not a model that bayesmf saved"),
        (lambda tree: tree.attrs.update(format_version=99), "version 99.*Upgrade"),
        (lambda tree: tree.attrs.update(format_version="x"), "is damaged"),
        (lambda tree: tree.attrs.update(predictor="os.system"), "kind 'os.system'"),
        (out_of_range, "is damaged"),
        (without_factors, "is damaged"),
    ],
)
def test_a_foreign_newer_or_inconsistent_file_is_refused(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(bmf.DataError, match=message):
        bmf.load(saved)


def test_a_file_that_xarray_wrote_again_still_loads(saved):
    before = bmf.load(saved).predict(PAIRS)
    rewrite(saved, lambda tree: tree.attrs.update(note="mine"))
    pd.testing.assert_frame_equal(bmf.load(saved).predict(PAIRS), before)


def test_a_file_too_large_for_memory_is_refused(saved, monkeypatch):
    monkeypatch.setattr("bayesmf.runtime.memory.free_memory", lambda: 1000)
    with pytest.raises(bmf.DataError, match="would need"):
        bmf.load(saved)


def round_trip(folder, users, items, values):
    """Each user rates the item in the same place, and the first item."""
    frame = pd.DataFrame({"user": users + users[1:], "item": items + items[:1] * (len(users) - 1)})
    frame["rating"] = np.resize(values, len(frame))
    frame.to_csv(folder / "ratings.csv", index=False)
    ratings = bmf.read_ratings(folder / "ratings.csv")
    fit = bmf.baselines.Biases().fit(ratings)
    fit.save(folder / "model.nc")
    loaded = bmf.load(folder / "model.nc")
    answers = loaded.predict(frame)
    pd.testing.assert_frame_equal(answers, fit.predict(frame))
    assert answers[["known_user", "known_item"]].all(axis=None)
    assert loaded.scale == pytest.approx((min(values), max(values)), rel=1e-15)
    dense = loaded.to_dense()
    assert sorted(map(str, dense.indexes["user"])) == sorted(map(str, users))
    assert sorted(map(str, dense.indexes["item"])) == sorted(map(str, items))


@pytest.mark.parametrize(
    "times",
    [[3, 1, 2], [0.5, 1.5, 2.5], pd.date_range("2020-01-01", periods=3)],
    ids=["integers", "floats", "dates"],
)
def test_times_survive_a_fold_in_and_a_save(times, tmp_path):
    frame = pd.DataFrame({"user": [0, 0, 1], "item": [0, 1, 1], "rating": [1, 5, 3], "time": times})
    fit = random_fit("point", bmf.Ratings.from_frame(frame))
    fit.fold_in(frame[:1].assign(user=2)).fold_in([(3, 0, 5)]).save(tmp_path / "model.nc")
    found = bmf.load(tmp_path / "model.nc").ratings.to_frame()["time"]
    assert found.tolist() == [*times, times[0], max(times)]


@pytest.mark.parametrize(
    "text", ["open('ran', 'w')", "load(path='x')", "PMF(rank=__import__('os'))", "a blend of 'a'"]
)
def test_the_text_of_an_earlier_format_can_name_only_models(text, tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "saved/format-2/biases.nc", tmp_path)
    rewrite(path, lambda tree: tree.attrs.update(model=text))
    with pytest.raises(bmf.DataError, match="cannot make it again"):
        _ = bmf.load(path).model


@pytest.mark.parametrize(
    "recipe", [Recipe("load", {"path": "x"}), Recipe("PMF", {"rank": Recipe("open", {})})], ids=repr
)
def test_a_saved_recipe_can_name_only_models(saved, recipe):
    rewrite(saved, lambda tree: tree.attrs.update(recipe=recipe.to_json()))
    with pytest.raises(bmf.DataError, match=f"^{recipe.name}.* cannot make it again"):
        _ = bmf.load(saved).model


def test_ids_keep_their_form(tmp_path):
    users = ["007", "7", "NA", "é", "1234567890123456789", "=1+1", "[red]", "$x$", "a\x1b[31mb"]
    round_trip(tmp_path, users, [9223372036854775807 - n for n in range(9)], [1, 5])


# The readers trim an id and join its accents.
TEXT = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff"), max_size=6
)
TEXT = TEXT.map(lambda text: unicodedata.normalize("NFC", text).strip()).filter(bool)
IDS = st.one_of(
    st.lists(each, min_size=4, max_size=4, unique=True) for each in (TEXT, st.integers())
)


@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(IDS, IDS, st.floats(-1e9, 1e9), st.floats(1e-3, 1e9))
def test_any_ids_and_scale_survive_read_fit_save_and_load(
    tmp_path_factory, users, items, low, span
):
    round_trip(tmp_path_factory.mktemp("trip"), users, items, [low, low + span, low + span / 3])
