"""The commands. Each is a function under its flags, whose docstring is its line in the help."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bayesmf as bmf
from bayesmf.cli import files, flags
from bayesmf.cli.files import emit, save, say
from bayesmf.cli.flags import FOR_LISTS, MODELS, OUTPUT, SAVED, Flag, Group, given, ids, number
from bayesmf.errors import DataError
from bayesmf.runtime import cache_outlook, prepare_caches, replacing

if TYPE_CHECKING:
    import pandas as pd

type Command = Callable[[Namespace], int | None]

COMMANDS: dict[Command, tuple[Flag | Group, ...]] = {}
_USUAL = ("biases", "pmf", "adaptive", "constrained", "wsnm", "rbm")
_FIGURES = ("comparison.png", "error-by-activity.png", "calibration.png")
_COMPARED = [
    *("ndcg", "ndcg_se", "ndcg_diff", "ndcg_dse", "recall", "recall_se", "catalogue"),
    *("catalogue_se", "popularity", "popularity_se", "n_users"),
    *("rmse", "mae", "elpd", "se", "elpd_diff", "dse", "weight", "n", "n_cold"),
]
_TRAINING = Group(flags.PAIRS, flags.FITTING, flags.SAMPLING)


def command(*arguments: Flag | Group) -> Callable[[Command], Command]:
    """Make a function the command of its name. It may return an exit status."""

    def register(run: Command) -> Command:
        COMMANDS[run] = arguments
        return run

    return register


@command(OUTPUT)
def demo(args: Namespace) -> None:
    """Fit simulated ratings, and compare the lists and the predictions with the baselines'."""
    import pandas as pd

    train, test = bmf.datasets.simulate(users=600, items=300, ratings=30_000, seed=0).split()
    say(
        f"fitting {len(train):,} simulated ratings of 1 to 5 stars, and testing on {len(test):,} "
        "more. A higher ndcg is a better top 10, and lower errors are better predictions."
    )
    models = (
        bmf.Recommender(rating_model=bmf.AdaptivePMF(rank=8)),
        bmf.baselines.EASE(),
        bmf.baselines.Popular(),
        bmf.AdaptivePMF(rank=8),
        bmf.ConstrainedPMF(rank=8),
        bmf.PMF(rank=8),
        bmf.baselines.Biases(),
        bmf.baselines.ItemMean(),
        bmf.baselines.GlobalMean(),
    )
    fits = {type(model).__name__: model.fit(train) for model in models}
    scores = {name: {**x.score_ranking(test), **x.score(test)} for name, x in fits.items()}
    table = pd.DataFrame(scores).T[["ndcg", "recall", "rmse", "mae"]]
    table.loc[["EASE", "Popular"], ["rmse", "mae"]] = float("nan")  # they only rank
    emit(table.reset_index(names="model"), args)
    best = fits["Recommender"].recommend(7, n=5)["item"]
    say(f"Recommender's first items for user 7 are {', '.join(map(str, best))}")
    say("for your own, run: bayesmf fit RATINGS --model recommender --out model.nc")


@command(
    flags.RATINGS,
    flags.save_to("where to save, such as model.nc"),
    flags.model_name("--model", f"{', '.join(MODELS)} (default: adaptive; for pairs, recommender)"),
    flags.switch("--sample", "draw from the posterior, which gives intervals"),
    Flag("--checkpoint", "with --sample: save here as it goes, and go on from it", metavar="FILE"),
    _TRAINING,
    flags.FEATURES,
    flags.CONTEXT,
    flags.READING,
)
def fit(args: Namespace) -> int:
    """Fit a model to a file of ratings, and save it."""
    name = args.model or ("recommender" if args.pairs else "adaptive")
    _check_models([name], args)
    train = _with_withheld(files.training(args), args)
    options = files.with_validation(flags.model_options(args), args, train)
    status = _report(flags.prepare(name, options, sample=args.sample)(train), args)
    held = "pairs" if args.pairs else "ratings"
    cure = "" if args.pairs else " `bayesmf compact` writes a form without the ratings' values."
    say(f"it holds all the training {held}, so share it as you would them.{cure}")
    return status


