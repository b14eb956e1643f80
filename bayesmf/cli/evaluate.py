"""Measure a saved model's error on held-out ratings."""

import argparse

import bayesmf as bmf
from bayesmf.cli import feedback, inputs, output
from bayesmf.cli.recommend import LIST_OPTIONS, add_list_flags
from bayesmf.errors import DataError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("test", metavar="TEST", help="ratings that the model has not seen")
    add("--ci-prob", type=float, metavar="P", help="the probability inside an interval")

    add = parser.add_argument_group("ranking metrics").add_argument
    add("-k", type=int, help="add precision, recall and NDCG for lists of this length")
    add("--threshold", type=float, metavar="RATING", help="the lowest rating that is a hit")
    add("--among", choices=("unrated", "test"), help="the items to rank (default: unrated)")
    add_list_flags(add)
    feedback.add_flag(parser)
    inputs.add_flags(parser)
    output.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    import pandas as pd

    output.check_out(args.out, args.model, args.test)
    fit = bmf.load(args.model)
    pairs = args.pairs or feedback.is_of_pairs(fit)
    test = feedback.read(args.test, args, pairs=pairs, like=fit._record.train)
    if pairs and args.ci_prob is not None:
        raise DataError("Pairs alone have no ratings to put intervals on. Leave out --ci-prob.")
    scores = {} if pairs else fit.score(test, ci_prob=args.ci_prob).to_dict()
    if (ranking := inputs.given(args, ("k", "threshold", "among", *LIST_OPTIONS))) or pairs:
        scores |= fit.score_ranking(test, **ranking).to_dict()
    counts = {name: int for name in ("n", "n_cold", "n_users") if name in scores}
    output.emit(pd.DataFrame([scores]).astype(counts), args, one_row=True)
