"""Note 00 in C++: build intro.cu and print its layout examples."""

import ctypes
from pathlib import Path

from cutegemm import lab


def show(name: str, value: object) -> None:
    print(f"{name:18}{value}")


def main() -> None:
    report = lab.build(Path(__file__).with_suffix(".cu")).report
    report.restype = ctypes.c_char_p
    for line in report().decode().splitlines():
        name, value = line.split("\t")
        show(name, value.replace("_", ""))  # C++ prints a compile-time 4 as _4


if __name__ == "__main__":
    main()