def _check_models(names: Iterable[str], args: Namespace) -> None:
    """Refuse, before any work is done, to give pairs alone to a model of ratings."""
    if args.pairs and (others := [name for name in names if name not in FOR_LISTS]):
        raise DataError(f"{others[0]} needs ratings. For pairs use {', '.join(FOR_LISTS)}.")


def _with_withheld(train: bmf.Ratings, args: Namespace) -> bmf.Ratings:
    return train.with_withheld(files.withheld(args)) if args.withheld else train


def _report(fit: bmf.Fit, args: Namespace) -> int:
    """Save a fresh fit, say how it ended, and return the exit status."""
    save(fit, args)
    if fit.status == "interrupted":
        return 130
    if fit._record.is_posterior and not (diagnosis := fit.diagnose()).ok:
        say(f"warning: {diagnosis.message}")
    return 0


def _finished(fit: bmf.Fit) -> bmf.Fit:
    if fit.status == "interrupted":
        raise KeyboardInterrupt
    return fit


_AMONG = Flag("--among", "the items to rank (default: unrated)", choices=("unrated", "test"))


@command(
    SAVED,
    flags.source("test", "ratings that the model has not seen", metavar="TEST"),
    flags.CI_PROB,
    Group(flags.HITS, _AMONG, flags.LISTS, title="ranking metrics"),
    flags.PAIRS,
    flags.READING,
    OUTPUT,
)
def evaluate(args: Namespace) -> None:
    """Measure a saved model's error on held-out ratings."""
    import pandas as pd

    fit = bmf.load(args.model)
    test = files.more(args.test, args, fit._record.train)
    if (pairs := test.scale[0] == test.scale[1]) and args.ci_prob is not None:
        raise DataError("Pairs alone have no ratings to put intervals on. Leave out --ci-prob.")
    scores = {} if pairs else fit.score(test, ci_prob=args.ci_prob).to_dict()
    if (ranking := files.for_lists(args, flags.HITS, _AMONG)) or pairs:
        scores |= fit.score_ranking(test, **ranking).to_dict()
    counts = {name: int for name in ("n", "n_cold", "n_users") if name in scores}
    emit(pd.DataFrame([scores]).astype(counts), args, one_row=True)


@command(
    flags.RATINGS,
    flags.model_names(
        "--fit",
        f"models to fit, from {', '.join(MODELS)} (default, without --sample: {' '.join(_USUAL)}; "
        f"for lists, {' '.join(FOR_LISTS)}). --set MODEL.NAME=VALUE gives an option to one",
    ),
    flags.model_names("--sample", "models whose posterior to draw from"),
    flags.source(
        "--test", "ratings to score on (default: 0.2)", default="0.2", metavar="FILE|SHARE"
    ),
    Flag("--by", "how to hold out a share", choices=("random", "user", "time", "user_time")),
    flags.source(
        "--lists", "lists made elsewhere: user, item and rank", action="extend", nargs="+"
    ),
    Flag("--figures", f"where to write {', '.join(_FIGURES)}", type=Path, metavar="FOLDER"),
    _TRAINING,
    Group(flags.HITS, flags.LISTS, title="lists"),
    flags.FEATURES,
    flags.CONTEXT,
    flags.READING,
    OUTPUT,
)
def compare(args: Namespace) -> None:
    """Fit several models to the same ratings, and rank them on held-out ones."""
    for_lists = files.for_lists(args, flags.HITS)
    tables = {str(x): files.lists(x, "rank", "score") for x in args.lists or ()}
    usual = FOR_LISTS if for_lists or tables or args.pairs else _USUAL
    wanted = {name: (name, False) for name in args.fit or (() if args.sample else usual)}
    wanted |= {f"{name} (sampled)": (name, True) for name in args.sample or ()}
    _check_models([name for name, _ in wanted.values()], args)
    if args.pairs and args.figures:
        raise DataError("The figures are of ratings, and pairs alone have none.")
    if args.figures and {name for name, _ in wanted.values()} <= {"ease", "popular"}:
        raise DataError("The figures are of ratings, and ease and popular only rank.")
    options, fitters = _share_out(flags.model_options(args), wanted), {}
    train, test = _split(args)
    train = _with_withheld(train, args)
    for label, (name, sample) in wanted.items():
        # A model for lists aims at what is scored.
        aim = given(args, "threshold") if name in ("recommender", "ease") else {}
        own = files.with_validation(aim | options[label], args, train)
        fitters[label] = flags.prepare(name, own, sample=sample)
    if folder := args.figures and args.figures.expanduser():
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FIGURES:
            files.check_writable(folder / name, args)
    fits = {label: _finished(fitter(train)) for label, fitter in fitters.items()}
    table = bmf.compare(fits | tables, test, **for_lists)
    emit(table.filter(_COMPARED).reset_index(names="model"), args)
    if folder:
        rated = table.dropna(subset="rank").sort_values("rank")
        _draw(rated, {x: fit for x, fit in fits.items() if x in rated.index}, test, folder)


