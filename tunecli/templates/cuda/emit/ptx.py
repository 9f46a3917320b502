"""The instructions that TVM's CUDA C has no words for, each as a small device function."""

import hashlib

import numpy as np

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}

COMMON = r"""
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
typedef long int64_t;
typedef unsigned long uint64_t;
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define CUDART_INF ((double)CUDART_INF_F)
#define CUDART_NAN ((double)CUDART_NAN_F)
#define PRIMITIVE static __device__ __forceinline__

PRIMITIVE uint shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <int bytes> PRIMITIVE void copy(void* to, const void* from) {
  if constexpr (bytes == 16) *(float4*)to = *(const float4*)from;
  if constexpr (bytes == 8) *(float2*)to = *(const float2*)from;
  if constexpr (bytes == 4) *(float*)to = *(const float*)from;
  if constexpr (bytes == 2) *(ushort*)to = *(const ushort*)from;
  if constexpr (bytes == 1) *(uchar*)to = *(const uchar*)from;
}

// From packed memory, which no call writes: the compiler may move this load, and merge equal ones.
template <int bytes> PRIMITIVE void load_packed(void* to, const void* from) {
  if constexpr (bytes == 16) *(float4*)to = __ldg((const float4*)from);
  if constexpr (bytes == 8) *(float2*)to = __ldg((const float2*)from);
  if constexpr (bytes == 4) *(float*)to = __ldg((const float*)from);
  if constexpr (bytes < 4) copy<bytes>(to, from);
}

// From global memory, or zeros. Written as an `if`, each load would get a branch and a wait.
#define IF_INSIDE(flag, load) "{ .reg .pred p; setp.ne.b32 p, " flag ", 0; @p ld.global" load "; }"
template <int bytes> PRIMITIVE void load_if(void* to, const void* from, int inside) {
  float4 v = {};
  ushort narrow = 0;
  if constexpr (bytes == 16)
    asm volatile(IF_INSIDE("%5", ".v4.f32 {%0, %1, %2, %3}, [%4]")
                 : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w) : "l"(from), "r"(inside));
  if constexpr (bytes == 8)
    asm volatile(IF_INSIDE("%3", ".v2.f32 {%0, %1}, [%2]")
                 : "+f"(v.x), "+f"(v.y) : "l"(from), "r"(inside));
  if constexpr (bytes == 4)
    asm volatile(IF_INSIDE("%2", ".f32 %0, [%1]") : "+f"(v.x) : "l"(from), "r"(inside));
  if constexpr (bytes == 2)
    asm volatile(IF_INSIDE("%2", ".b16 %0, [%1]") : "+h"(narrow) : "l"(from), "r"(inside));
  if constexpr (bytes == 1)
    asm volatile(IF_INSIDE("%2", ".u8 %0, [%1]") : "+h"(narrow) : "l"(from), "r"(inside));
  if constexpr (bytes <= 2) copy<bytes>(to, &narrow); else copy<bytes>(to, &v);
}

// From global to shared memory, in the background. Where `inside` is false it writes zeros.
template <int bytes, bool through_l1>
PRIMITIVE void copy_async(void* to, const void* from, bool inside) {
  if constexpr (through_l1 || bytes < 16)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(shared_address(to)), "l"(from), "n"(bytes), "r"(inside ? bytes : 0));
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(inside ? 16 : 0));
}
PRIMITIVE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> PRIMITIVE void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
}

// Programmatic dependent launch: a kernel may start while the one before it still runs.
PRIMITIVE void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Four 8x8 matrices of 16-bit values. Each lane names one of their 32 rows.
#define LOAD_MATRICES(how) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)))
template <bool transposed> PRIMITIVE void load_matrices(uint* to, const void* row) {
  if constexpr (transposed) LOAD_MATRICES(".trans"); else LOAD_MATRICES("");
}

// A value that the whole warp shares. Knowing that, the compiler computes it once for all lanes.
PRIMITIVE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Describes rows of 128 bytes, swizzled in groups of eight, to wgmma. In a transposed tile, the
// next 64 values of a row lie 64 rows further on.
PRIMITIVE unsigned long long descriptor(const void* tile, int values_on) {
  return (shared_address(tile) >> 4) + values_on / 8 | 512ull << 16 | 64ull << 32 | 1ull << 62;
}
PRIMITIVE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
PRIMITIVE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
PRIMITIVE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> PRIMITIVE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
}
// The compiler may not move a use of this register across the call.
PRIMITIVE void pin(float* sum) { asm volatile("" : "+f"(*sum) :: "memory"); }
// The compiler may neither move this copy nor leave it out.
PRIMITIVE void hand_over(uint* to, uint value) {
  asm volatile("mov.b32 %0, %1;" : "=r"(*to) : "r"(value));
}

// The compiler schedules no instruction across this, which otherwise only counts for profilers.
PRIMITIVE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

// Signals in shared memory. One is given when `count` arrivals, and the copies tied to it, are in.
PRIMITIVE void make_signal(void* signal, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;"
               :: "r"(shared_address(signal)), "r"(count) : "memory");
}
// Of the signals given so far, the last had this parity. At first, that counts as 1.
PRIMITIVE void await_signal(void* signal, int parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; "
               "@!p bra again; }"
               :: "r"(shared_address(signal)), "r"(parity) : "memory");
}
PRIMITIVE void arrive_if(void* signal, int wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }"
               :: "r"(shared_address(signal)), "r"(wanted) : "memory");
}
PRIMITIVE void arrive_after_copies(void* signal) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
               :: "r"(shared_address(signal)) : "memory");
}
// From global to shared memory by the copy engine. It counts as one arrival.
PRIMITIVE void copy_bulk(void* to, const void* from, int bytes, void* signal) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2; "
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1], %2, [%3];"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(signal))
               : "memory");
}
// Four warps give up registers, or take those that others gave up.
template <int count> PRIMITIVE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count));
}
template <int count> PRIMITIVE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count));
}

// The value of the lane whose number differs from this one's in the bits of `mask`.
template <class T> PRIMITIVE T exchange(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

// Two values as float16, the first in the low bits.
PRIMITIVE uint to_pair(float first, float second) {
  uint pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
template <int which> PRIMITIVE float from_pair(uint pair) {
  ushort halves[2];
  float value;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(halves[which]));
  return value;
}
// Two values as bfloat16, saturating. And one rounded to TF32.
PRIMITIVE uint to_coarse_pair(float first, float second) {
  uint pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
PRIMITIVE uint to_tf32(float value) {
  uint bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}
PRIMITIVE void mma_tf32(float* d, const uint* a, const uint* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
""" + "".join(
    rf"""
PRIMITIVE float from_{dtype}(ushort bits) {{
  float value;
  {widen}
  return value;
}}
PRIMITIVE ushort to_{dtype}(float value) {{
  ushort bits;
  asm("cvt.rn.{_PTX_TYPES[dtype]}.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}}
PRIMITIVE void mma_{dtype}(float* d, const uint* a, const uint* b) {{
  asm("mma.sync.aligned.m16n8k16.row.col.f32.{_PTX_TYPES[dtype]}.{_PTX_TYPES[dtype]}.f32 "
      "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}
template <int columns, bool transposed>
__device__ void wgmma_{dtype}(float* d, const void* a, int a_on, const void* b, int b_on);
"""
    for dtype, widen in [
        ("float16", 'asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));'),
        ("bfloat16", "value = __uint_as_float((uint)bits << 16);"),
    ]
)


