"""Exported models, run by ONNX Runtime at other sizes than the example's, against torch."""

import math
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import cutegemm
from cutegemm import attention, gemm, layer_norm, linear, linear_cross_entropy, rms_norm, rope

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

ROOT = Path(__file__).parents[2]
DYNAMIC = torch.export.Dim.DYNAMIC
sweep = pytest.mark.sweep


class Calls(nn.Module):
    """Runs `calls(self, x, target)`, which returns results by name. x is (batch, length, 32)."""

    def __init__(self, calls, dtype=torch.float16):
        super().__init__()
        torch.manual_seed(9527)
        self.calls, self.layer = calls, nn.Linear(32, 32, dtype=dtype)
        self.w, self.up = (nn.Parameter(torch.randn(32, 32, dtype=dtype) / 6) for _ in range(2))
        self.b, self.g = (nn.Parameter(torch.randn(32, dtype=dtype)) for _ in range(2))
        cutegemm.swap_linears(self.eval())

    def forward(self, x, target):
        return self.calls(self, x, target)


def inputs(batch, length, dtype=torch.float16):
    target = torch.randint(32, (batch, length))
    target[0, 1:2] = -100
    return torch.randn(batch, length, 32, dtype=dtype), target


def heads(x):
    return x.unflatten(2, (4, 8)).transpose(1, 2)


def export(model, example, **options):
    sizes = [{0: DYNAMIC, 1: DYNAMIC}] * len(example)
    program = torch.onnx.export(model, example, dynamo=True, dynamic_shapes=sizes, **options)
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    return proto


def run(proto, arguments):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feeds = {x.name: value.numpy() for x, value in zip(proto.graph.input, arguments, strict=True)}
    return [torch.from_numpy(x) for x in session.run(None, feeds)]


def compare(found, wanted, dtype=torch.float16):
    """A form rounds a few times where the call rounds once: allow 2 ulps of the largest value."""
    for actual, (name, expected) in zip(found, wanted.items(), strict=True):
        atol = 2 * torch.finfo(dtype).eps * expected.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close({name: actual}, {name: expected}, rtol=0, atol=atol)


def types_of_products(proto):
    values = *proto.graph.value_info, *proto.graph.output
    types = {x.name: x.type.tensor_type.elem_type for x in values}
    assert onnx.TensorProto.DOUBLE not in types.values()
    return {types[x.output[0]] for x in proto.graph.node if x.op_type in ("MatMul", "Gemm")}


def every_operator(m, x, target):
    q = heads(x)
    normalised, total = rms_norm(x, m.g, residual=x.flip(1))
    attended = attention(q, q[:, :2], q[:, 2:], is_causal=True)
    return {
        "swapped": m.layer(x),
        "linear": linear(x, m.w, m.b, activation="gelu", residual=x, gamma=m.g, post_residual=x),
        "gated mlp": cutegemm.mlp(x, m.w, m.up, m.b, activation="silu", w_up=m.up),
        "attention, viewed": attended.transpose(1, 2).view(x.shape),
        "rms_norm": normalised,
        "its sum": total,
        "layer_norm": layer_norm(x, m.g, m.b, eps=0.1),
        "softmax": cutegemm.softmax(x, 1),
        "rope": rope(q, x[..., :8], x[..., 8:16]),
        "loss": linear_cross_entropy(x, m.w, target),
        "conv": cutegemm.conv1d(x.mT, m.w.view(8, 32, 4), m.b[:8], padding="same"),
    }


def products(m, x, target):
    out = x.clone()
    gemm(x, m.w.detach(), c=out, beta=0.5, out=out)
    return {
        "out": out,
        "scaled batch": gemm(x, x.mT, alpha=0.3, activation="relu"),
        "unread c": gemm(x, m.w, c=x * math.nan, beta=0),
        "vectors": gemm(m.b, m.g),
        "one row": linear(x, m.b),
        "float32 terms": linear(x, m.w, m.b.float(), gamma=m.g[0].float(), activation="gelu_tanh"),
        "gated": cutegemm.gated_linear(x, *m.w.chunk(2), b_gate=m.b[:16], b_up=m.g[:16]),
        "mlp": cutegemm.mlp(x, m.w, m.up, m.b, m.g, residual=x),
    }


