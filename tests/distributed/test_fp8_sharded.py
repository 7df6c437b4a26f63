"""Layers that train in FP8, under `parallelize_module` and `fully_shard`."""

from tests.distributed.fp8 import shards_of_whole_blocks_agree_with_one_process
from tests.distributed.ranks import run_checks


def test_two_ranks():
    checks = [(shards_of_whole_blocks_agree_with_one_process, fsdp) for fsdp in (False, True)]
    failed, errors = run_checks({(2,): checks})
    assert not failed, f"{failed}\n{errors}"
