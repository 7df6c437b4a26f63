"""Writes the checkpoints beside this file with their formats' own libraries, on a CPU.

    python write.py NAME...

Each is a Llama of one layer. Its expected.safetensors holds, as that library computes them, each
linear layer's product with `probe` and the logits of `TOKENS`. The libraries need environments of
their own: autoawq 0.2.9 and auto-gptq 0.7.1 with transformers 4.51.3, and gptqmodel 7.6.0 and
compressed-tensors 0.21.0 with transformers 5.27.1. On two cores, set GPTQMODEL_CPU_WORKERS=2.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file

TOKENS = torch.tensor([[1, 5, 2, 7]])
LAYERS = [f"model.layers.0.self_attn.{x}_proj" for x in "qkvo"]
LAYERS += [f"model.layers.0.mlp.{x}_proj" for x in ("gate", "up", "down")]


def probe(depth):
    return torch.cos(torch.arange(depth) * 1.7)[None].half().float()


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.LlamaConfig(num_attention_heads=2, initializer_range=0.2, **sizes)
    return transformers.LlamaForCausalLM(config).half().eval()


def saved(model, folder):
    """With the tokenizer that the libraries' own pipelines ask for."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(8)}, "0"))
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )
    model.save_pretrained(folder), fast.save_pretrained(folder)
    return fast


def write_awq(folder):
    from awq import AutoAWQForCausalLM

    tokenizer = saved(llama(), folder / "source")
    model = AutoAWQForCausalLM.from_pretrained(str(folder / "source"))
    options = {"zero_point": True, "q_group_size": 16, "w_bit": 4, "version": "GEMM"}
    samples = torch.randint(8, (16, 32)).tolist()
    model.quantize(tokenizer, options, calib_data=samples, max_calib_seq_len=32, apply_clip=False)
    model.save_quantized(str(folder))
    return model.model


def write_auto_gptq(folder):
    """Its pipeline needs a GPU, so its solver and its packer are called layer by layer."""
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None
    model = llama()
    for name in LAYERS:
        solver = GPTQ(layer := model.get_submodule(name))
        solver.quantizer.configure(4, perchannel=True, sym=False)
        solver.add_batch(torch.randn(1, 256, layer.in_features), None)
        found = solver.fasterquant(group_size=16, actorder=True)
        packed = QuantLinear(4, 16, layer.in_features, layer.out_features, bias=False)
        packed.pack(layer, *found)
        model.set_submodule(name, packed)
    options = BaseQuantizeConfig(bits=4, group_size=16, desc_act=True, sym=False)
    model.config.quantization_config = options.to_dict() | {"quant_method": "gptq"}
    model.save_pretrained(folder)
    return model


def write_gptqmodel(folder, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = llama()
    model.get_submodule(LAYERS[0]).weight.data[::3].abs_()  # so that some zero points are 0
    saved(model, folder / "source")
    config = QuantizeConfig(sym=False, device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(str(folder / "source"), config, dtype=torch.half)
    samples = torch.randint(8, (16, 1, 32))
    model.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in samples])
    model.save(str(folder))
    return GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.half).model


def write_compressed(folder, *presets):
    """The scales come from each group's extremes, by the library's own formulas."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, groups = llama().bfloat16(), {}
    for i, preset in enumerate(presets):
        groups[f"group_{i}"] = scheme = q.preset_name_to_scheme(preset, LAYERS[i :: len(presets)])
        scheme.input_activations = None
        if scheme.weights.group_size == 128:
            scheme.weights.group_size = 16
        if scheme.weights.block_structure:
            scheme.weights.block_structure = [32, 16]
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups=groups))
    for layer in map(model.get_submodule, LAYERS):
        arguments, weight = layer.quantization_scheme.weights, layer.weight.data
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
        whole = getattr(layer, "weight_global_scale", None)
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, whole)
        for name, x in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, name):
                getattr(layer, name).data.copy_(x.view_as(getattr(layer, name)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def write_fp8(folder):
    """transformers quantises a model only on a GPU, so its operation is called for each weight."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = llama().bfloat16()
    options = transformers.FineGrainedFP8Config(weight_block_size=(16, 16))
    quantize, state = Fp8Quantize(SimpleNamespace(quantization_config=options)), model.state_dict()
    for name in LAYERS:
        state |= quantize.convert({f"{name}.weight": [state[f"{name}.weight"]]})
    model.config.quantization_config = options
    model.save_pretrained(folder, state_dict=state)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)  # which dequantises on a CPU


WRITERS = {
    "autoawq": write_awq,
    "auto-gptq": write_auto_gptq,
    "gptqmodel-v1": lambda x: write_gptqmodel(x, bits=4, group_size=32, desc_act=False),
    "gptqmodel-v2": lambda x: write_gptqmodel(
        x, bits=8, group_size=16, desc_act=True, act_group_aware=False, format="gptq_v2"
    ),
    "compressed-int": lambda x: write_compressed(x, "W4A16_ASYM", "W4A16", "W8A16", "W8A8"),
    "compressed-float": lambda x: write_compressed(x, "NVFP4A16", "MXFP4A16", "FP8", "FP8_BLOCK"),
    "fp8": write_fp8,
}


@torch.no_grad()
def main(name):
    target = Path(__file__).parent / name
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        model = WRITERS[name](Path(folder))
        shutil.copyfile(Path(folder) / "model.safetensors", target / "model.safetensors")
        config = json.loads((Path(folder) / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config, separators=(",", ":")) + "\n")
    dtype = model.get_input_embeddings().weight.dtype
    layers = [model.get_submodule(x) for x in LAYERS]
    products = [x(probe(64 if x is layers[-1] else 32)[None].to(dtype))[0, 0] for x in layers]
    expected = {"products": torch.cat(products), "logits": model(TOKENS).logits}
    save_file(expected, target / "expected.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        main(name)
