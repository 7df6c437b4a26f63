"""What the compiler makes of every kernel for sm_90a. No GPU is needed."""

import pytest
from kinds import every_kernel

from cutegemm.jit.compiler import machine_code
from cutegemm.jit.sass import MachineCode
from cutegemm.kernels.activations import gelu
from cutegemm.planning.candidates import adapted
from cutegemm.planning.spec import KernelSpec, Signature

BIAS = {"bias_dtype": "bfloat16", "bias_along_n": True}
SIGNATURES = {
    "plain": Signature(),
    "fused": Signature(c_dtype="bfloat16", c_like_out=True, activated=True, **BIAS),
    "transposed": Signature("float16", "float32", "m", "n", c_dtype="float32", c_like_out=True),
    "unaligned": Signature(out_aligned=False, activated=True, **BIAS),
    "residual": Signature(out_aligned=False, c_dtype="bfloat16", **BIAS),
    "gathered": Signature(out_aligned=False, c_dtype="float32", bias_dtype="float16"),
}


@every_kernel
def test_no_spill_no_serialised_wgmma_and_tma_where_it_can(config):
    compiled = 0
    for kind, signature in SIGNATURES.items():
        signature = signature._replace(b_aligned=not config.thread_loads)
        if config.split == "cluster":
            signature = signature.swapped()
        spec = KernelSpec(signature, adapted(config, signature))
        if spec.misfit and kind != "plain":
            continue
        main, *reduction = machine_code(spec, gelu if signature.activated else None)
        assert not any(code.spills for code in (main, *reduction)), kind
        assert not main.wgmma_serialised, kind
        assert main.count("HGMMA") and main.count("UTMALDG"), kind
        assert bool(main.count("UTMASTG")) == (spec.epilogue == "tma"), kind
        assert any("MULTICAST" in load for load in main.count("UTMALDG")) == (config.multicast > 1)
        assert len(reduction) == (config.split == "stream")
        compiled += 1
    assert compiled >= 3


@pytest.mark.parametrize(
    ("instructions", "spills", "serialised"),
    [
        (("HGMMA.64x8x16 R0", "HGMMA.64x8x16 R0, gsb0", "LDS R1"), False, False),
        (("HGMMA.64x8x16 R0, gsb0", "HGMMA.64x8x16 R0, gsb0", "STL.64 [R1], R2"), True, True),
    ],
)
def test_the_faults_would_be_seen(instructions, spills, serialised):
    code = MachineCode("kernel", 32, 0, 0, instructions)
    assert (code.spills, code.wgmma_serialised) == (spills, serialised)