def attentions(m, x, target):
    q, k, v = heads(x), heads(m.layer(x)), heads(x.flip(2))
    seen = (target > 9)[:, None, :, None] & (target % 3 > 0)[:, None, None]
    longer = [torch.cat((each, each * 0.5), 2) for each in (k, v)]
    out, lse = attention(q, k, v, seen, return_lse=True)
    return {
        "rows that see nothing": out,
        "lse": lse,
        "addend": attention(q, k, v, x[:, None, None, :, 0], is_causal=True, scale=-0.2),
        "least addend": attention(q, k, v, ~seen * torch.finfo(torch.float32).min),
        "window": attention(q, k, v, window=(2, 1), softcap=1.5),
        "more keys": attention(q, *longer, is_causal=True, bottom_right=True),
        "more queries": attention(longer[0], k, v, is_causal=True, bottom_right=True),
        "one head": attention(x, x, x[..., :8]),
    }


def rows(m, x, target):
    q, angles = heads(x), x[0, :, :4].float()
    options = {"bias": m.b, "label_smoothing": 0.2, "softcap": 2.0, "ignore_index": 3}
    return {
        "tiny eps": rms_norm(x * (target > 9)[..., None], eps=1e-12),
        "float32 weight": rms_norm(x, m.g.float(), eps=0.5),
        "bare layer_norm": layer_norm(x, out_dtype=torch.float32),
        "only a bias": layer_norm(x, None, m.b, residual=x.float())[0],
        "partial rope": rope(q, angles.cos(), angles.sin()),
        "interleaved": rope(q, q.cos(), q.sin(), interleaved=True),
        "losses": linear_cross_entropy(x, m.w, target.abs() % 32, reduction="none", **options),
        "summed": linear_cross_entropy(x, m.w, target, reduction="sum"),
    }


@pytest.mark.parametrize(
    "calls", [every_operator, *(pytest.param(x, marks=sweep) for x in (products, attentions, rows))]
)
def test_results_at_any_size(calls):
    model = Calls(calls)
    proto = export(model, inputs(2, 5))
    assert types_of_products(proto) == {onnx.TensorProto.FLOAT16}
    for arguments in (inputs(3, 19), inputs(1, 1)):
        compare(run(proto, arguments), model(*arguments))


def evaluate(proto, arguments):
    """Compute in the graph's own types. ONNX Runtime widens float16 on the CPU."""
    from onnx.reference import ReferenceEvaluator

    feeds = {}
    for x, value in zip(proto.graph.input, arguments, strict=True):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
        feeds[x.name] = value.double().numpy().astype(dtype)
    found = ReferenceEvaluator(proto).run(None, feeds)
    return [torch.from_numpy(numpy.array(x, numpy.float32)) for x in found]


@sweep
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_products_stay_bfloat16(autocast):
    def calls(m, x, target):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return every_operator(m, x, target)

    dtype = torch.float32 if autocast else torch.bfloat16
    model, arguments = Calls(calls, dtype), inputs(3, 7, dtype)
    proto = export(model, inputs(2, 5, dtype), opset_version=22)  # the first with such a Conv
    assert types_of_products(proto) == {onnx.TensorProto.BFLOAT16}
    wanted = {name: x.float() for name, x in model(*arguments).items()}
    compare(evaluate(proto, arguments), wanted, torch.bfloat16)


