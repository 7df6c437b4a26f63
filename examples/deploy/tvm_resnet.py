"""ResNet-50 from PyTorch through TVM in float16, with TVM's default schedules and with our kernels.

`build` needs no GPU. With no CUDA driver either, TVM compiles its own kernels when they are loaded.
`run` checks both modules against torch, and times them. The weights are arguments of a module, so
one build serves pretrained and random ones.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
import tvm
from torch import Tensor, nn
from tvm.runtime.vm import VirtualMachine

MODULES = {"default": "TVM's schedules", "cutegemm": "TVM with cutegemm"}
TARGET = {"kind": "cuda", "arch": "sm_90a"}


class ResNet(nn.Module):
    """Its batch norms are folded into the convolutions."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        kind = transformers.ResNetForImageClassification
        if pretrained:
            self.model = kind.from_pretrained("microsoft/resnet-50")
        else:
            self.model = kind(transformers.ResNetConfig.from_dict({"num_labels": 1000}))
        layers: list[Any] = [*self.eval().modules()]
        for layer in layers:
            if hasattr(layer, "normalization"):
                layer.convolution = nn.utils.fuse_conv_bn_eval(
                    layer.convolution, layer.normalization
                )
                layer.normalization = nn.Identity()
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def build(folder: Path, batch: int, names: list[str]) -> None:
    from tvm import relax
    from tvm.relax.frontend.torch import from_exported_program

    from cutegemm.export.relax import offload

    program = torch.export.export(ResNet(pretrained=False), (torch.empty(batch, 3, 224, 224),))
    module = from_exported_program(
        program, keep_params_as_input=True, unwrap_unit_return_tuple=True
    )
    module, _ = relax.frontend.detach_params(module)
    # The importer leaves max-pooling's indices, which nothing reads.
    module = relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))
    inputs = [each.name for each in module["main"].params]
    module = relax.transform.ToMixedPrecision(fp16_input_names=inputs)(module)
    channels_last = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]})

    folder.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")
    target = tvm.target.Target(TARGET)
    for name in names:
        passes = [channels_last, offload()] if name == "cutegemm" else []
        # The weights' changes of layout become a function of their own, which runs once.
        ready = tvm.transform.Sequential([*passes, relax.transform.LiftTransformParams()])(module)
        with target:
            built = tvm.compile(ready, target, relax_pipeline=relax.get_default_pipeline(target))
            built.export_library(str(folder / f"{name}-{batch}.so"))
        calls = ready["main"].script().count("cutegemm_")
        print(f"Wrote {name}-{batch}.so, with {calls} calls of cutegemm.")


def run(folder: Path, batch: int, names: list[str], pretrained: bool) -> None:
    model, images = ResNet(pretrained).cuda(), torch.randn(batch, 3, 224, 224, device="cuda").half()
    torch.backends.cudnn.allow_tf32 = False
    exact = model.half().float()(images.float())
    weights = [tvm.runtime.from_dlpack(x.detach().clone()) for x in model.half().parameters()]
    nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
    given = tvm.runtime.from_dlpack(images)

    ways = {"torch, eager": lambda: model(images)}
    for name in names:
        machine = VirtualMachine(tvm.runtime.load_module(folder / f"{name}-{batch}.so"), tvm.cuda())
        arguments = given, *machine["main_transform_params"](weights)
        ways[MODULES[name]] = lambda x=machine, y=arguments: torch.from_dlpack(x["main"](*y))  # type: ignore[misc]

    print(f"A batch of {batch} on an {torch.cuda.get_device_name()}:")
    errors = {}
    for name, way in ways.items():
        errors[name] = ((way().float() - exact).norm() / exact.norm()).item()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
        for event in events:
            way()
            event.record()
        torch.cuda.synchronize()
        time = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
        print(f"  {name:<19}{time:8.2f} ms   error against float32 {errors[name]:.1e}")
    if not all(error <= 2 * errors["torch, eager"] for error in errors.values()):
        sys.exit("A result is wrong.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("build", "run"))
    parser.add_argument("folder", type=Path, help="for the modules")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--only", choices=MODULES)
    parser.add_argument("--random", action="store_true", help="download no weights")
    given = parser.parse_args()
    names = [given.only] if given.only else [*MODULES]
    if given.step == "build":
        build(given.folder, given.batch, names)
    else:
        run(given.folder, given.batch, names, not given.random)


if __name__ == "__main__":
    main()
