"""Sines and cosines that are broadcast are stored, and the others are left to be fused."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from cutegemm import compile_report
from tests.integration.backend.harness import K, M, check, compiled, randn


def rotate(x, places):
    angles = (places[:, None] * torch.arange(K)).repeat(1, 2)[:, ::2]
    cos, sin = (table.to(x.dtype)[None] for table in (angles.cos(), angles.sin()))
    return x * cos + x.roll(1, -1) * sin


def stored_tables():
    return compile_report().graphs[-1].stages["fused"].count("force_stride_order(")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rotation_keeps_its_values(training, dynamic, log):
    run = compiled(rotate, dynamic=dynamic)
    for rows in (M, M + 3) if dynamic else (M,):
        check(rotate, randn(4, rows, K), torch.rand(rows) / K, training=training, run=run)
    assert len(compile_report().graphs) == 1 and stored_tables() == 2


@pytest.mark.usefixtures("empty_caches")
def test_inductor_computes_a_table_once_for_all_its_readers(on_cpu):
    def three_layers(x, places):
        cos = places.cos().to(x.dtype)
        for _ in range(3):
            x = (x * cos).cumsum(-1)
        return x

    inputs = randn(4, M, K), torch.rand(M, K)
    (_, (ours,)), (_, (inductors,)) = (
        run_and_get_code(torch.compile(three_layers, backend=backend), *inputs)
        for backend in ("cutegemm", "inductor")
    )
    cosine = re.compile(r"\.cos\(\)|std::cos\(")  # Inductor's code may be vectorised or not
    assert 0 < len(cosine.findall(ours)) < len(cosine.findall(inductors))


def test_a_cosine_that_is_read_once_is_not_stored(log):
    check(lambda x, y: x.cos() * y, randn(M, K), randn(M, K))
    assert stored_tables() == 0
