"""The flags that describe a product's type, layout and epilogue."""

import argparse

from cutegemm.bench.case import ACTIVATIONS, DTYPES, LAYOUTS, Case
from cutegemm.cli import CommandError

CASE_OPTIONS = ("dtype", "layout", "bias", "residual", "activation")


def add_case_options(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--dtype", choices=DTYPES, help="default: bf16")
    add("--layout", choices=LAYOUTS, help="a, b: row- or column-major (default: rc, as x @ w.T)")
    add("--bias", action="store_true", help="add a bias")
    add("--residual", action="store_true", help="add an M×N tensor")
    add("--activation", choices=ACTIVATIONS, help="applied last")


def make_case(m: int, n: int, k: int, arguments: argparse.Namespace) -> Case:
    given = {name: getattr(arguments, name) for name in CASE_OPTIONS if getattr(arguments, name)}
    try:
        return Case(m, n, k, **given)
    except ValueError as error:
        raise CommandError(str(error)) from None
