// CUDA C on the CPU. Each thread of a block is a fiber, which runs until it must wait for others.
// The stand-ins for ptx.py's primitives are as late and as destructive as a GPU may be, so that a
// missing wait or barrier gives a wrong answer.
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
typedef __INT64_TYPE__ int64_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __SIZE_TYPE__ size_t;

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // dynamic shared memory is rewritten to `shared_memory`
#define fmaf __builtin_fmaf
#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_NAN __builtin_nan("")

struct dim3 { uint x, y, z; };

extern "C" {
#define MATHS(name) float name##f(float) noexcept; double name(double) noexcept;
MATHS(exp) MATHS(erfc) MATHS(erf) MATHS(sqrt) MATHS(floor) MATHS(ceil) MATHS(fabs) MATHS(log)
MATHS(exp2) MATHS(tanh) MATHS(round) MATHS(nearbyint) MATHS(trunc)
MATHS(expm1) MATHS(log1p) MATHS(sin) MATHS(cos)
float powf(float, float) noexcept; double pow(double, double) noexcept;

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern uchar shared_memory[];
void __syncthreads();
void checked_copy(void* to, const void* from, int bytes);
void start_copy(void* to, const void* from, int bytes, bool inside);
void commit_copies();
void finish_copies(int pending);
void share_matrices(uint* to, const void* row, bool transposed);
void warp_product(float* d, const uint* a, const uint* b, float (*widen)(ushort));
void start_product(float* d, const void* a, const void* b, int columns, bool transposed,
                   float (*widen)(ushort));
void start_register_product(float* d, const uint* a, const void* b, int columns, bool adds,
                            float (*widen)(ushort));  // TF32 has none
void make_signal(void* signal, int count), await_signal(void* signal, int parity);
void arrive_if(void* signal, int wanted), arrive_after_copies(void* signal);
void copy_bulk(void* to, const void* from, int bytes, void* signal);
uint64_t exchange_bits(uint64_t value, int mask);
void commit_products();
void finish_products(int pending);
float from_float16(ushort), from_bfloat16(ushort);
ushort to_float16(float), to_bfloat16(float);
}

// For scheduled kernels, which only convert their 16-bit values.
template <float (*widen)(ushort), ushort (*narrow)(float)> struct Narrow {
  ushort bits;
  Narrow() = default;
  Narrow(float value) : bits(narrow(value)) {}
  operator float() const { return widen(bits); }
};
typedef Narrow<from_float16, to_float16> half;
typedef Narrow<from_bfloat16, to_bfloat16> nv_bfloat16;
#define __float2half_rn half
#define __float2bfloat16_rn nv_bfloat16

template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return a < b || a != a ? b : a; }

template <int bytes> void copy(void* to, const void* from) { checked_copy(to, from, bytes); }
template <int bytes> void load_packed(void* to, const void* from) { copy<bytes>(to, from); }
template <int bytes> void load_if(void* to, const void* from, bool inside) {
  alignas(16) static const char zeros[16] = {};
  checked_copy(to, inside ? from : zeros, bytes);
}
template <int bytes, bool> void copy_async(void* to, const void* from, bool inside) {
  start_copy(to, from, bytes, inside);
}
template <int pending> void await_copies() { finish_copies(pending); }
template <int pending> void await_products() { finish_products(pending); }
template <bool transposed> void load_matrices(uint* to, const void* row) {
  share_matrices(to, row, transposed);
}
inline void await_previous() {}
inline int uniform(int value) { return value; }
inline void publish_shared() {}
inline void begin_products() {}
inline void pin(float*) {}
inline void keep_order() {}
template <int> void shrink_registers() {}
template <int> void grow_registers() {}
inline void hand_over(uint* to, uint value) { *to = value; }
inline uint __float_as_uint(float value) { return __builtin_bit_cast(uint, value); }
inline float __uint_as_float(uint bits) { return __builtin_bit_cast(float, bits); }

inline uint to_pair(float first, float second) { return to_float16(first) | to_float16(second) << 16; }
template <int which> float from_pair(uint pair) { return from_float16(pair >> 16 * which); }
inline uint to_coarse_pair(float first, float second) {
  auto narrow = [](float value) -> uint {
    ushort bits = to_bfloat16(value);
    return (bits & 0x7FFF) == 0x7F80 ? bits - 1 : bits;
  };
  return narrow(first) | narrow(second) << 16;
}
inline uint to_tf32(float value) {
  uint bits = __float_as_uint(value);
  return value != value ? 0x7FFFE000 : (bits + 0x1000) >> 13 << 13;
}
#define FROM_REGISTERS(type, widen)                                                      \
  template <int columns>                                                                 \
  void wgmma_held_##type(float* d, const uint* a, const float* b, int b_on, int adds) {  \
    start_register_product(d, a, (const ushort*)b + b_on, columns, adds, widen);         \
  }
FROM_REGISTERS(float16, from_float16)
FROM_REGISTERS(bfloat16, from_bfloat16)
FROM_REGISTERS(tf32, nullptr)
inline void mma_tf32(float* d, const uint* a, const uint* b) { warp_product(d, a, b, nullptr); }

template <class T> T exchange(T value, int mask) {
  union { T value; uint64_t bits; } both = {value};
  both.bits = exchange_bits(both.bits, mask);
  return both.value;
}
inline int atomicAdd(int* counter, int more) { return (*counter += more) - more; }

#define TENSOR_CORES(type)                                                               \
  inline void mma_##type(float* d, const uint* a, const uint* b) {                       \
    warp_product(d, a, b, from_##type);                                                  \
  }                                                                                      \
  template <int columns, bool transposed>                                                \
  void wgmma_##type(float* d, const ushort* a, int a_on, const ushort* b, int b_on) {    \
    start_product(d, a + a_on, b + b_on, columns, transposed, from_##type);              \
  }
TENSOR_CORES(float16)
TENSOR_CORES(bfloat16)

// Calls a kernel with the driver's array of pointers to its arguments.
template <size_t... at> struct Places {};
template <class... Types, size_t... at>
void unpack(void (*kernel)(Types...), void** arguments, Places<at...>) {
  kernel(*(Types*)arguments[at]...);
}
template <class... Types> void enter(void (*kernel)(Types...), void** arguments) {
  unpack(kernel, arguments, Places<__integer_pack(sizeof...(Types))...>{});
}
template <class... Types> constexpr int count_arguments(void (*)(Types...)) { return sizeof...(Types); }
#define ENTRY(name)                                                       \
  extern "C" void enter_##name(void** arguments) { enter(name, arguments); } \
  extern "C" const int arguments_of_##name = count_arguments(name);
