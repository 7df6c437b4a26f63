"""The checks that the commands make before they measure."""

import argparse

from cutegemm.cli import CommandError
from cutegemm.cli.outputs import check_output
from cutegemm.gpu import gpu_required


def check_rounds_and_json(arguments: argparse.Namespace) -> None:
    if arguments.rounds is not None and arguments.rounds < 1:
        raise CommandError(f"--rounds must be at least 1, not {arguments.rounds}")
    if arguments.json:
        check_output(arguments.json, arguments.force)


def fail_if_gpu_required(reason: str) -> None:
    """`reason` says why there is no GPU to run on."""
    if gpu_required():
        raise CommandError(f"CUTEGEMM_REQUIRE_GPU=1, but {reason}", status=1)
