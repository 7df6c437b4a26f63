"""A fault is planted in a copy of a note's kernel. The report must point at its cause."""

import re
from typing import NamedTuple

import pytest

from cutegemm.lab import Cuda
from cutegemm.lab.emulation import check_emulated
from cutegemm.lab.folders import kernel_scripts, note_folders
from cutegemm.lab.kernel import HOPPER_ARCH, import_kernel

FOLDERS = {int(folder.name[:2]): folder for folder in note_folders()}


class Planted(NamedTuple):
    note: int
    case: int
    right: str
    wrong: str
    report: str  # a regular expression, in which "…" skips any text


DSL = {
    "no MMA": Planted(
        3,
        2,
        "cute.gemm(mma, tCrC, tCrA, tCrB, tCrC)",
        "pass",
        "The tensor cores did 0 multiply-adds, and the product has 294,912",
    ),
    "a step too many": Planted(
        3,
        2,
        "range(cute.size(tCgA, mode=[3]))",
        "range(cute.size(tCgA, mode=[3]) + 1)",
        "^Out of bounds: load at byte … of [ab], which has …, by threads … of block…tCg[AB]",
    ),
    "no predicate on a load": Planted(
        5,
        2,
        "cute.copy(load, tXgX, tXrX, pred=tXpX)",
        "cute.copy(load, tXgX, tXrX)",
        r"^Out of bounds: load at byte … of [ab], …cute.copy\(load, tXgX, tXrX\)",
    ),
    "no predicate on a store": Planted(
        6,
        2,
        "thr_g2s.partition_D(gD), pred=tRpD)",
        "thr_g2s.partition_D(gD))",
        r"^Out of bounds: store at byte … of out, …cute.copy\(s2g",
    ),
    "no barrier after the wait": Planted(
        6,
        1,
        "cute.arch.sync_threads()  # nor before every other thread's part has\n        for",
        "for",
        r"^Race: cp.async…cute.copy\(g2s…the load by…cute.copy\(s2r_a…No barrier orders",
    ),
    "no barrier before the refill": Planted(
        6,
        2,
        "cute.arch.sync_threads()  # do not fetch",
        "#",
        r"^Race: load…cute.copy\(s2r_…the cp.async by…cute.copy\(g2s…No barrier orders",
    ),
    "a wait for too few groups": Planted(
        6,
        1,
        "cp_async_wait_group(stages - 1)",
        "cp_async_wait_group(stages)",
        r"^Missing wait: load…cute.copy\(s2r_a…the cp.async by…cp.async.wait_group",
    ),
    "a buffer past the end of shared memory": Planted(
        6,
        1,
        "sB = cute.make_tensor(shared + cute.cosize(ring), ring)",
        "sB = cute.make_tensor(shared + cute.cosize(ring) * 3 // 2, ring)",
        "^Out of bounds: cp.async at byte 65,536 of shared memory…has 65,536 bytes",
    ),
    "a wrong phase": Planted(
        7,
        1,
        "step // stages % 2)",
        "0)",
        r"^Missing wait: wgmma…cute.gemm…the TMA load by thread 0…phase 1 \(parity 1\)",
    ),
    "too many bytes": Planted(
        7,
        1,
        "full + stage, stage_bytes)",
        "full + stage, stage_bytes + 16)",
        r"^Hang: …threads 0-255: waiting…49,152 of 49,168 expected bytes…announced…bytes \+ 16",
    ),
    "too few bytes": Planted(
        7,
        1,
        "full + stage, stage_bytes)",
        "full + stage, stage_bytes // 3)",
        "^Missing wait: wgmma…the TMA load…ended without it: too few bytes were expected",
    ),
    "a wrong swizzle": Planted(
        7,
        1,
        "group_mma.partition_A(sA)",
        "group_mma.partition_A(smem_tensor(ring, make_smem_layout((128, 64, stages), False)))",
        "descriptor of A has a swizzle of 0 bytes…cute.gemm…TMA wrote the tile with one of 128",
    ),
    "a wrong descriptor": Planted(
        7,
        1,
        "mma.get_slice(warp_index // 4 * 128)",
        "mma.get_slice(0)",
        r"Nothing read 196,608 of the bytes that TMA loaded…cute.copy\(tma",
    ),
    "no wait for the last wgmma": Planted(
        7,
        1,
        "warpgroup.wait_group(0)",
        "pass",
        "^Missing wait: read of a register…accumulator of the wgmma…cute.gemm…wgmma.wait_group",
    ),
    "no proxy fence": Planted(
        7,
        1,
        'cute.arch.fence_proxy("async.shared", space="cta")',
        "",
        r"^Missing fence: TMA store…cute.copy\(tma_d…cute.copy\(r2s…fence.proxy.async",
    ),
    "no wait for the TMA store": Planted(
        7,
        1,
        "cute.arch.cp_async_bulk_wait_group(0, read=True)",
        "",
        r"^Early exit: …the TMA store by thread…cute.copy\(tma_d…cp.async.bulk.wait_group",
    ),
    "a stage released early": Planted(
        8,
        1,
        "warpgroup.wait_group(1)",
        "warpgroup.wait_group(2)",
        "^Race: TMA load…conflicts with the wgmma by warpgroup…cute.gemm…wgmma.wait_group",
    ),
    "a stage never released": Planted(
        8,
        1,
        "if step > 0:",
        "if step < 0:",
        r"^Hang: …threads 0-31: waiting…0 of 16 arrivals…smem.empty…threads 128-383…smem.full",
    ),
    "a relaxed arrival for a release": Planted(
        9,
        1,
        "cute.arch.cluster_arrive()",
        "cute.arch.cluster_arrive_relaxed()",
        r"^Race: load…mine\(term…the store by…Only a relaxed arrival",
    ),
    "an exit while others read": Planted(
        9,
        1,
        "cute.arch.cluster_arrive_relaxed()\n        cute.arch.cluster_wait()",
        "pass",
        r"^Early exit: .*block \(0, 0, \d\)…mine\(term",
    ),
    "a scale that is never fetched": Planted(
        10,
        3,
        "if lane < config.tile_n // BLOCK:",
        "if lane < 1:",
        r"^Read of unwritten shared memory: load…staged\[…results depend",
    ),
    "scales released by one lane": Planted(
        10,
        3,
        "cute.arch.sync_warp()  # one lane hands back",
        "pass  #",
        r"^Race: cp.async…conflicts with the load by…staged\[",
    ),
    "no clipping at a group's end": Planted(
        11,
        6,
        "or not config.clip:",
        "or True:",
        r"^Race: TMA store at byte … of out, …a write by block \(\d, 0, 0\)",
    ),
}

