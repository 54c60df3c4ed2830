"""OpenCL C."""

from tilework.lower.c_family import Dialect

OPENCL = Dialect(
    prelude="""\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef long i64; typedef unsigned long u64;
#define as_f32 as_float
#define as_u32 as_uint
#define as_f64 as_double
#define as_u64 as_ulong""",
    kernel="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
    scratchpad="__local u8 scratchpad[{nbytes}] __attribute__((aligned(128)));",
    thread_index="get_local_id(0)",
    group_index="get_group_id(0)",
    group_count="get_num_groups(0)",
    effects={"barrier": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"},
    global_space="__global ",
    shared_space="__local ",
    pointer="{name} + {name}_offset",
    takes_offsets=True,
    single_suffix="",
)