def wgmma(dtype: str, columns: int, transposed: bool) -> str:
    """The product of 64 rows by `columns`, 16 deep. Its operand list has a length of its own."""
    count, kind = columns // 2, _PTX_TYPES[dtype]
    sums = ", ".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return f"""
template <> __device__ __forceinline__
void wgmma_{dtype}<{columns}, {transposed:d}>(
    float* d, const void* a, int a_on, const void* b, int b_on) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "
               "{{{sums}}}, %{count}, %{count + 1}, 1, 1, 1, {transposed:d}, {transposed:d};"
               : {operands}
               : "l"(descriptor(a, a_on)), "l"(descriptor(b, b_on)));
}}
"""


def wgmma_from_registers(dtype: str, columns: int) -> str:
    """As `wgmma`, 32 bytes deep, with the rows in registers. It `adds`, or starts at zero."""
    count, kind = columns // 2, _PTX_TYPES.get(dtype, dtype)
    depth, options = (8, "1, 1") if dtype == "tf32" else (16, "1, 1, 0")
    sums = ", ".join(f"%{i}" for i in range(count))
    rows = ", ".join(f"%{count + i}" for i in range(4))
    operands = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return f"""
template <int columns>
__device__ void wgmma_held_{dtype}(float* d, const uint* a, const void* b, int b_on, int adds);
template <> __device__ __forceinline__
void wgmma_held_{dtype}<{columns}>(float* d, const uint* a, const void* b, int b_on, int adds) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 5}, 0; "
               "wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind} "
               "{{{sums}}}, {{{rows}}}, %{count + 4}, p, {options}; }}"
               : {operands}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(b, b_on)), "r"(adds));
}}
"""


def table(values: np.ndarray) -> tuple[str, str]:
    """The name and the source of a function that looks these numbers up."""
    kind = "int" if values.dtype.kind == "i" else "float"
    numbers = ", ".join(map(str, values.reshape(-1)))
    name = f"table_{hashlib.sha256(numbers.encode()).hexdigest()[:12]}"
    return name, (
        f"static __device__ const {kind} {name}_values[] = {{{numbers}}};\n"
        f"static __device__ {kind} {name}(int at) {{ return {name}_values[at]; }}\n"
    )
