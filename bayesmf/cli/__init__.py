"""The command line: a thin layer over the public API, with a module for each command.

Nothing here imports NumPy, pandas or PyMC until a command runs, so that ``--help`` is instant.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from bayesmf.cli import (
    compact,
    compare,
    demo,
    effects,
    evaluate,
    explain,
    factors,
    fit,
    fold_in,
    predict,
    recommend,
    recommend_users,
    remove,
    resume,
    similar,
    update,
    warm,
)
from bayesmf.cli.inputs import flag
from bayesmf.cli.output import say
from bayesmf.errors import Advice, DataError, FitError
from bayesmf.runtime import garbage

_COMMANDS = {
    "demo": demo,
    "fit": fit,
    "evaluate": evaluate,
    "compare": compare,
    "predict": predict,
    "recommend": recommend,
    "recommend-users": recommend_users,
    "similar": similar,
    "explain": explain,
    "effects": effects,
    "factors": factors,
    "fold-in": fold_in,
    "update": update,
    "resume": resume,
    "remove": remove,
    "compact": compact,
    "warm": warm,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        with garbage.collected_rarely(), warnings.catch_warnings():
            warnings.showwarning = lambda x, *_: say(f"warning: {_with_flags(x)}")
            status = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except (DataError, FitError) as error:
        say(f"error: {_with_flags(error)}")
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except MemoryError:
        say("error: out of memory. Use fewer ratings or, for a fit, a lower rank or fewer draws.")
    return 1


def _with_flags(message: object) -> str:
    return message.render(flag) if isinstance(message, Advice) else str(message)


def _parser() -> argparse.ArgumentParser:
    # An abbreviation would stop working when a flag is added.
    parser = argparse.ArgumentParser(
        prog="bayesmf", description="Bayesian matrix factorization for ratings.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"bayesmf {version('bayesmf')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        about = module.__doc__
        module.configure(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    return parser
