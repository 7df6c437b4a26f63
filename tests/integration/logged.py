"""Watches the operators' references, which stand in for the kernels on the CPU."""

import contextlib
import math
import re
from unittest import mock

import torch

from cutegemm.ops import activations, product
from cutegemm.ops.define import definitions, forget_calls

# A test that brings a DSL activation adds its twin in torch here, by its traced code.
TWINS = {}


def activate(activation, x):
    """A DSL activation that only multiplies by constants needs no twin: its code is read."""
    if not activations.is_traced(activation):
        return activations.activate(activation, x)
    if activation in TWINS:
        return TWINS[activation](x)
    assert set(re.findall(r"arith\.\w+", activation)) == {"arith.constant", "arith.mulf"}
    return x * math.prod(map(float, re.findall(r"arith\.constant (\S+)", activation)))


@contextlib.contextmanager
def logged_calls(wide=False):
    """Yields a list of the calls made, as (name, required arguments, the others by name).

    `wide` lets float32 and float64 operands through the checks.
    """
    log = []

    def logging(reference):
        def logged(call):
            fields = {field.name: getattr(call, field.name) for field in call.parameters()}
            count = sum(field.type is torch.Tensor for field in call.parameters())
            name = call.name + "_keeping" * call.saves
            log.append((name, tuple(fields.values())[:count], dict([*fields.items()][count:])))
            return reference(call)

        return logged

    with contextlib.ExitStack() as stack:
        # Listed before any is patched, or one that is inherited would log twice.
        references = {x.declaration: x.declaration.reference for x in definitions.values()}
        for kind, reference in references.items():
            stack.enter_context(mock.patch.object(kind, "reference", logging(reference)))
        for module in ("gemm", "gated_linear", "scaled_gemm"):
            stack.enter_context(mock.patch(f"cutegemm.ops.{module}.activate", activate))
        if wide:
            dtypes = (*product.DTYPES, torch.float64)
            stack.enter_context(mock.patch.multiple(product, INPUT_DTYPES=dtypes, DTYPES=dtypes))
            stack.callback(forget_calls)
        yield log