CPP = {
    "no check of the row": Planted(
        0,
        1,
        "row < m && column < n",
        "column < n",
        r"^Out of bounds: load at byte 1,650 of a, …threads 16-31 of block \(2, 0, 0\)…mA\(row",
    ),
    "no MMA": Planted(
        1,
        1,
        "gemm(mma, tCrC, tCrA, tCrB, tCrC);",
        "",
        "The tensor cores did 0 multiply-adds, and the product has 1,024",
    ),
    "a wrong phase": Planted(
        7,
        1,
        "step / kStages % 2)",
        "(step / kStages + 1) % 2)",
        r"^Missing wait: wgmma…gemm\(mma…the TMA load by thread 0…phase 0 \(parity 0\)",
    ),
    "a misaligned vector": Planted(
        4,
        2,
        "make_gmem_ptr(b)",
        "make_gmem_ptr(b + 4)",
        r"^Misaligned: load at byte 8 of b…copy\(load_b…multiple of 16",
    ),
    "no edge predicate": Planted(
        5,
        2,
        "copy_if(copy_c, tDpD, tDrD, thr_copy_c",
        "copy(copy_c, tDrD, thr_copy_c",
        r"^Out of bounds: store at byte … of out, …copy\(copy_c, tDrD",
    ),
    "no barrier before the rows are read": Planted(
        6,
        1,
        "__syncthreads();           // do not read a row",
        "//",
        r"^Race: load…copy_if\(S2G…the store by…st.shared…No barrier orders",
    ),
    "no wait for cp.async": Planted(
        6,
        1,
        "cp_async_wait<STAGES - 1>();",
        "",
        r"^Missing wait: load…copy\(s2r_a…the cp.async by…copy_if\(g2s…fetch\(…cp.async.wait_group",
    ),
    "a wrong swizzle": Planted(
        7,
        1,
        "SmemA{}(_, _, 0), TileA{});",
        "tile_to_shape(GMMA::Layout_K_SW64_Atom<Element>{}, TileA{}), TileA{});",
        "descriptor of A has a swizzle of 128 bytes…TMA wrote the tile with one of 64",
    ),
    "a wrong descriptor": Planted(
        7,
        1,
        "  clear(acc);\n",
        "  clear(acc);\n  tCrB.data().desc_.bitfield.stride_byte_offset_ /= 2;\n",
        r"Nothing read [\d,]+ of the bytes that TMA loaded\n.*copy\(tma_b",
    ),
    "a wrong byte count": Planted(
        8,
        1,
        "smem.full[stage], kStageBytes);",
        "smem.full[stage], kStageBytes * 2);",
        r"^Hang: …49,152 of 98,304 expected bytes…wait_barrier\(smem.full…announced…Bytes \* 2",
    ),
    "no barrier after the initialisation": Planted(
        8,
        1,
        "  cluster_arrive_relaxed();\n  cluster_wait();",
        "  __syncthreads();",
        r"^Race: use of (an|the) mbarrier…block \(1, 0, 0\)…[nN]o barrier orders",
    ),
    "too little shared memory allowed": Planted(
        6,
        1,
        "lab::check(cudaFuncSetAttribute(block_copy, limit, kSharedBytes));",
        "(void)limit;",
        "^Bad launch: a block takes 65,536 bytes…limit is 49,152…cudaFuncSetAttribute",
    ),
}
QUICK_CPP = ("no check of the row",)  # nvcc takes 20 seconds for each


def planted(language, fault, folder):
    original = import_kernel(kernel_scripts(FOLDERS[fault.note])[language])
    text = original.source.read_text()
    assert text.count(fault.right) == 1
    copy = folder / f"{folder.name}{original.source.suffix}"
    copy.write_text(text.replace(fault.right, fault.wrong))
    kernel = import_kernel(copy) if language == "dsl" else Cuda(original.note, copy)
    kernel.arch = HOPPER_ARCH
    return kernel


@pytest.mark.parametrize(
    ("language", "name"),
    [
        *(("dsl", name) for name in DSL),
        *(pytest.param("cpp", x, marks=[] if x in QUICK_CPP else pytest.mark.sweep) for x in CPP),
    ],
)
def test_a_planted_fault_is_reported(language, name, tmp_path_factory):
    fault = {"dsl": DSL, "cpp": CPP}[language][name]
    kernel = planted(language, fault, tmp_path_factory.mktemp("planted"))
    note = kernel.note
    spec = note.shrunk(note.spec(note.cases[fault.case - 1]))
    verdict, _ = check_emulated(kernel, spec)
    assert not verdict.passed
    assert re.search(fault.report.replace("…", r"[\s\S]*?"), verdict.remark), verdict.remark
