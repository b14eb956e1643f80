"""The flags that commands share, and how their text becomes options of the API and models."""

from __future__ import annotations

import inspect
import re
from argparse import Action, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import bayesmf as bmf
from bayesmf.errors import DataError

_BASELINES = "GlobalMean ItemMean Biases SVD SVT WNNM RBM MaxMargin ConvMF MFMSR Popular EASE"
MODELS = {
    "pmf": "PMF",
    "adaptive": "AdaptivePMF",
    "constrained": "ConstrainedPMF",
    "hierarchical": "HierarchicalPMF",
    "wsnm": "WSNM",
    "recommender": "Recommender",
} | {name.lower(): f"baselines.{name}" for name in _BASELINES.split()}
FOR_LISTS = ("recommender", "ease", "popular")
_SPELLINGS = {role: f"{role}-column" for role in ("user", "item", "rating", "time", "weight")} | {
    "id": "feature-id",
    "columns": "feature-columns",
    "names": "user-feature-names or --item-feature-names",
}


class Flag:
    """An argument of a command. Its ``dest`` is the name of the option in the API."""

    def __init__(self, name: str, about: str | None = None, **settings: Any) -> None:
        self.name, self.settings = name, settings | {"help": about}
        self.options = [settings.get("dest", name.lstrip("-").replace("-", "_"))]

    def add_to(self, parser: Any) -> None:
        parser.add_argument(self.name, **self.settings)


class Group:
    """Flags that go together, under a ``title`` of their own in the help if there is one."""

    def __init__(self, *flags: Flag | Group, title: str = "", exclusive: bool = False) -> None:
        self.flags, self.title, self.exclusive = flags, title, exclusive
        self.options: list[str] = [option for flag in flags for option in flag.options]

    def add_to(self, parser: Any) -> None:
        parser = parser.add_argument_group(self.title) if self.title else parser
        parser = parser.add_mutually_exclusive_group() if self.exclusive else parser
        for flag in self.flags:
            flag.add_to(parser)


class Source(str):
    """The path of a file that a command reads, and so must not write over."""


class _OneOrMore(Action):
    """Store a value, or a list of them if the flag is repeated."""

    def __call__(self, parser: Any, args: Any, value: Any, option_string: Any = None) -> None:
        if (old := getattr(args, self.dest)) is not None:
            value = [*old, value] if isinstance(old, list) else [old, value]
        setattr(args, self.dest, value)


def given(args: Namespace, *wanted: str | Flag | Group) -> dict[str, Any]:
    """Return those of the options that were given, so that the defaults are the API's own."""
    names = (name for x in wanted for name in ([x] if isinstance(x, str) else x.options))
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def spell(option: str, value: str = "") -> str:
    """Spell an option that some advice names, and any value of it, as a flag."""
    name = _SPELLINGS.get(option, option.replace("_", "-"))
    return f"--{name} {'LOW HIGH' if option == 'scale' and value else value}".rstrip()


def parse_value(text: str) -> Any:
    """Parse a number, a fraction such as 2/3, true, false or none. Anything else is text."""
    above, _, below = text.partition("/")
    for parse in (int, float, lambda _: float(above) / float(below)):
        with suppress(ValueError, ZeroDivisionError):
            return parse(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def parse_column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"give NAME=VALUE, not {text!r}")
    return name.strip().replace("-", "_"), parse_value(value.strip())


def _time_column(text: str) -> str | int:
    return False if text.lower() == "false" else parse_column(text)


def _separator(text: str) -> str:
    return text.replace(r"\t", "\t")


def _marker(text: str) -> str | float:
    return float(text) if re.fullmatch(r"-?\d+(\.\d*)?", text) else text


def _boolean(text: str) -> bool:
    if not isinstance(value := parse_value(text), bool):
        raise ArgumentTypeError(f"give true or false, not {text!r}")
    return value


def _table_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".csv", ".json", ".parquet"):
        raise ArgumentTypeError(f"{text!r} must end in one of .csv, .json, .parquet")
    return Path(text)


# Kinds of flag, which take a name and a line of help
number = partial(Flag, type=int)
switch = partial(Flag, action="store_true")
source = partial(Flag, type=Source, metavar="FILE")
ids = partial(Flag, action="extend", nargs="+", metavar="ID")
columns = partial(ids, metavar="COLUMN")
model_name = partial(Flag, choices=MODELS, metavar="NAME")
model_names = partial(model_name, action="extend", nargs="+")
settings = partial(Flag, "--set", type=_setting, action="append", default=[], metavar="NAME=VALUE")
save_to = partial(Flag, "--out", dest="save_to", type=Path, required=True, metavar="MODEL")


