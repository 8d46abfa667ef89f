"""Wraps a few lines of PTX into a kernel."""

from cute_kernels.sim import run_ptx
from primitives.tensor_map import TensorMap


def kernel(body, args=(), target="sm_90a", prelude=""):
    """Argument i is in `arg<i>`, as a value or as a map's address. `tid`, `rank` and the `smem` address are set too."""
    maps = [isinstance(arg, TensorMap) for arg in args]
    parameters = [f".param .align 64 .b8 in{i}[128]" if m else f".param .u64 in{i}" for i, m in enumerate(maps)]
    loads = [f"cvta.param.u64 arg{i}, in{i};" if m else f"ld.param.u64 arg{i}, [in{i}];" for i, m in enumerate(maps)]
    return f""".version 8.8
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
{prelude}
.visible .entry example({", ".join(parameters)})
{{
.reg .pred p<8>;
.reg .b16 h<8>;
.reg .b32 r<40>, tid, rank, smem;
.reg .b64 x<8>, arg<8>;
{" ".join(loads)}
mov.u32 tid, %tid.x; mov.u32 rank, %ctaid.x; mov.u32 smem, dynamic;
{body}
ret;
}}
"""


def run(body, *args, grid=1, block=32, shared=0, cluster=1, target="sm_90a", prelude="", **options):
    return run_ptx(kernel(body, args, target, prelude), grid, block, args, shared, cluster, **options)


def wait(barrier, parity):
    test = f"mbarrier.try_wait.parity.shared::cta.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; AGAIN: {test} @!done bra AGAIN; }}"


def save(register, out="arg0"):
    """Store a 32-bit register at the thread's index in the grid."""
    index = "mov.u32 r39, %ntid.x; mad.lo.u32 r39, r39, rank, tid;"
    return f"{index} mad.wide.u32 x7, r39, 4, {out}; st.global.b32 [x7], {register};"