def _share_out(
    options: dict[str, Any], wanted: dict[str, tuple[str, bool]]
) -> dict[str, dict[str, Any]]:
    """Give each model the options that it has, and refuse an option that none has."""
    shares, used = {}, {"seed", "progress", "rank"}  # these may apply to none
    for label, (name, sample) in wanted.items():
        # An option for this model by name comes last, and so prevails.
        keys = {key: key for key in options if "." not in key}
        keys |= {key.partition(".")[2]: key for key in options if key.startswith(f"{name}.")}
        offered = {option: options[key] for option, key in keys.items()}
        known = flags.option_names(name, offered, sample=sample)
        shares[label] = {option: x for option, x in offered.items() if option in known}
        used |= {*shares[label], *map(keys.__getitem__, shares[label])}
    if unused := [key for key in options if key not in used]:
        raise DataError(f"None of {', '.join(wanted)} has the option {unused[0]!r}.")
    return shares


def _split(args: Namespace) -> tuple[bmf.Ratings, bmf.Ratings]:
    share = flags.parse_value(args.test)
    if isinstance(share, int | float) and not 0 < share < 1:
        raise DataError(f"--test must be a file, or a share between 0 and 1, not {args.test}.")
    if args.by and not isinstance(share, float):
        raise DataError("--by says how to hold out a share, and --test is a file.")
    ratings = files.training(args)
    if isinstance(share, float):
        if args.pairs and ratings.times is not None and not args.by:
            say(
                "warning: with times, a recommender lists what comes next, which a random split "
                "does not judge. Add --by time or --by user_time, or --time-column false."
            )
        return ratings.split(share, **given(args, "seed", "by"))
    return ratings, files.more(args.test, args, ratings)


def _draw(table: pd.DataFrame, fits: dict[str, bmf.Fit], test: bmf.Ratings, folder: Path) -> None:
    import arviz as az
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    with plt.style.context("arviz-variat"):
        size = {"figsize": (8, 2 + 0.35 * len(table))}
        ranking = az.plot_compare(table, backend="matplotlib", figure_kwargs=size).viz["figure"]
        ranking.item().axes[0].locator_params("x", nbins=4)  # sums over many ratings are wide
        figures: tuple[Any, ...] = (
            ranking.item(),
            bmf.plots.error_by_activity(fits, test).figure,
            bmf.plots.calibration(fits, test).figure,
        )
        for name, figure in zip(_FIGURES, figures, strict=True):
            with replacing(folder / name) as file:
                figure.savefig(file, format="png")
            plt.close(figure)
    say(f"wrote {', '.join(_FIGURES)} to {folder}")


@command(
    SAVED,
    flags.source("pairs", "a file with a user and an item in each row", metavar="PAIRS"),
    flags.INTERVALS,
    flags.READING_PAIRS,
    OUTPUT,
)
def predict(args: Namespace) -> None:
    """Predict the ratings of the pairs in a file."""
    fit = bmf.load(args.model)
    emit(fit.predict(files.queries(args, fit), **given(args, flags.INTERVALS)), args)


@command(
    SAVED,
    ids("--user", "default: all", dest="users"),
    number("-n", "items for each user (default: 10)"),
    flags.LISTS,
    Flag(
        "--rank-by",
        "all but the first need a posterior",
        choices=("mean", "lower", "upper", "sd", "thompson"),
    ),
    flags.switch("--lowest", "put the lowest first"),
    number("--seed", "for Thompson draws (default: 0)"),
    flags.INTERVALS,
    OUTPUT,
)
def recommend(args: Namespace) -> None:
    """List the best items that users have not rated."""
    options = files.for_lists(args, "n", "rank_by", "lowest", "seed", flags.INTERVALS)
    emit(bmf.load(args.model).recommend(args.users, **options), args)


@command(
    SAVED,
    ids("--item", "default: all", dest="items"),
    number("-n", "users for each item (default: 10)"),
    ids("--candidates", "choose among these users"),
    flags.CI_PROB,
    OUTPUT,
)
def recommend_users(args: Namespace) -> None:
    """List the best users for items, among those who have not rated them."""
    options = given(args, "n", "candidates", "ci_prob")
    emit(bmf.load(args.model).recommend_users(args.items, **options), args)


@command(
    SAVED,
    Group(
        ids("--item", "default: all", dest="items"),
        ids("--user", "with no ID, all", dest="users", nargs="*"),
        exclusive=True,
    ),
    number("-n", "how many for each (default: 10)"),
    OUTPUT,
)
def similar(args: Namespace) -> None:
    """List the items, or the users, that are most like given ones."""
    fit = bmf.load(args.model)
    nearest = fit.similar_items if args.users is None else fit.similar_users
    emit(nearest(args.users or args.items, **given(args, "n")), args)


@command(
    SAVED,
    Flag("--user", required=True, metavar="ID"),
    Flag("--item", required=True, metavar="ID"),
    Flag("--by", "the model's terms (default), or the user's ratings", choices=("term", "rating")),
    number("-n", "with --by rating: how many to list (default: 10)"),
    ids("--context", "the time or context", default=[], metavar="NAME=VALUE"),
    OUTPUT,
)
def explain(args: Namespace) -> None:
    """Show what one prediction is made of."""
    if not all("=" in x for x in args.context):
        raise DataError("Write each of --context as NAME=VALUE, such as device=tv.")
    fit = bmf.load(args.model)
    trained = fit._record.train.context
    context = {
        name: text if text in set(trained.get(name, ())) else flags.parse_value(text)
        for name, text in (x.split("=", 1) for x in args.context)
    }
    emit(fit.explain(args.user, args.item, context=context, **given(args, "by", "n")), args)


@command(SAVED, flags.SIDE, ids("--id", "default: all", dest="ids"), flags.CI_PROB, OUTPUT)
def effects(args: Namespace) -> None:
    """List how far each item's or user's ratings are above the average."""
    table = bmf.load(args.model).effects(args.side, args.ids, ci_prob=args.ci_prob)
    emit(table.sort_values("mean", ascending=False, kind="stable").reset_index(), args)


@command(SAVED, flags.CI_PROB, OUTPUT)
def components(args: Namespace) -> None:
    """List each factor's share of the variance, and whether the ratings support it."""
    emit(bmf.load(args.model).components(**given(args, "ci_prob")).reset_index(), args)


@command(SAVED, flags.SIDE, number("--factors", "how many (default: those supported)"), OUTPUT)
def loadings(args: Namespace) -> None:
    """List each item's or user's mean loadings on the rotated factors."""
    found = bmf.load(args.model).loadings(args.side, **given(args, "factors"))
    emit(found.mean(("chain", "draw")).to_pandas().add_prefix("factor_").reset_index(), args)


@command(SAVED, flags.SIDE, OUTPUT)
def factors(args: Namespace) -> None:
    """Export vectors whose dot products are the scores."""
    table = bmf.load(args.model).factors(args.side)
    emit(table.reset_index(), args)
    say(f"The dot products miss the scores by an RMSE of {table.attrs['rmse']:.4f}.")


_ADDING = Group(flags.TO_CHANGE, flags.NEW_RATINGS, flags.CHANGED, flags.WITHHELD)


@command(
    _ADDING,
    flags.switch("--new-items", "let unknown items join, and learn from the ratings"),
    flags.SEED,
    flags.READING,
    flags.FEATURES,
)
def fold_in(args: Namespace) -> None:
    """Add new users, items or ratings to a saved model, without a refit."""
    if not (args.new_items or given(args, "ratings", "withheld", "user_features", "item_features")):
        raise DataError("Give a file of ratings, or --withheld FILE, or a file of features.")
    fit = bmf.load(args.model)
    train, options = fit._record.train, given(args, "new_items", "seed")
    options |= {f"{side}_features": x for side, x in files.features(args, train).items()}
    ratings = files.more(args.ratings, args, train)
    save(fit.fold_in(ratings, withheld=files.withheld(args), **options), args)


@command(_ADDING, flags.REFITTING, flags.READING)
def update(args: Namespace) -> None:
    """Fit a saved model again with more ratings, starting from where it stands."""
    fit, options = bmf.load(args.model), given(args, flags.REFITTING)
    ratings = files.more(args.ratings, args, fit._record.train)
    save(fit.update(ratings, withheld=files.withheld(args), **options), args)


@command(
    flags.TO_CHANGE,
    flags.CHANGED,
    number("--draws", "iterations to add to each chain (default: finish as planned)"),
    Flag("--checkpoint", "save the run here as it goes; may be MODEL", metavar="FILE"),
    flags.PROGRESS,
)
def resume(args: Namespace) -> int:
    """Run a saved posterior's chains further, or finish the run in a checkpoint."""
    options = given(args, "draws", "checkpoint", "progress")
    return _report(bmf.load(args.model).resume(**options), args)


@command(
    flags.TO_CHANGE,
    ids("--user", dest="users"),
    ids("--item", dest="items"),
    flags.CHANGED,
    flags.REFITTING,
)
def remove(args: Namespace) -> None:
    """Fit a saved model afresh without some users or items."""
    save(bmf.load(args.model).without(**given(args, "users", "items", flags.REFITTING)), args)


@command(
    SAVED, flags.save_to("where to save; another file, as what it drops could not be had back")
)
def compact(args: Namespace) -> None:
    """Write a small form of a saved model, for serving."""
    save(bmf.load(args.model).compact(), args)


@command(
    flags.source("table", "a file with a row for each case, and gaps", metavar="TABLE"),
    flags.columns("--keep", "columns to copy, or none (default: a first one that labels the rows)"),
    number("-n", "write so many completed tables, for multiple imputation, one below another"),
    flags.SEED,
    flags.PROGRESS,
    flags.READING_TABLES,
    OUTPUT,
)
def impute(args: Namespace) -> None:
    """Fill the gaps in a table of numbers."""
    import pandas as pd

    frame, numeric = files.table(args)
    frame.columns = frame.columns.astype(str)
    if len(twice := frame.columns[frame.columns.duplicated()]) or (
        args.n and "imputation" in frame
    ):
        raise DataError(f"Two columns would be named {[*twice, 'imputation'][0]!r}. Rename one.")
    gaps = frame.iloc[:, numeric]
    imputer = bmf.Imputer(**given(args, "seed", "progress")).fit(gaps)
    if args.n is None:
        filled = imputer.transform(gaps)
    else:
        tables = dict(enumerate(imputer.sample(gaps, **given(args, "n", "seed")), 1))
        filled = pd.concat(tables, names=["imputation"]).reset_index("imputation")
    filled = filled.join(frame.drop(columns=gaps.columns))
    emit(filled[[*frame, *["imputation"] * bool(args.n)]], args)
    kept = ", ".join(map(repr, frame.columns.difference(gaps.columns, sort=False)))
    say(f"filled {gaps.isna().sum().sum():,} gaps" + f", and copied {kept} as it is" * bool(kept))


@command(
    flags.model_name("--model", "as for fit (default: adaptive)", default="adaptive"),
    flags.switch("--sample", "compile for a posterior, and not for a point fit"),
    flags.settings("an option of the later fits, such as likelihood=ordinal; may be repeated"),
)
def warm(args: Namespace) -> None:
    """Compile a model's code now, as for a container image, so that later fits need not."""
    if prepare_caches():
        raise DataError(f"Compiled code would not be kept. {cache_outlook()}")
    # The warm-up keeps its usual length, so that every move is made.
    options = ({"draws": 10} if args.sample else {}) | dict(args.set)
    fitter = flags.prepare(args.model, options, sample=args.sample)
    with warnings.catch_warnings(action="ignore"):  # how well made-up ratings fit concerns nobody
        _finished(fitter(bmf.datasets.simulate()))
    say(f"{args.model} is compiled")
