"""The ncu counters that the notes quote. A prediction under one of these labels joins it."""

LOAD_SECTORS = "global load sectors per request"
STORE_SECTORS = "global store sectors per request"
SHARED_LOAD_CONFLICTS = "shared load bank conflicts"
SHARED_STORE_CONFLICTS = "shared store bank conflicts"
SHARED_WAVEFRONTS = "shared wavefronts"

# label -> a metric, or a numerator and a denominator
STANDARD: dict[str, tuple[str, ...]] = {
    "duration under ncu, ns": ("gpu__time_duration.sum",),
    "registers per thread": ("launch__registers_per_thread",),
    "dynamic shared memory per block, bytes": ("launch__shared_mem_per_block_dynamic",),
    "warp instructions": ("smsp__inst_executed.sum",),
    "tensor cores busy, %": ("sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",),
    "L1 and shared memory busy, %": ("l1tex__throughput.avg.pct_of_peak_sustained_elapsed",),
    "occupancy, %": ("sm__warps_active.avg.pct_of_peak_sustained_active",),
    "global load requests": ("l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",),
    LOAD_SECTORS: (
        "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
        "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    ),
    "global store requests": ("l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",),
    STORE_SECTORS: (
        "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
        "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",
    ),
    SHARED_WAVEFRONTS: ("l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",),
    SHARED_LOAD_CONFLICTS: ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum",),
    SHARED_STORE_CONFLICTS: ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_st.sum",),
    "L2 hit rate, %": ("lts__t_sector_hit_rate.pct",),
    "DRAM traffic, bytes": ("dram__bytes.sum",),
}
