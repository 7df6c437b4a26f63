"""Convolutions under the backend, and products in float32."""

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from cutegemm import compile_report
from cutegemm.bench.float32 import precision
from tests.integration.backend.harness import check, compiled, error, fused, randn

LAST = torch.channels_last


def trained(model, dtype=torch.bfloat16, device="cpu"):
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for vector in (layer.running_mean, layer.running_var, *layer.parameters()):
                vector.data.uniform_(0.5, 1.5)
    return model.to(device, dtype).eval()


class Block(nn.Module):
    """ResNet's basic block, with the names that its checkpoints use."""

    def __init__(self, channels, filters):
        super().__init__()
        stride = 1 if channels == filters else 2
        self.conv1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(filters), nn.BatchNorm2d(filters)
        shortcut = nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride - 1)])

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for i, (a, b) in enumerate(((64, 64), (64, 128), (128, 256), (256, 512)), 1):
            self.add_module(f"layer{i}", nn.Sequential(Block(a, b), Block(b, b)))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def test_a_pretrained_resnet(log):
    model = ResNet18()
    weights = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(weights))
    images = F.interpolate(randn(2, 3, 12, 12, dtype=torch.float32), 64, mode="bilinear")
    check(model.half().eval().to(memory_format=LAST), images.half().to(memory_format=LAST))
    ends = [name.removeprefix("conv batch norm") for name in fused()]
    assert [ends.count(x) for x in (" relu", " residual relu", "", "gemm bias")] == [9, 8, 3, 1]
    assert not compile_report().left


@pytest.mark.parametrize("layout", [LAST, torch.contiguous_format], ids=str)
def test_a_block_keeps_its_strides_and_reads_the_statistics_in_each_call(layout, device):
    model = trained(Block(32, 40), device=device).to(memory_format=layout)
    x, run = randn(2, 32, 9, 9, device=device).to(memory_format=layout), compiled(model)
    check(model, x, run=run)
    assert sorted(fused()) == [f"conv batch norm{x}" for x in ("", " relu", " residual relu")]
    model.bn2.running_var.data.mul_(9)
    check(model, x, run=run)
    with torch.no_grad():
        assert run(x).stride() == model(x).stride()


def test_inductor_gives_readers_the_strides_that_were_traced(on_cpu):
    layer, x = trained(nn.Conv2d(24, 24, 3)), randn(2, 24, 6, 6)

    def reads_memory(x):
        y = layer(x.sin())
        return y, y.as_strided((2, 24 * 16), (24 * 16, 1)) + 1

    with torch.no_grad():
        y, flat = compiled(reads_memory)(x)
    assert fused() == ["conv bias"] and y.is_contiguous()
    assert torch.equal(flat, y.flatten(1) + 1)


def test_one_dimension_with_dynamic_sizes_under_autocast(device):
    layers = nn.Conv1d(24, 32, 5, 2, 2), nn.BatchNorm1d(32, affine=False), nn.GELU()
    model = trained(nn.Sequential(*layers), torch.float32, device)
    run = compiled(model, dynamic=True)
    for length in (40, 57):
        check(
            model, randn(3, 24, length, dtype=torch.float32, device=device), autocast=True, run=run
        )
    assert fused() == ["conv bias batch norm gelu"]


def test_a_result_that_has_another_reader_is_not_fused_further(log):
    model = trained(Block(8, 8))
    check(
        lambda x: (y := F.conv2d(x[0], x[1]), y.relu()),
        (randn(2, 8, 5, 5), model.conv1.weight.data),
    )
    assert fused() == ["conv"]


@pytest.mark.parametrize(
    ("layer", "words", "training"),
    [
        (nn.Conv2d(32, 32, 3, groups=32).bfloat16(), "depthwise", False),
        (nn.ConvTranspose2d(32, 32, 3).bfloat16(), "transposed", False),
        (nn.Conv2d(32, 32, 3, padding=200).bfloat16(), "too large for TMA", False),
        (nn.Conv2d(32, 32, 3), "float32", False),
        (nn.Conv2d(32, 32, 3).bfloat16(), "in training", True),
    ],
)
def test_what_stays_with_torch(layer, words, training, log):
    x = randn(1, 32, 5, 5, dtype=layer.weight.dtype)
    with torch.set_grad_enabled(training):
        assert torch.equal(compiled(layer)(x), layer(x))
    (left,) = compile_report().left
    assert words in left.reason and not fused()


@pytest.mark.parametrize("tf32", [False, True], ids=["full", "tf32"])
def test_float32_is_taken_where_it_pays(tf32, device):
    model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 4)).to(device)
    x = torch.randn(2048, 512, device=device)
    with precision(tf32):
        found = compiled(model)(x)
        grads = torch.autograd.grad(found.square().sum(), [*model.parameters()])
    assert fused() == ["gemm_keeping bias gelu", *["gemm bias"] * tf32]
    assert all("too small" in entry.reason for entry in compile_report().left)
    exact = model.double()(x.double())
    expected = exact, *torch.autograd.grad(exact.square().sum(), [*model.parameters()])
    assert max(map(error, (found, *grads), expected)) < (2**-9 if tf32 else 2**-19)


def test_a_near_miss_of_gelu_shows_in_float32_and_is_not_fused(log):
    def layer(x, w):
        y = x @ w.T
        return 0.5 * y * (1 + torch.erf(y / 1.4142))

    with precision(True):
        compiled(layer)(*torch.randn(2, 8, 8))
    assert fused() == ["gemm"]
