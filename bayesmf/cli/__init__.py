"""The command line: a thin layer over the public API.

Nothing here imports NumPy, pandas or PyMC until a command runs, so that ``--help`` is instant.
"""

import argparse
import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from bayesmf.cli.commands import COMMANDS
from bayesmf.cli.files import check_outputs, say
from bayesmf.cli.flags import spell
from bayesmf.errors import Advice, DataError, FitError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    # Searching all that the imports leave behind for cycles is a fifth of a short fit's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda x, *_: say(f"warning: {_with_flags(x)}")
            check_outputs(args)
            status = args.run(args)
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
    return message.render(spell) if isinstance(message, Advice) else str(message)


def _parser() -> argparse.ArgumentParser:
    # An abbreviation would stop working when a flag is added.
    parser = argparse.ArgumentParser(
        prog="bayesmf", description="Bayesian matrix factorization for ratings.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"bayesmf {version('bayesmf')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for run, flags in COMMANDS.items():
        name, about = run.__name__.replace("_", "-"), run.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=run)
        for flag in flags:
            flag.add_to(command)
    return parser
