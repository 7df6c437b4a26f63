"""The contenders. A peer's module, and its library, is imported only when it is chosen."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cutegemm.bench.ways import Contender

OURS = "cutegemm"
CUBLAS = "cublas"
COMPILE = "compile"

# name -> (module here, its function, the package it imports, what to pip install for that)
_CONTENDERS = {
    OURS: ("ours", "ways", "cutegemm", "cutegemm"),
    CUBLAS: ("cublas", "ways", "torch", "torch"),
    COMPILE: ("inductor", "fusing_ways", "triton", "triton"),
    "quack": ("quack", "ways", "quack", "quack-kernels"),
    "triton": ("inductor", "triton_ways", "triton", "triton"),
}
PEERS = tuple(name for name in _CONTENDERS if name != OURS)


def missing_peer(name: str) -> str | None:
    """Why a peer cannot run here and how to get it, or None if it can."""
    *_, package, distribution = _CONTENDERS[name]
    if importlib.util.find_spec(package) is None:
        return f"the peer {name} needs {package}: pip install {distribution}"
    return None


def default_peers() -> list[str]:
    """All that are installed but Triton, whose tuner is slow."""
    return [name for name in PEERS if name != "triton" and missing_peer(name) is None]


def load_contender(name: str) -> "Contender":
    module, function, *_ = _CONTENDERS[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)