def _column(role: str, more: str = "", parse: Any = parse_column, **settings: Any) -> Flag:
    about = f"the {role} column's name, or its position from 0{more}"
    return Flag(spell(role), about, dest=role, type=parse, metavar="COLUMN", **settings)


SAVED = source("model", "a saved model", metavar="MODEL")
TO_CHANGE = Flag("model", "a saved model", metavar="MODEL")
CHANGED = save_to("where to save; may be the same")
RATINGS = source("ratings", "a file with a user, an item and a rating a row", metavar="RATINGS")
NEW_RATINGS = source("ratings", "the new ratings", nargs="?", metavar="RATINGS")
WITHHELD = source("--withheld", "pairs known to be rated, whose values are unknown")
PAIRS = switch("--pairs", "the files hold only users and items, such as clicks or purchases")
SIDE = Flag("side", choices=("user", "item"))
SEED = number("--seed", "the same seed gives the same result (default: 0)")
PROGRESS = Flag("--progress", "default: in a terminal", action=BooleanOptionalAction)
CI_PROB = Flag("--ci-prob", "an interval's probability (default: 0.89)", type=float, metavar="P")
INTERVALS = Group(
    CI_PROB,
    Flag(
        "--no-noise",
        "for the expected rating, not a new one",
        dest="include_noise",
        action="store_false",
    ),
    title="intervals, for a posterior",
)
LISTS = Group(
    ids("--candidates", "choose among these items"),
    source("--candidate-pairs", "each user's own candidates"),
    ids("--exclude", "leave out these items"),
    source("--exclude-pairs", "items to leave out for some users"),
    switch("--repeats", "list what a user already has too", default=None),
    Flag("--diversity", "from 0 to 1, to vary each list", type=float, metavar="D"),
    number("--min-ratings", "leave out items with fewer ratings", metavar="N"),
    Flag("--discovery", "from 0, familiar items, to 1, discoveries", type=float, metavar="D"),
)
HITS = Group(
    number("-k", "add the ranking metrics, such as NDCG and recall, for lists of this length"),
    Flag("--threshold", "the lowest rating that is a hit", type=float, metavar="RATING"),
)
FITTING = Group(
    number("--rank", "the number of factors"),
    settings("any other option of a model or its fit, such as link=logistic; may be repeated"),
    source("--validation", "ratings to stop on, or a share to set aside", metavar="FILE|SHARE"),
    WITHHELD,
    SEED,
    PROGRESS,
)
SAMPLING = Group(
    number("--draws", "iterations of each chain after the warm-up"),
    number("--tune", "iterations of warm-up"),
    number("--chains", "the number of chains"),
    number("--thin", "keep one iteration in this many"),
    Flag("--sampler", "default: gibbs", choices=("gibbs", "nuts")),
    Flag(
        "--hyperparameters",
        "hold the priors' parameters after the warm-up, or keep drawing them (default: tuned)",
        choices=("tuned", "sampled"),
    ),
    title="sampling",
)
REFITTING = Group(
    number("--draws", "for a posterior: each chain's draws (default: as many as now)"),
    number("--tune", "for a posterior: sweeps of warm-up"),
    number("--thin", "for a posterior: keep one in so many of --draws"),
    SEED,
)
FEATURE_KINDS = Group(
    columns("--feature-id", "the ids' column, if it is neither usual nor first", dest="id"),
    columns("--feature-columns", "other feature columns to use (default: all)", dest="columns"),
    columns("--tags", "feature columns with several labels in a cell, such as Comedy|Drama"),
    columns("--text", "feature columns of free text"),
    columns("--categories", "feature or context columns whose numbers are codes"),
)
FEATURES = Group(
    source("--user-features", "a file with a row for each user"),
    columns("--user-feature-names", "its columns, if it has no header"),
    source("--item-features", "a file with a row for each item"),
    columns("--item-feature-names", "its columns, if it has no header"),
    FEATURE_KINDS,
    title="features",
)
CONTEXT = columns("--context", "columns of the ratings that describe each rating")
CELLS = Group(
    Flag("--header", "whether the columns have names", type=_boolean, metavar="{true,false}"),
    Flag("--separator", r"what stands between fields; \t is a tab", type=_separator),
    Flag("--encoding", "the encoding of a text file (default: utf-8)"),
    Flag("--sheet", "the sheet of a workbook"),
)
MISSING = Flag("--missing", "what stands for a gap", type=_marker, metavar="MARKER")
VALUES = Group(
    Flag("--scale", "the possible ratings", type=float, nargs=2, metavar=("LOW", "HIGH")),
    Flag("--duplicates", "for repeated pairs", choices=("error", "first", "last", "mean")),
    MISSING,
    Flag("--unrated", "what stands for 'seen, not rated'", type=_marker, metavar="MARKER"),
    Flag("--as-user", "whose ratings these are, if no column says", metavar="ID"),
    Flag("--bad-rows", "for damaged rows (default: error)", choices=("error", "skip")),
    Flag("--layout", "wide has a column for each item", choices=("long", "wide")),
)
_TIME = _column("time", "; false leaves the times out", _time_column)
_DECIMAL = Flag("--decimal", "the decimal mark, . or ,", choices=(".", ","), metavar="MARK")
READING = Group(
    _column("user"),
    _column("item", "; in a wide file, repeat it to list the items", action=_OneOrMore),
    _column("rating"),
    _column("weight", "; a rating counts so many times"),
    _TIME,
    CELLS,
    VALUES,
    _DECIMAL,
    title="reading files",
)
READING_TABLES = Group(CELLS, MISSING, _DECIMAL, title="reading files")
READING_PAIRS = Group(
    _column("user"), _column("item"), _TIME, CELLS, _DECIMAL, title="reading files"
)
OUTPUT = Group(
    switch("--csv", "print CSV"),
    switch("--json", "print JSON"),
    Flag("--out", "write .csv, .json or .parquet", type=_table_path, metavar="FILE"),
    title="output (default: a table)",
    exclusive=True,
)


