"""Checkpoints that their formats' own libraries wrote: see checkpoints/write.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from cutegemm import QuantizedWeight
from cutegemm.transformers import quantized_config
from tests.integration.backend.harness import error
from tests.quantized.checkpoints.write import LAYERS, TOKENS, WRITERS, probe

FOLDER = Path(__file__).parent / "checkpoints"


def load(folder, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, config=quantized_config(folder), **options)


def edited(name, tmp_path, settings=(), tensors=()):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"].update(settings)
    (folder / "config.json").write_text(json.dumps(config))
    state = load_file(FOLDER / name / "model.safetensors") | dict(tensors)
    save_file({x: t for x, t in state.items() if t is not None}, folder / "model.safetensors")
    return folder


def products_error(model, name):
    """The largest, against the library's own, in units of the type's rounding."""
    weights = [model.get_submodule(layer).weight for layer in LAYERS]
    assert all(isinstance(x, QuantizedWeight) and not x.requires_grad for x in weights)
    values = [x.dequantize().float().cpu() for x in weights]
    ours = torch.cat([x @ probe(x.shape[1])[0] for x in values])
    sizes = torch.cat([x.abs() @ probe(x.shape[1])[0].abs() for x in values])
    theirs = load_file(FOLDER / name / "expected.safetensors")["products"]
    return ((ours - theirs).abs() / (sizes * torch.finfo(theirs.dtype).eps)).max()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("name", WRITERS)
def test_a_checkpoint_gives_its_own_librarys_results(name, device):
    model, info = load(FOLDER / name, device_map=device, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert products_error(model, name) < 1
    assert {key.rpartition(".")[2] for key in model.state_dict()} == {"weight"}
    logits = load_file(FOLDER / name / "expected.safetensors")["logits"]
    with torch.no_grad():  # a dozen roundings lie between the tokens and the logits
        assert (
            error(model(TOKENS.to(device)).logits.cpu(), logits) < 4 * torch.finfo(logits.dtype).eps
        )


def test_the_checkpoints_cover_the_formats_and_reordered_columns():
    weights = {x: load(FOLDER / x).get_submodule(LAYERS[0]).weight for x in WRITERS}
    assert {x for x, w in weights.items() if w.order is not None} == {"auto-gptq", "gptqmodel-v2"}
    assert weights["gptqmodel-v1"].to_codes().zeros.min() == 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("auto-gptq", {"checkpoint_format": "gptq_v2"}),
        ("gptqmodel-v2", {"checkpoint_format": "gptq", "format": "gptq"}),
        ("gptqmodel-v1", {"meta": {}}),
    ],
)
def test_gptqs_conventions_for_the_zero_point_differ(name, settings, tmp_path):
    assert products_error(load(edited(name, tmp_path, settings)), name) > 2


def test_a_base_model_loads_in_another_type_and_moves():
    model = load(FOLDER / "autoawq", AutoModel, dtype=torch.bfloat16)
    assert model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert model.to("meta").layers[0].mlp.up_proj.weight.packed.is_meta


def test_conv1d_loads_and_generates(tmp_path):
    ends = {"bos_token_id": 0, "eos_token_id": None}
    config = GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=8, dtype="float16", **ends)
    state = GPT2LMHeadModel(config).half().transformer.state_dict()
    config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 16}
    config.save_pretrained(tmp_path)
    source = load_file(FOLDER / "auto-gptq" / "model.safetensors")
    for part in ("qweight", "qzeros", "scales", "g_idx"):
        state[f"h.0.attn.c_proj.{part}"] = source[f"{LAYERS[0]}.{part}"]
    del state["h.0.attn.c_proj.weight"]
    save_file(state, tmp_path / "model.safetensors")
    model, llama = load(tmp_path), load(FOLDER / "auto-gptq")
    ours = model.transformer.h[0].attn.c_proj.weight.dequantize()
    assert ours.T.equal(llama.get_submodule(LAYERS[0]).weight.dequantize())
    assert model.generate(TOKENS, max_new_tokens=2).shape == (1, 6)


def test_other_loads_are_left_alone():
    model = AutoModelForCausalLM.from_pretrained(FOLDER / "fp8")
    assert not any(isinstance(x, QuantizedWeight) for x in model.parameters())


ONE = torch.ones(32).half()


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("auto-gptq", {"quant_method": "bitsandbytes"}, {}, "quant_method is 'bitsandbytes'"),
        ("auto-gptq", {"bits": 3}, {}, "bits is 3"),
        ("auto-gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format is 'marlin'"),
        ("auto-gptq", {"dynamic": {".*": {"bits": 8}}}, {}, r"bits for \.\* is 8"),
        ("auto-gptq", {"bits": 8}, {}, "cannot read model.layers.0"),
        ("auto-gptq", {}, {f"{LAYERS[0]}.qzeros": None}, "q_proj.*qzeros"),
        ("auto-gptq", {}, {f"{LAYERS[0]}.hadamard": ONE}, "q_proj has hadamard"),
        ("autoawq", {"version": "GEMV"}, {}, "version is 'gemv'"),
        ("autoawq", {}, {"model.layers.0.mlp.act_fn.scales": ONE}, "act_fn has scales"),
        ("compressed-int", {"format": "marlin-24"}, {}, "format is 'marlin-24'"),
        ("compressed-int", {"transform_config": {"r": 1}}, {}, "transform_config"),
        ("fp8", {"weight_block_size": [8, 16]}, {}, "what shares each"),
        ("fp8", {"quant_method": "awq"}, {}, "no layer of the checkpoint has any of qweight"),
    ],
)
def test_a_layout_that_cannot_be_read_is_refused_by_name(
    name, settings, tensors, message, tmp_path
):
    with pytest.raises(ValueError, match=message):
        load(edited(name, tmp_path, settings, tensors))


def test_float32_and_offloading_are_refused():
    with pytest.raises(TypeError, match="float16 or bfloat16"):
        load(FOLDER / "fp8", dtype=torch.float32)
    with pytest.raises(ValueError, match="cannot be offloaded"):
        load(FOLDER / "fp8", device_map={"model": "cpu", "lm_head": "disk"})
