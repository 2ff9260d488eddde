"""Programmatic dependent launch (PDL), with which a kernel starts while its predecessors still run (sm_90 and later).

A decode step is about 170 kernels of a few microseconds each. With PDL, each loads its weights or cached keys during
the kernels before it, so the memory bus does not idle between them.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def get_launch_options(use_pdl: bool = False, warp_count: int = 4, stage_count: int = 3) -> dict[str, int]:
    return {"launch_pdl": use_pdl, "num_warps": warp_count, "num_stages": stage_count, "enable_fp_fusion": True}


@triton.jit
def launch_next_kernel(PDL: tl.constexpr):
    """Let the next kernel start once every program of this one has started."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """Wait for all earlier kernels. Code before this call must not write, nor read what the same step writes."""
    if PDL:
        gdc_wait()


@triton.jit
def prefetch_to_l2(pointers):
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )
