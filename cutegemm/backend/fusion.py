"""The graph pass: every product that the library takes becomes one of its calls.

It runs on AOTAutograd's joint graph. That graph has no in-place operations, autocast's casts are
nodes in it, every spelling of a layer has become `mm` or `addmm`, and the backward pass is there
too. torch's partitioner then decides what to save, as it does for any other graph.
"""

import torch
from torch.fx import Graph, Node

from cutegemm.backend.chains import fuse_chain
from cutegemm.backend.convolutions import fuse_convolutions
from cutegemm.backend.entries import describe_call, describe_left, layer_of
from cutegemm.backend.epilogue import fuse_layer_scale, match_epilogue
from cutegemm.backend.gating import find_gated_pairs
from cutegemm.backend.layer_norms import fuse_residual_gradients
from cutegemm.backend.nodes import mark_backward, source, value
from cutegemm.backend.norms import fuse_rms_norms
from cutegemm.backend.packed import fuse_packed
from cutegemm.backend.packing import find_projections, pack
from cutegemm.backend.padding import pad_result, pad_shared_operands
from cutegemm.backend.products import is_product, normalise, refusal
from cutegemm.backend.report import GraphReport
from cutegemm.backend.scaled import fuse_scaled
from cutegemm.backend.tables import store_tables
from cutegemm.torch_private import is_erased, sort_topologically

# Keys of a call's `Node.meta`: its entry in the report, and the second layer of a gated pair.
ENTRY, UP_LAYER = "cutegemm_entry", "cutegemm_up_layer"
OTHER_CALLS = ("cutegemm.attention", "cutegemm.linear_cross_entropy", "cutegemm.norm")


def fuse(graph: Graph, report: GraphReport, *, any_device: bool, will_quantize: bool) -> None:
    """`any_device` takes tensors on the CPU too, for a graph that will not be run.

    A graph that `will_quantize` gets nothing that `scaled_gemm` lacks, and no weight is copied in
    every call, since it could not then be quantised once.
    """
    graph.eliminate_dead_code()
    mark_backward(graph)
    normalise(graph, any_device)
    finished = fuse_packed(graph, any_device) | fuse_scaled(graph, any_device)
    finished |= fuse_convolutions(graph, report, any_device)
    products = []
    for product in filter(is_product, graph.nodes):
        if reason := refusal(product, any_device, will_quantize):
            report.left.append(describe_left(product, reason))
        else:
            products.append(product)

    notes: dict[Node, str] = {}
    for pair in find_gated_pairs(products):
        call = pair.fuse()
        call.meta[UP_LAYER] = layer_of(pair.up.product)
        notes[call] = "" if pair.up.columns else _together_with([pair.up.product])
    # Backwards, so that of two products that are added the later one does the adding.
    for product in reversed(products):
        if not is_erased(product):
            epilogue = match_epilogue(product)
            notes[epilogue.fuse()] = epilogue.note
    for call in [x for x in notes if value(source(x)).dtype == torch.float32]:
        finished[call] = notes.pop(call)  # the steps below are for 16 bits
    if not will_quantize:
        for group in find_projections(notes):
            notes[pack(group)] = _together_with(group[1:])
        notes = {pad_result(call): note for call, note in notes.items() if not is_erased(call)}
        for call in list(notes):  # after those, which would not carry its operands over
            if (scaled := fuse_layer_scale(call)) is not call:
                del notes[call]
                notes[scaled] = ""
        sort_topologically(graph)
        for call in sorted(notes, reverse=True):  # the later of two products takes what joins them
            if (chained := fuse_chain(call)) is not call:
                del notes[call]
                notes[chained] = ""
                sort_topologically(graph)
        fuse_rms_norms(graph)
        fuse_residual_gradients(graph)
    store_tables(graph)
    sort_topologically(graph)

    pad_shared_operands(sorted(notes))
    notes |= finished | {x: "" for x in graph.nodes if str(x.target).startswith(OTHER_CALLS)}
    for call in sorted(notes):
        call.meta[ENTRY] = describe_call(call, notes[call])
        report.fused.append(call.meta[ENTRY])


def _together_with(others: list[Node]) -> str:
    names = (layer_of(node).rpartition(".")[2] or "another product" for node in others)
    return f"in one call with {', '.join(names)}"
