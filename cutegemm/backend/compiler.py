"""Hands a graph that Dynamo has captured to Inductor, with three steps added."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule

from cutegemm import torch_private
from cutegemm.backend import report
from cutegemm.backend.activations import fix_constants
from cutegemm.backend.ahead import Ahead, first_hopper, sketch_calls
from cutegemm.backend.attention import take_attention
from cutegemm.backend.checkpoints import drop_unsaved_outputs
from cutegemm.backend.entries import listing
from cutegemm.backend.fp8_training import Fp8Training, drop_unread_copies
from cutegemm.backend.fusion import fuse
from cutegemm.backend.layer_norms import take_layer_norms
from cutegemm.backend.loss import take_losses
from cutegemm.backend.nodes import value
from cutegemm.backend.options import Options
from cutegemm.backend.quantization import Quantizer
from cutegemm.backend.weights import with_quantized_weights
from cutegemm.ops.sketch import Sketch
from cutegemm.torch_private import CustomGraphPass, autograd_config, compile_fx, compile_fx_inner

OP_SOURCES = tuple(sorted(map(str, Path(__file__).parents[1].glob("ops/*.py"))))


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any] | None,
    take_calls: Callable[[set[Sketch]], None] | None = None,
) -> Any:
    """The kernels of the graph's calls are compiled meanwhile, unless `take_calls` gets those."""
    parsed, graph_report = Options(mode, options), report.GraphReport()
    fix_constants(module.graph)
    as_it_is = copy.deepcopy(module).forward if parsed.dry_run else None
    take_attention(module, graph_report, any_device=parsed.dry_run)
    take_losses(module, graph_report, any_device=parsed.dry_run)
    if parsed.quantize is None:  # or Inductor quantises in the norm's kernel
        take_layer_norms(module, any_device=parsed.dry_run)
    ahead = Ahead(None if parsed.dry_run else first_hopper(inputs))
    steps = _Steps(parsed, graph_report, take_calls or ahead.start)
    patches = {**parsed.inductor, "joint_custom_pre_pass": steps}
    if parsed.dry_run:  # folding would drop all that a meta output is computed from
        patches["joint_graph_constant_folding"] = False
    # A hit in AOTAutograd's cache would skip both steps, and so the report. Inductor's own cache
    # stays on. It is asked after them, about the graph that they made.
    with autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        compiled = compile_fx(module, inputs, steps.compile, config_patches=patches)
    ahead.wait()
    if take_calls is None:
        report.graphs.append(graph_report)
    return as_it_is or compiled


class _Steps(CustomGraphPass):
    """The two places where Inductor calls back while it compiles one graph."""

    def __init__(
        self,
        options: Options,
        graph_report: report.GraphReport,
        take_calls: Callable[[set[Sketch]], None],
    ) -> None:
        self._options, self._report, self._take_calls = options, graph_report, take_calls
        self._calls: set[Sketch] = set()  # of both passes, though torch compiles the backward later

    def __call__(self, graph: Graph) -> None:
        """Fuse, before Inductor's own passes would pad the products for cuBLAS."""
        own = self._options.inductor["joint_custom_pre_pass"] or []
        for users_pass in own if isinstance(own, Sequence) else [own]:
            users_pass(graph)
        self._record("captured", graph)
        options, fp8, first = self._options, None, len(self._report.fused)
        if options.fp8_training:
            fp8 = Fp8Training(options.fp8_training, options.unquantized, options.dry_run)
            fp8.convert(graph)
        fuse(graph, self._report, any_device=options.dry_run, will_quantize=bool(options.quantize))
        if fp8:
            fp8.add_to(self._report, first)
        self._record("fused", graph)
        self._calls |= sketch_calls(graph)

    def uuid(self) -> bytes:
        """The cached code assumes the shapes and strides that the ops declared."""
        return torch_private.hash_files(OP_SOURCES)

    def compile(self, module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        """Compile an inference graph, or one half of a training graph."""
        compile_inner: Callable = _skip if self._options.dry_run else compile_fx_inner
        drop_unsaved_outputs(module.graph)
        if drop_unread_copies(module.graph):
            self._calls |= sketch_calls(module.graph)
        module.recompile()
        dtype = self._options.quantize
        is_wanted = self._report.fused and not settings.get("is_backward")
        if dtype is not None and is_wanted and not settings.get("is_inference"):
            warnings.warn(
                'cutegemm\'s "quantize" is for inference, and this call records gradients, so it '
                "stays in 16 bits: call the model under torch.no_grad()",
                stacklevel=1,
            )
        if dtype is None or not (is_wanted and settings.get("is_inference")):
            self._hand_calls_over()
            return compile_inner(module, inputs, **settings)

        constants = list(settings["static_input_idxs"])
        quantizer = Quantizer(module.graph, constants, dtype, self._options.unquantized)
        quantizer.run(self._report)
        unread = quantizer.replace_unread_weights()
        inputs = [unread.get(position, example) for position, example in enumerate(inputs)]
        module.recompile()
        self._record("quantized", module.graph)
        graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
        self._calls = {call for graph in graphs for call in sketch_calls(graph)}
        self._hand_calls_over()
        added = [value(node) for pair in quantizer.weights.values() for node in pair]
        constants += range(len(inputs), len(inputs) + len(added))
        settings["static_input_idxs"] = constants
        compiled = compile_inner(module, [*inputs, *added], **settings)
        return with_quantized_weights(compiled, list(quantizer.weights), set(unread))

    def _hand_calls_over(self) -> None:
        calls, self._calls = self._calls, set()
        self._take_calls(calls)

    def _record(self, stage: str, graph: Graph) -> None:
        """The branches of a `torch.cond` come as graphs of their own."""
        stages = self._report.stages
        stages[stage] = "\n\n".join(filter(None, (stages.get(stage), listing(graph))))


def _skip(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable:
    return torch_private.make_boxed_func(module.forward)