def model_options(args: Namespace) -> dict[str, Any]:
    """Return the options of models and of their fits, with any validation file not yet read."""
    named = given(args, "rank", "validation", SEED, PROGRESS, SAMPLING, "checkpoint")
    return dict(args.set) | named


def prepare(name: str, options: dict[str, Any], *, sample: bool = False) -> Callable[..., bmf.Fit]:
    """Return the model's ``fit`` or ``sample``, with each option bound where it belongs."""
    from bayesmf.runtime.options import generator

    kind, method = _kind(name), "sample" if sample else "fit"
    known = option_names(name, options, sample=sample)
    if unknown := [key for key in options if key not in known]:
        cure = f"Its options are {', '.join(known)}."
        if unknown[0] in _keywords(getattr(kind, "sample", kind)):
            cure = "Add --sample."
        raise DataError(f"{name} has no option {unknown[0]!r} in a {method}. {cure}")
    generator(options.get("seed"))  # a bad seed is refused by the models that need none, too
    rest = {key: value for key, value in options.items() if not key.startswith("priors.")}
    if sizes := {key.removeprefix("priors."): options[key] for key in options.keys() - rest.keys()}:
        rest["priors"] = bmf.Priors(**sizes)
    own = _popped(rest, kind)
    if name == "recommender":
        inner = _kind(_rating_model(options))
        if (theirs := _popped(rest, inner)) or "rating_model" in own:
            own["rating_model"] = inner(**theirs)
    return partial(getattr(kind(**own), method), **rest)


def option_names(name: str, options: dict[str, Any], *, sample: bool) -> list[str]:
    """Return the options that a model takes. A recommender also takes its rating model's."""
    kind, method = _kind(name), "sample" if sample else "fit"
    if not hasattr(kind, method):
        raise DataError(f"{name} has no posterior to sample. Leave out --sample.")
    names = _keywords(kind) + _keywords(getattr(kind, method))
    if "priors" in names:
        names.remove("priors")
        names += [f"priors.{size}" for size in _keywords(bmf.Priors)]
    if name == "recommender":
        names += option_names(_rating_model(options), {}, sample=sample)
    return list(dict.fromkeys(names))


def _kind(name: str) -> Any:
    return attrgetter(MODELS[name])(bmf)


def _rating_model(options: dict[str, Any]) -> str:
    name = options.get("rating_model") or "hierarchical"
    if name not in (names := [x for x in MODELS if x not in FOR_LISTS]):
        raise DataError(f"rating_model must be one of {', '.join(names)}, not {name!r}.")
    return name


def _popped(options: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {key: options.pop(key) for key in _keywords(kind) if key in options}


def _keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
