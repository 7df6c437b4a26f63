"""A choice of kernel and split, worked out for one problem on one device."""

import math
from typing import NamedTuple

from cutegemm.planning.device import Device
from cutegemm.planning.problem import Problem
from cutegemm.planning.schedule import CachePolicies, Schedule
from cutegemm.planning.spec import KernelConfig, KernelSpec


class Choice(NamedTuple):
    """What the planner or the tuner decides. All else in a plan follows from it."""

    config: KernelConfig
    swapped: bool = False
    splits: int = 1


class Plan(NamedTuple):
    spec: KernelSpec
    swapped: bool
    schedule: Schedule
    policies: CachePolicies

    @property
    def workspace_bytes(self) -> int:
        return 4 * math.prod(self.spec.config.cluster_tile) * self.schedule.workspace_slots

    def __str__(self) -> str:
        words, schedule = [str(self.spec.config)], self.schedule
        if self.swapped:
            words.append("operands swapped")
        if schedule.splits.value > 1:
            words.append(f"K split over a cluster of {schedule.splits.value}")
        if schedule.shared_tiles:
            words.append(f"stream-K: {schedule.shared_tiles} tiles on {schedule.sharers.value}")
        return ", ".join(words)


def make_plan(problem: Problem, choice: Choice, device: Device, **knobs) -> Plan:
    config = choice.config
    if choice.swapped:
        problem = problem.swapped()
    rows, columns = config.cluster_tile
    tiles = (-(-problem.m // rows), -(-problem.n // columns))
    count = math.prod(tiles) * math.prod(problem.batch)
    steps = -(-problem.k // config.tile_k)
    resident = device.clusters[config.multicast - 1] * config.blocks_per_sm
    workers = count if config.split == "cluster" else min(count, resident)
    options = dict(prefetch=config.stages, band=max(1, 2048 // rows))
    if config.split == "cluster":
        options["splits"] = min(choice.splits, steps)
    if config.split == "stream" and count % resident:
        shared = count % resident
        sharers = min(
            resident if choice.splits == 0 else min(choice.splits, resident // shared) * shared,
            shared * steps,
        )
        workers = max(workers, sharers)
        options.update(shared_tiles=shared, sharers=sharers)
    policies = knobs.pop("policies", CachePolicies())
    options.update(workers=workers)
    options.update(knobs)
    schedule = Schedule.of(tiles, problem.batch, steps, **options)
    return Plan(KernelSpec(problem.signature(), config), choice.swapped, schedule, policies)
