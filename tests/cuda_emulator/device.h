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
#define ENTRY(name) extern "C" void enter_##name(void** arguments) { enter(name, arguments); }
