"""all-MiniLM-L6-v2 in float16 under ONNX Runtime, with its linear layers on cutegemm's provider.

Building the provider needs ONNX Runtime's headers in CPATH. With no Hopper GPU the model is still
partitioned.
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.transformers.float16 import convert_float_to_float16

from cutegemm import cli
from cutegemm.gpu import gpu_required, missing_gpu

SHAPES = ((1, 7), (3, 50), (8, 128))  # batches and lengths
GRAPH = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"  # sentence-transformers' model, as ONNX
LAYERS = 6 * 6  # that are linear


def load(path: Path | None) -> onnx.ModelProto:
    """Tensors whose data is not in the file get random values."""
    if path is None:
        from huggingface_hub import hf_hub_download

        return onnx.load(hf_hub_download(*GRAPH))
    model, random = onnx.load(path, load_external_data=False), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            values = random.standard_normal(tensor.dims, np.float32)
            values /= math.sqrt(tensor.dims[0]) if len(tensor.dims) == 2 else 10
            values += "LayerNorm.weight" in tensor.name
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model


def session(model: Path, provider: Path | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if provider:
        onnxruntime.register_execution_provider_library("cutegemm", str(provider))
        devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == "cutegemm"]
        options.add_provider_for_devices(devices, {})
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def check_partition(ours: onnxruntime.InferenceSession, model: onnx.ModelProto) -> None:
    weights = {tensor.name for tensor in model.graph.initializer}
    linear = {x.name for x in model.graph.node if x.op_type == "MatMul" and x.input[1] in weights}
    parts = [x for x in ours.get_provider_graph_assignment_info() if x.ep_name == "cutegemm"]
    taken = {node.name for part in parts for node in part.get_nodes()}
    print(f"The provider has {len(linear & taken)} of {len(linear)} linear layers.")
    if len(linear & taken) != LAYERS or len(linear) != LAYERS:
        sys.exit("A linear layer was left to ONNX Runtime.")


def compare(sessions: dict[str, onnxruntime.InferenceSession], batch: int, length: int) -> None:
    tokens = np.random.default_rng(batch).integers(1000, 30000, (batch, length))
    mask = np.ones_like(tokens)
    mask[1:, length // 2 :] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
    results, times = {}, {}
    for name, each in sessions.items():
        each.run(None, inputs)
        start = time.perf_counter()
        results[name] = each.run(None, inputs)[0].astype(np.float32)
        times[name] = time.perf_counter() - start
    exact = results["CPU in float32"]
    errors = {x: np.linalg.norm(y - exact) / np.linalg.norm(exact) for x, y in results.items()}
    print(f"{batch} × {length} tokens:")
    for name in sessions:
        print(f"  {name:<16}{times[name] * 1e3:8.1f} ms   error against float32 {errors[name]:.1e}")
    if not errors["cutegemm"] <= 2 * errors["CPU in float16"]:
        sys.exit("The provider's result is wrong.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="the float32 graph, if not the hub's")
    parser.add_argument("--rows", default="1:1024", help="as for `cutegemm export`")
    arguments = parser.parse_args()
    if (reason := missing_gpu()) and gpu_required():
        sys.exit(f"CUTEGEMM_REQUIRE_GPU=1, but {reason}")

    with tempfile.TemporaryDirectory() as scratch:
        wide, narrow, name = (Path(scratch, x) for x in ("fp32.onnx", "fp16.onnx", "minilm"))
        onnx.save(model := load(arguments.model), wide)
        onnx.save(convert_float_to_float16(model, max_finite_val=65504), narrow)
        if status := cli.main(
            ["export", str(name), f"--onnx={narrow}", f"--rows={arguments.rows}"]
        ):
            sys.exit(status)
        check_partition(ours := session(narrow, name.with_name("libminilm.so")), onnx.load(wide))
        if reason:
            return print(f"Not run, checked or timed: {reason}.")
        sessions = {"CPU in float32": session(wide), "CPU in float16": session(narrow)}
        for shape in SHAPES:
            compare(sessions | {"cutegemm": ours}, *shape)


if __name__ == "__main__":
    main()
