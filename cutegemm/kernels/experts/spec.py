"""What is fixed when this family's two kernels are compiled."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class RouteSpec:
    index_bytes: int  # 4 or 8

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.experts.route import host_function

        return host_function(self)


@dataclass(frozen=True)
class CombineSpec:
    dtype: str
    weight_dtype: str | None
    vector: int  # the columns that a thread loads at once

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.experts.combine import host_function

        return host_function(self)
