"""AOTInductor packages with our kernels inside."""

import re
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim

import cutegemm
from cutegemm.export import aoti

# A process that cannot import cutegemm, and says which kernels ran.
WITHOUT_CUTEGEMM = """
import sys, torch
sys.modules["cutegemm"] = sys.modules["cutlass"] = sys.modules["tvm_ffi"] = None
model, inputs = torch._inductor.aoti_load_package("model.pt2"), torch.load("inputs.pt")
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()), torch.profiler.profile() as profile:
    results = [model(x) for x in inputs]
    torch.cuda.synchronize()
torch.save(results, "results.pt")
print(*{event.name[:40] for event in profile.events()})
"""
QUICK = {
    "cpp.vec_isa_ok": False,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.weight = nn.Parameter(torch.rand(width))
        cutegemm.swap_linears(self.half().eval().requires_grad_(False))

    def forward(self, x):
        x = x[..., 1:]  # which is neither aligned nor dense
        normalised, total = cutegemm.rms_norm(x, self.weight, residual=self.first(x))
        return self.second(normalised), total


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture
def on_cpu(emulated, monkeypatch):
    monkeypatch.setattr(aoti, "DEVICE_TYPE", "cpu")
    emulated.any_memory = True
    return emulated


def export(model, x, **dynamic):
    dims = {int(name[1:]): dim for name, dim in dynamic.items()}
    return torch.export.export(model, (x,), dynamic_shapes=[dims])


def test_a_package_launches_our_kernels(on_cpu, tmp_path):
    model, x = Block(64), torch.randn(2, 3, 65).half()
    program = export(model, x, d0=Dim.DYNAMIC, d1=Dim.DYNAMIC)
    path = aoti.compile_and_package(
        program, tmp_path / "model.pt2", max_rows=8, inductor_configs=QUICK
    )
    package = torch._inductor.aoti_load_package(path)
    for shape, launches in (((2, 3), 3), ((1, 1), 3), ((3, 4), 6)):
        x, on_cpu.launches = torch.randn(*shape, 65).half(), []
        torch.testing.assert_close(tuple(package(x)), model(x), atol=2e-3, rtol=2e-3)
        assert len(on_cpu.launches) == launches
    with zipfile.ZipFile(path) as archive:  # an op that Python has to supply would be listed there
        listings = (archive.read(x) for x in archive.namelist() if x.endswith("wrapper.json"))
        assert not any(b"cutegemm" in listing for listing in listings)


def rewritten(function, x, **dynamic):
    """The entries of a function's graph, and the graph's text."""
    entries = aoti._Entries(aoti.local_device(), 100)
    graph = entries.rewrite(export(Calls(function), x, **dynamic)).graph_module.code
    assert "ops.cutegemm." not in graph
    return [(entry.name, entry.sizes) for entry in entries.found.values()], graph


def test_which_sizes_get_plans(on_cpu):
    x, w = torch.randn(2, 4, 24, 64).half(), torch.randn(64, 64).half()

    def twice(x):
        return cutegemm.linear(cutegemm.linear(x, w), w)

    def attend(x):
        return cutegemm.attention(x, x, x, is_causal=True)

    def into(x):
        return cutegemm.gemm(x, w, out=torch.empty_like(x, dtype=torch.float32))

    assert rewritten(twice, x)[0] == rewritten(into, x)[0] == [("gemm", range(192, 193))]
    assert rewritten(twice, x, d2=Dim.DYNAMIC)[0] == [("gemm", range(1, 101))]
    assert rewritten(twice, x[0, :2], d1=Dim("n", max=30))[0] == [("gemm", range(1, 61))]
    assert rewritten(attend, x, d2=Dim("n", max=30))[0] == [("attention", range(1, 31))]
    filters = torch.randn(8, 4, 3, 3).half()
    convolved = rewritten(lambda x: cutegemm.conv2d(x, filters), x, d0=Dim("n", max=5))
    assert convolved[0] == [("conv", range(1, 6))]
    with pytest.warns(UserWarning, match="attention to Inductor: it has more than one"):
        entries, graph = rewritten(attend, x, d0=Dim.DYNAMIC, d2=Dim.DYNAMIC)
    assert not entries and "softmax" in graph
    with pytest.warns(UserWarning, match="gated_linear to Inductor: the call first copies"):
        rewritten(lambda x: cutegemm.gated_linear(x[..., :60], w[:, :60], w[:, 4:]), x)


def test_the_shims_compile_for_cuda(tmp_path):
    name = aoti._archive(aoti._Entries(aoti.local_device(), 1), tmp_path)
    symbols = subprocess.check_output(["nm", tmp_path / f"lib{name}.a"], text=True)
    assert "T aoti_torch_cuda_cutegemm_call1" in symbols and "get_current_cuda_stream" in symbols


def test_a_model_on_the_cpu_is_refused(tmp_path):
    program = export(Block(64), torch.randn(2, 65).half())
    with pytest.raises(ValueError, match="export the model on the GPU"):
        aoti.compile_and_package(program, tmp_path / "model.pt2")
    assert not any(tmp_path.iterdir())


class Attending(Block):
    def forward(self, x):
        y, total = super().forward(x)
        heads = y.unflatten(2, (-1, 64)).transpose(1, 2)
        return y, total, cutegemm.attention(heads, heads, heads, is_causal=True)


@pytest.mark.sweep
def test_attention_and_a_convolution_in_a_package(on_cpu, tmp_path):
    block, filters = Attending(128), torch.randn(8, 128, 3).half() / 20
    model = nn.Sequential(
        block, Calls(lambda x: (*x, cutegemm.conv1d(x[0].mT, filters, padding=1)))
    )
    program = export(model, torch.randn(2, 5, 129).half(), d1=Dim("length", max=8))
    path = aoti.compile_and_package(program, tmp_path / "model.pt2", inductor_configs=QUICK)
    for length in (1, 7):
        x, on_cpu.launches = torch.randn(2, length, 129).half(), []
        results = torch._inductor.aoti_load_package(path)(x)
        torch.testing.assert_close(tuple(results), model(x), atol=4e-3, rtol=4e-3)
        assert len(on_cpu.launches) >= 5


@pytest.mark.hopper
def test_a_package_runs_where_cutegemm_cannot_be_imported(tmp_path):
    model, inputs = (
        Attending(512).cuda(),
        [torch.randn(2, n, 513).half().cuda() for n in (40, 1, 100)],
    )
    program = export(model, inputs[0], d1=Dim("length", max=100))
    aoti.compile_and_package(program, tmp_path / "model.pt2", max_rows=128, inductor_configs=QUICK)
    torch.save(inputs, tmp_path / "inputs.pt")
    output = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_CUTEGEMM], cwd=tmp_path, text=True
    )
    assert re.search(r"\bcutegemm_\d+x\d+", output)
    for x, results in zip(inputs, torch.load(tmp_path / "results.pt"), strict=True):
        torch.testing.assert_close(tuple(results), model(x), atol=4e-3, rtol=4e-3)
