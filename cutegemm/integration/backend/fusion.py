"""The graph pass: every product that the library takes becomes one of its calls.

It runs on AOTAutograd's joint graph. That graph has no in-place operations, autocast's casts are
nodes in it, every spelling of a layer has become `mm` or `addmm`, and the backward pass is there
too. torch's partitioner then decides what to save, as it does for any other graph.
"""

from collections import defaultdict

from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node, map_arg

from cutegemm.integration.alignment import with_aligned_rows
from cutegemm.integration.backend.editor import Editor
from cutegemm.integration.backend.entries import describe_call, describe_left
from cutegemm.integration.backend.epilogue import match_epilogue
from cutegemm.integration.backend.gating import find_gated_pairs
from cutegemm.integration.backend.nodes import aten, is_transpose, mark_backward, source, value
from cutegemm.integration.backend.products import find_products, normalise, refusal
from cutegemm.integration.backend.report import GraphReport

ENTRY = "cutegemm_entry"  # the key in `Node.meta` of a call's entry in the report


def fuse(graph: Graph, report: GraphReport, any_device: bool) -> None:
    """`any_device` takes tensors on the CPU too, for a graph that will not be run."""
    graph.eliminate_dead_code()
    mark_backward(graph)
    normalise(graph, any_device)
    products = []
    for product in find_products(graph):
        if reason := refusal(product, any_device):
            report.left.append(describe_left(product, reason))
        else:
            products.append(product)

    notes = {pair.fuse(): "" for pair in find_gated_pairs(products)}
    # Backwards, so that of two products that are added the later one does the adding.
    for product in reversed(products):
        if not product._erased:
            epilogue = match_epilogue(product)
            notes[epilogue.fuse()] = epilogue.note
    stable_topological_sort(graph)

    calls = sorted(notes)
    _align_shared_operands(calls)
    for call in calls:
        call.meta[ENTRY] = describe_call(call, notes[call])
        report.fused.append(call.meta[ENTRY])


def _align_shared_operands(calls: list[Node]) -> None:
    """Have Inductor write a matrix at a pitch that TMA can address, if several calls read it.

    The gradient of 50257 logits a row would otherwise be copied by each of its two products.
    """
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for call in calls:
        operand = source(call)
        readers[source(operand) if is_transpose(operand) else operand].append(call)
    for matrix, sharing in readers.items():
        fake = value(matrix)
        if len(sharing) < 2 or not isinstance(fake.shape[1], int):
            continue
        editor = Editor(sharing[0], place=sharing[0])
        with editor.fake_mode:
            aligned = with_aligned_rows(fake)
        if aligned is fake or not isinstance(aligned.stride(0), int) or aligned.stride(1) != 1:
            continue
        shape = [editor.size(size, matrix) for size in fake.shape]
        like = {"dtype": fake.dtype, "device": fake.device}
        empty = editor.call(aten.empty_strided.default, shape, list(aligned.stride()), **like)
        padded = editor.call(aten.copy.default, empty, matrix)
        for call in sharing:
            call.update_arg(0, padded if source(call) is matrix else editor.transposed(padded))
            # Inductor keeps the strides of these values.
            call.meta["eager_input_vals"] = map_arg((call.args, call.kwargs), value)
