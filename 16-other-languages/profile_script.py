"""The body of this note's profile.sh, which takes a script where the others take a language."""

import argparse
import sys
from pathlib import Path

from cutegemm.gpu import gpu_required, missing_gpu
from cutegemm.lab.kernel import import_kernel
from cutegemm.lab.note import LabError
from cutegemm.lab.options import parse_options
from cutegemm.lab.profile import profile
from cutegemm.lab.script import explain

SCRIPTS = ("triton_gemm", "triton_softmax", "cutile_gemm", "cutile_softmax")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="profile.sh",
        usage=f"profile.sh [{'|'.join(SCRIPTS)}] [--counters-only] [the script's options]",
        allow_abbrev=False,
    )
    parser.add_argument("--counters-only", action="store_true", help="write no report: faster")
    name = argv.pop(0) if argv and argv[0] in SCRIPTS else SCRIPTS[0]
    args, rest = parser.parse_known_args(argv)
    script = Path(__file__).resolve().with_name(f"{name}.py")
    kernel = import_kernel(script)
    options = parse_options(kernel.note, rest, parser.prog)
    if options.arch or options.emulate or options.listing:
        parser.error("--arch, --emulate, --ptx and --sass launch nothing: give them to the script")
    if not (no_gpu := missing_gpu()):
        profile(kernel, options.specs, [str(script), *rest], args.counters_only)
    elif gpu_required():
        raise LabError(f"CUTEGEMM_REQUIRE_GPU=1, but {no_gpu}")
    else:
        explain(kernel, options.specs, f"{no_gpu}, so there is no profile")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except LabError as error:
        sys.exit(f"error: {error}")