@sweep
def test_float16_holds_large_squares_and_scores():
    def calls(m, x, target):
        q = heads(x.sign() * 100)
        return {"rms_norm": rms_norm(x * 1000), "attention": attention(q, q, q)}

    model, arguments = Calls(calls), inputs(2, 5)
    wanted = {name: x.float() for name, x in model(*arguments).items()}
    compare(evaluate(export(model, arguments), arguments), wanted)


@sweep
def test_a_target_that_is_no_class_makes_nan():
    model = Calls(lambda m, x, target: linear_cross_entropy(x, m.w, target, reduction="none"))
    arguments = inputs(1, 4)[0], torch.tensor([[-1, 32, -100, 31]])
    (losses,) = run(export(model, inputs(2, 5)), arguments)
    assert losses.isnan().tolist() == [[True, True, False, False]]


@sweep
def test_torch_export_keeps_the_ops_and_its_program_converts():
    model, arguments = Calls(lambda m, x, target: {"layer": m.layer(x)}), inputs(2, 5)
    program = torch.export.export(model, arguments).run_decompositions()
    proto = torch.onnx.export(program, dynamo=True).model_proto
    assert torch.ops.cutegemm.gemm.default in {node.target for node in program.graph.nodes}
    assert [x.op_type for x in proto.graph.node] == ["MatMul", "Add"]
    compare(run(proto, arguments), model(*arguments))


@sweep
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_swapped_transformers_model(family):
    transformers = pytest.importorskip("transformers")
    import cutegemm.transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
    if family == "llama":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
        sizes["attn_implementation"] = "cutegemm"
    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
    torch.manual_seed(9527)
    model = transformers.AutoModelForCausalLM.from_config(config).half().eval()
    assert not cutegemm.swap_linears(model).left
    proto, tokens = export(model, (torch.randint(99, (2, 5)),)), torch.randint(99, (3, 11))
    compare(run(proto, [tokens]), {"logits": model(tokens).logits})


def scaled(m, x):
    values, scale = m.w.to(torch.int8), torch.ones(1)
    return cutegemm.scaled_gemm(values, values, scale, scale)


REFUSALS = {
    "out_dtype": lambda m, x: gemm(x, m.w, out_dtype=torch.float32),
    "DSL activation": lambda m, x: linear(x, m.w.detach(), activation=lambda v: v * v),
    "kv_lengths": lambda m, x: attention(*[heads(x)] * 3, kv_lengths=x[:, 0, 0].int()),
    "enable_grad": torch.enable_grad()(lambda m, x: attention(*[heads(m.layer(x))] * 3)),
    "quantize": lambda m, x: cutegemm.quantize(x),
    "scaled_gemm": scaled,
    "8-bit out_dtype": lambda m, x: rms_norm(x, out_dtype=torch.int8),
    "grouped_gemm": lambda m, x: cutegemm.grouped_gemm(x, x.mT, None),
    "QuantizedWeight": lambda m, x: m.layer(x),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[sweep] * (x != "out_dtype")) for x in REFUSALS]
)
def test_what_has_no_form_is_refused_by_name(name):
    model = Calls(lambda m, x, target: REFUSALS[name](m, x))
    if name == "QuantizedWeight":
        cutegemm.quantize_weights(model, "int8")
    refusal = f"cannot export .*{name}.* ONNX: "
    with torch.no_grad(), pytest.raises(torch.onnx.OnnxExporterError, match=refusal):
        torch.onnx.export(model, inputs(2, 5), dynamo=True)


@sweep
def test_the_manuals_example_runs_and_the_import_loads_no_onnx(tmp_path):
    section = (ROOT / "docs/deploy.md").read_text("utf-8").split("\n## ONNX\n")[1]
    example = section.split("```python\n")[1].split("```")[0]
    first = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import cutegemm\n"
    first += "assert not [name for name in sys.modules if name.startswith('onnx')]\n"
    last = "torch.testing.assert_close(torch.from_numpy(y), model(x), rtol=0, atol=2**-9)"
    subprocess.run([sys.executable, "-c", first + example + last], cwd=tmp_path, check=True)
