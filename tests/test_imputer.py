"""`Imputer` fills tables, keeps what it was given, and works where scikit-learn's would."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import bayesmf as bmf
from bayesmf.cli import main
from bayesmf.imputation import latent
from bayesmf.imputation.latent import Cells, Draw
from bayesmf.imputation.marginals import Marginal

RNG = np.random.default_rng(0)
COVARIANCE = 0.6 + 0.4 * np.eye(6)
Z = RNG.multivariate_normal(np.zeros(6), COVARIANCE, 700).T
WHOLE = pd.DataFrame(
    {
        "mass": 4000 + 500 * Z[0],
        "ill": 1.0 * (Z[1] > 0.6),
        "mark": np.digitize(Z[2], [-1, 0, 0.3, 1.5]) + 1.0,
        "visits": np.floor(np.exp(1.5 + Z[3])),
        "spent": np.expm1(Z[4]).clip(0),
        "ratio": (0.5 + 0.1 * Z[5]).clip(max=0.6),
    },
    [f"case {k}" for k in RNG.permutation(700)],
)
SEEN = WHOLE.mask(RNG.random(WHOLE.shape) < 0.2)
OLD, NEW = SEEN[:400], SEEN[400:]


@pytest.fixture(scope="module")
def imputer():
    return bmf.Imputer().fit(OLD)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(latent, "TUNE", 10)
    monkeypatch.setattr(latent, "DRAWS", 3)


def test_each_column_gets_the_likelihood_that_suits_it(imputer):
    assert imputer.likelihoods_.tolist() == [
        "normal",
        "binary",
        "ordinal",
        "count",
        "amount",
        "normal",
    ]


def test_new_rows_are_filled_nearly_as_well_as_the_true_model_would(imputer):
    filled = imputer.transform(NEW)
    pd.testing.assert_frame_equal(filled.where(NEW.notna()), NEW, check_exact=True)
    assert filled["ill"].between(0, 1).all()
    best = []  # as if it knew the covariance, and the latent value of every cell that is seen
    for z, seen in zip(Z.T[400:], NEW.notna().to_numpy(), strict=True):
        if not seen[0]:
            weights = np.linalg.solve(COVARIANCE[seen][:, seen], COVARIANCE[seen, 0])
            best.append(500 * (z[seen] @ weights - z[0]))
    errors = (filled - WHOLE[400:])["mass"][NEW["mass"].isna()]
    assert np.sqrt(np.mean(errors**2) / np.mean(np.square(best))) < 1.12


def test_a_row_is_filled_alike_whatever_comes_with_it(imputer):
    again = pickle.loads(pickle.dumps(imputer))
    pd.testing.assert_frame_equal(again.transform(NEW[::-7]), imputer.transform(NEW)[::-7])


def test_sampled_tables_hold_values_that_the_columns_could_and_cover_the_truth(imputer):
    tables, gaps = imputer.sample(SEEN, n=100), SEEN.isna()
    for table in tables[:5]:
        pd.testing.assert_frame_equal(table.where(~gaps), SEEN, check_exact=True)
        assert set(table["ill"]) == {0, 1}
        assert set(table["mark"]) == {1, 2, 3, 4, 5}
        assert (table["visits"] % 1 == 0).all()
        assert (table[["visits", "spent"]].min().tolist(), table["ratio"].max()) == ([0, 0], 0.6)
    drawn, zeros = np.array(tables), np.mean(WHOLE["spent"][gaps["spent"]] == 0)
    assert np.mean(drawn[:, gaps["spent"], 4] == 0) == pytest.approx(zeros, abs=0.06)
    ranks = np.mean(drawn[..., 0] < WHOLE["mass"].to_numpy(), axis=0)[gaps["mass"]]
    assert stats.kstest(ranks, "uniform").pvalue > 0.05
    errors = (drawn.mean(0) - imputer.transform(SEEN)).where(gaps).mean() / WHOLE.std()
    assert errors.abs().max() < 0.03
    assert imputer.sample(SEEN, n=1)[0].equals(tables[0])


def test_a_rows_posterior_given_intervals_is_that_of_rejection_sampling():
    draw = Draw(
        np.array([0.2, 0, -0.1, 0]), RNG.normal(0, 0.7, (4, 2)), np.array([0.3, 0.1, 0.2, 1])
    )
    low, high = np.array([[0.5, -0.2, -1e3, np.nan]]), np.array([[1e3, 0.6, 0, np.nan]])
    scores = RNG.normal(size=(1_000_000, 2)) @ draw.loadings.T
    rows = RNG.normal(draw.mean + scores, draw.noise_variance**0.5)
    kept = scores[((rows > low) & (rows < high))[:, :3].all(1)]
    mean, variance = draw.scores(draw.given(Cells(low, high)))
    np.testing.assert_allclose([mean[0], variance[0]], [kept.mean(0), kept.var(0)], rtol=0.05)


@pytest.mark.parametrize("name", WHOLE)
def test_a_columns_map_is_undone_by_its_intervals_and_takes_a_new_record(name):
    values = WHOLE[name].to_numpy()
    marginal = Marginal.of(values)
    low, high = marginal.interval(values)
    np.testing.assert_allclose(marginal.value((low + high) / 2), values, rtol=1e-9, atol=1e-12)
    assert np.isfinite(marginal.interval(np.array([-1e9, 1e9]))).all()
    expected = marginal.expected(np.zeros(1), np.ones(1)).item()
    assert expected == pytest.approx(values.mean(), abs=0.08 * values.std())


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        (stats.logistic.cdf(2 + 1.5 * Z[0]), 0, 1),
        (-np.exp(Z[0]), -99, 0),
        (Z[0] + 90 * (Z[1] > 0), -5, 95),
    ],
    ids=["proportions", "negative", "clusters"],
)
def test_a_column_that_no_formula_fits_keeps_its_shape(values, low, high):
    drawn = Marginal.of(values).value(Z[2])
    assert low <= drawn.min() < drawn.max() <= high
    assert stats.ks_2samp(drawn, values).pvalue > 0.05


def test_a_new_value_between_levels_or_beyond_them_keeps_its_order():
    low, high = Marginal.of(WHOLE["mark"].to_numpy()).interval(np.array([0, 2.1, 2.5, 2.9, 8]))
    np.testing.assert_array_equal(low, high)
    assert np.all(np.diff(low) > 0)


def test_the_result_is_of_the_kind_that_was_given(imputer):
    expected = imputer.transform(NEW).to_numpy()
    array = NEW.to_numpy(np.float32)
    for table in array, pl.from_pandas(NEW), pa.Table.from_pandas(NEW, preserve_index=False):
        found = imputer.transform(table)
        assert type(found) is type(table)
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-3, atol=1e-3)
    assert imputer.transform(array).dtype == np.float32
    assert np.isnan(array).any()
    typed = NEW.astype({"ill": "boolean", "mark": "category", "visits": "Int64", "mass": "float32"})
    assert imputer.sample(typed, n=1)[0].dtypes.equals(typed.dtypes)
    assert imputer.transform(typed).notna().all().all()


@pytest.mark.slow
def test_it_works_in_a_pipeline_and_under_clone(brief):
    features, target = SEEN.iloc[:200, 1:], WHOLE["mass"][:200]
    pipeline = make_pipeline(bmf.Imputer(seed=3), LinearRegression()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"imputer__rank": [1, 2]}, cv=2).fit(features, target)
    assert search.best_score_ > 0.3
    assert search.best_estimator_[:-1].get_feature_names_out().tolist() == list(features)
    twin = clone(fitted := search.best_estimator_[0])
    assert not hasattr(twin, "likelihoods_")
    assert twin.fit_transform(features).equals(fitted.transform(features))
    assert isinstance(twin.transform(features.to_numpy()), pd.DataFrame)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "table",
    [
        [[1.5], [np.nan], [2.5], [7.0]],
        [[1, np.nan], [np.nan, 2]],
        [[np.nan, np.nan], [1, 5], [2, 5], [3, np.nan]],
        [[1.0, 2.0]],
        np.where(
            RNG.random((5, 80)) < [[0], [0.3], [0.3], [0.3], [0.3]], np.nan, RNG.random((5, 80))
        ),
    ],
)
def test_odd_little_tables_are_filled_within_their_range(table, brief):
    imputer = bmf.Imputer().fit(table)
    for filled in imputer.transform(table), *imputer.sample(table, n=2):
        assert np.abs(filled).max() < 5 * np.nanmax(table)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (OLD.assign(town="Leeds"), "'town' holds 'Leeds', which is not a number"),
        (OLD.assign(day=pd.Timestamp("2020-01-01")), "'day' holds .* not a number"),
        (OLD.assign(none=None), "'none' has no value"),
        (OLD.assign(far=np.inf), "'far' holds inf"),
        (OLD[:0], "empty"),
        (OLD["mass"], "2-D"),
    ],
)
def test_a_table_that_cannot_be_filled_is_refused(table, message):
    with pytest.raises(bmf.DataError, match=message):
        bmf.Imputer().fit(table)


def test_other_columns_than_were_fitted_are_refused(imputer):
    for table, message in (
        (NEW.iloc[:, ::-1], "'ratio' where 'mass'"),
        (NEW.iloc[:, 1:], "5 columns"),
    ):
        with pytest.raises(bmf.DataError, match=message):
            imputer.transform(table)
    with pytest.raises(bmf.DataError, match="not fitted"):
        bmf.Imputer().transform(NEW)


def test_the_command_fills_a_file_and_copies_its_labels(tmp_path, brief, capsys):
    source, out = str(tmp_path / "table.csv"), str(tmp_path / "filled.csv")
    table = OLD.rename(columns={"ill": "=ill"}).round(3)
    table.to_csv(source, sep=";", decimal=",", na_rep="NA", index_label="case")
    assert main(["impute", source, "--decimal", ",", "--out", out]) == 0
    filled = pd.read_csv(out, index_col=0).rename(columns={"'=ill": "=ill"}).rename_axis(None)
    pd.testing.assert_frame_equal(filled, bmf.Imputer().fit_transform(table))
    table.assign(town="York").fillna(-99).to_csv(source, index=False)
    assert main(["impute", source, "--missing", "-99", "--out", out]) == 1
    assert "line 2, column 'town': 'York' is not a number" in capsys.readouterr().err
    assert (
        main(["impute", source, "--missing", "-99", "--keep", "town", "-n", "3", "--out", out]) == 0
    )
    assert pd.read_csv(out).groupby("imputation")["mark"].min().tolist() == [1, 1, 1]
    Path(source).write_text("self,b\n1.5,True\n,\n2.5,False\n\n3.1,\n4.2,True\n,\n")
    assert main(["impute", source, "--out", out]) == 0
    assert pd.read_csv(out).notna().sum().tolist() == [4, 4]
    assert "line 2 is followed by a blank row" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["impute"], ["fit", "--layout", "wide"]], ids=str)
@pytest.mark.parametrize(
    ("rows", "message"),
    [("", "holds no "), ("a,1,2\nb,3,\nc,2,5\nTotal,6,7\n", "line 5 is named as a row of totals")],
)
def test_a_file_without_rows_or_with_totals_is_refused(tmp_path, capsys, command, rows, message):
    (source := tmp_path / "table.csv").write_text("name,x,y\n" + rows)
    out = tmp_path / ("filled.csv" if command == ["impute"] else "model.nc")
    assert main([*command, str(source), "--out", str(out)]) == 1
    assert message in capsys.readouterr().err
