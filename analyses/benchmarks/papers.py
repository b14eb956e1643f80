"""The figures of docs/papers.md that no notebook gives. Times are the processor's."""

import time
from dataclasses import replace

import numpy as np
from features import FILMS
from splits import Rows, main, split

import bayesmf as bmf
from bayesmf.baselines import MFMSR, SVT, WNNM, Biases, ConvMF, ItemMean, MaxMargin

WSNM = {"WSNM, p = 1/2": bmf.WSNM(), "WSNM, p = 2/3": bmf.WSNM(p=2 / 3)}


def measured(model: object, train: bmf.Ratings, test: bmf.Ratings, **options: object) -> dict:
    start = time.process_time()
    fit = model.fit(train, **options)
    seconds, score = time.process_time() - start, fit.score(test)
    return {
        "RMSE / MAE": f"{score['rmse']:.4f} / {score['mae']:.4f}",
        "MAE, rounded": f"{np.abs(fit.predict(test)['mean'].round() - test.values).mean():.4f}",
        "Time": f"{seconds:.1f} s",
    }


def wsnm(*names: str) -> Rows:
    """WSNM and the simpler baselines, with default options."""
    models = WSNM | {"MaxMargin": MaxMargin(), "Biases": Biases(), "ItemMean": ItemMean()}
    for name, (label, model) in (
        (x, y) for x in names or ("u1", "1M", "MT") for y in models.items()
    ):
        model.fit(bmf.datasets.simulate())  # compiles
        yield {"Split": name, "Model": label} | measured(model, *split(name))


def comparators() -> Rows:
    """The WSNM paper's comparison, on 1M split 49.86 / 50.14."""
    train, test = bmf.datasets.load("ml-1m").split(0.5014, seed=0)
    for label, model in (WSNM | {"WNNM": WNNM(), "SVT": SVT()}).items():
        yield {"Model": label} | measured(model, train, test)


def acceleration() -> Rows:
    """1,000 plain iterations on 1M at rank 80, then the accelerated solver to that objective."""
    train, test = split("1M")
    for label, given in WSNM.items():
        model = replace(given, rank=80, penalty=0.7)
        plain = replace(model, accelerate=False)
        aim = plain.fit(train, max_iter=1000, tol=None).history["objective"].iloc[-1]
        history = model.fit(train, max_iter=200, tol=None).history
        for each, count in (
            (plain, 1000),
            (model, history.query(f"objective <= {aim}")["iteration"].iloc[0]),
        ):
            row = {"Model": label, "Iterations": count}
            yield row | measured(each, train, test, max_iter=count, tol=None)


def text() -> Rows:
    """ConvMF and MFMSR on 1M with the films' plots, with those shuffled, and on new films."""
    plots, ratings = bmf.read_features(FILMS, columns=[], text=["Plot"]), bmf.datasets.load("ml-1m")
    shuffled = plots.set_axis(np.random.default_rng(0).permutation(plots.index))
    new = ratings.hold_out(ratings.to_frame().query("item % 5 == 0"))
    cases = {
        "Plots": (split("1M"), plots),
        "Shuffled": (split("1M"), shuffled),
        "New": (new, plots),
    }
    for case, ((train, test), table) in cases.items():
        for model in (ConvMF(), MFMSR()):
            row = {"Case": case, "Model": type(model).__name__}
            yield row | measured(model, train.with_features(items=table), test)
    yield {"Case": "New", "Model": "Biases"} | measured(Biases(), *new)


if __name__ == "__main__":
    main(__doc__, wsnm, comparators, acceleration, text)
