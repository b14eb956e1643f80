"""The public names, arguments and flags are those in surface.txt.

A released line may gain optional arguments, and may never lose anything. After adding to the
surface on purpose, run ``python -m tests.test_surface`` to write the file again.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import bayesmf as bmf
from bayesmf import cli
from bayesmf.fit.report import Diagnosis

PINNED = Path(__file__).with_name("surface.txt")


def exported():
    for module in (bmf, bmf.baselines, bmf.datasets, bmf.plots):
        for name in sorted(module.__all__):
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}".removeprefix("bayesmf."), value


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(bare))


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("bayesmf")]
    for member in sorted({x for base in own for x in vars(base) if not x.startswith("_")}):
        if callable(value := getattr(cls, member)):
            yield f"{name}.{member}{signature(value)}"
        elif member not in getattr(cls, "__dataclass_fields__", ()):
            yield f"{name}.{member}"


def python_surface():
    for name, value in [*exported(), ("Diagnosis", Diagnosis)]:
        if not inspect.isclass(value):
            yield name + signature(value)
        elif issubclass(value, Exception):
            yield f"{name}({value.__base__.__name__})"
        elif value is bmf.Gibbs:  # its methods are PyMC's to call
            yield name + signature(value.__init__)
        else:
            if value in (bmf.Ratings, Diagnosis):  # users read these, and never construct them
                public = (x.name for x in dataclasses.fields(value) if x.name[0] != "_")
                yield from (f"{name}.{field}" for field in public)
            elif value is not bmf.Fit:
                yield name + signature(value)
            yield from members(name, value)


def command_surface():
    (commands,) = (x for x in cli._parser()._actions if isinstance(x, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        for action in command._actions[1:]:
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"bayesmf {name} {' '.join(action.option_strings) or action.dest}{choices}"


def surface():
    return [*python_surface(), *command_surface()]


def test_the_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text().splitlines()


def test_the_manual_names_all_of_it():
    docs = Path(__file__).parents[1] / "docs" / "reference"
    api, commands = ((docs / name).read_text() for name in ("api.md", "cli.md"))
    names = {line.partition("(")[0].rpartition(".")[2] for line in python_surface()}
    assert names - set(re.findall(r"\w+", api)) == set()
    flags = set(re.findall(r" (-[\w-]+)", "\n".join(command_surface())))
    assert flags - set(re.findall(r"-[\w-]+", commands)) == set()


def test_everything_exported_has_a_docstring():
    assert [name for name, value in exported() if not inspect.getdoc(value)] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
