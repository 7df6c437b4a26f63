"""A fused Hopper GEMM for PyTorch, written in the CuTe DSL.

Importing it registers `torch.ops.cutegemm`. The DSL is imported when a kernel is first needed.
"""

from cutegemm.backend import compile_report, register_backend
from cutegemm.export import register_onnx_forms
from cutegemm.nn import restore_linears, swap_linears
from cutegemm.ops.attention import attention, warm_up_attention
from cutegemm.ops.conv import conv1d, conv2d
from cutegemm.ops.cross_entropy import linear_cross_entropy
from cutegemm.ops.gated_linear import gated_linear
from cutegemm.ops.gemm import gemm, linear
from cutegemm.ops.grouped_gemm import grouped_gemm
from cutegemm.ops.mlp import mlp
from cutegemm.ops.norms import layer_norm, rms_norm
from cutegemm.ops.quantize import quantize
from cutegemm.ops.rope import rope
from cutegemm.ops.scaled_gemm import scaled_gemm
from cutegemm.ops.softmax import softmax
from cutegemm.quantized.files import load_weights, save_weights
from cutegemm.quantized.models import quantize_weights
from cutegemm.quantized.weight import QuantizedWeight
from cutegemm.warming import warm_up

__version__ = "0.2.0"
__all__ = [
    "QuantizedWeight",
    "attention",
    "compile_report",
    "conv1d",
    "conv2d",
    "gated_linear",
    "gemm",
    "grouped_gemm",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "load_weights",
    "mlp",
    "quantize",
    "quantize_weights",
    "restore_linears",
    "rms_norm",
    "rope",
    "save_weights",
    "scaled_gemm",
    "softmax",
    "swap_linears",
    "warm_up",
    "warm_up_attention",
]

register_backend()
register_onnx_forms()
