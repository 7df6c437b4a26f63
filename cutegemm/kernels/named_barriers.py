"""The block's numbered hardware barriers, allotted in one place. Number 0 is `sync_threads`."""

import cutlass.cute as cute
from cutlass import Int32

from cutegemm.planning.config import WARPGROUP

_ALL_CONSUMERS = 1
_TURN = 2  # and 3: one for each ping-pong consumer
_ONE_CONSUMER = 4  # to 6


def sync_consumers(consumers: int) -> None:
    cute.arch.barrier(barrier_id=_ALL_CONSUMERS, number_of_threads=consumers * WARPGROUP)


def sync_consumer(consumer: Int32) -> None:
    cute.arch.barrier(barrier_id=_ONE_CONSUMER + consumer, number_of_threads=WARPGROUP)


def await_turn(consumer: Int32) -> None:
    cute.arch.barrier(barrier_id=_TURN + consumer, number_of_threads=2 * WARPGROUP)


def pass_turn(consumer: Int32) -> None:
    cute.arch.barrier_arrive(barrier_id=_TURN + 1 - consumer, number_of_threads=2 * WARPGROUP)
