// Runs a grid: the fibers, their barriers, and the instructions that involve more than one.
#include <sys/mman.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "device.h"

constexpr size_t kStackBytes = 4 << 20, kSharedBytes = 228 << 10;

// Saves the registers that calls preserve, and goes on from another stack.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(.text
switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret)");

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) uchar shared_memory[kSharedBytes];

namespace {

// Work that is done only when the thread waits for it.
struct Deferred {
  std::deque<std::vector<std::function<void()>>> groups{1};
  void add(std::function<void()> work) { groups.back().push_back(std::move(work)); }
  void commit() { groups.emplace_back(); }
  void finish(size_t pending) {
    for (; groups.size() > pending + 1; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};

struct Thread {
  void* stack;
  bool done;
  long barriers, meetings;  // passed so far: of the block, and of the warp
  struct { const void* row; uint a[4], b[2]; } offers[2];
  Deferred copies, products;
};

// An mbarrier. The copies that are tied to it happen only when a thread waits for it.
struct Signal {
  int count, missing, given;
  std::vector<std::function<void()>> copies;
  void settle() {
    if (missing) return;
    for (auto& copy : copies) copy();
    copies.clear(), missing = count, ++given;
  }
};

std::map<void*, Signal> signals;
std::vector<Thread> threads;
size_t current, shared_bytes;
void *scheduler, (*kernel)(void**), **arguments;
const char* fault;
bool progressed;

void yield() { switch_stack(&threads[current].stack, scheduler); }

void fail(const char* what) {
  fault = what;
  yield();
}

void start() {
  kernel(arguments);
  threads[current].done = progressed = true;
  yield();
}

void wait_for(size_t first, size_t count, long Thread::*passed) {
  long wanted = ++(threads[current].*passed);
  progressed = true;
  for (size_t t = first; t < first + count && t < threads.size(); ++t)
    while (!threads[t].done && threads[t].*passed < wanted) yield();
}

// Offers alternate between two slots, so a lane may make its next before all have read this one.
auto& offer() { return threads[current].offers[threads[current].meetings % 2]; }
auto meet() {
  int slot = threads[current].meetings % 2;
  size_t first = current / 32 * 32;
  wait_for(first, 32, &Thread::meetings);
  return [=](int lane) -> auto& { return threads[first + lane].offers[slot]; };
}

void check(const void* pointer, int bytes) {
  size_t at = (const uchar*)pointer - shared_memory;
  if ((size_t)pointer % bytes) fail("misaligned address");
  if (at < kSharedBytes && at + bytes > shared_bytes) fail("outside the block's shared memory");
}

// An element of a tile in shared memory, as wgmma finds it.
const ushort* swizzled(const void* tile, int row, int k, bool transposed) {
  size_t address = (size_t)tile;
  address += transposed ? row / 64 * 8192 + 128 * k + row % 64 * 2 : 128 * row + 2 * k;
  return (const ushort*)(address ^ (address >> 7 & 7) << 4);
}

double with_bits(double value, uint64_t mask) {
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, value) & mask);
}

// Tensor cores align the exact products and the sum so far to the largest of them, keep 25 bits
// behind its leading one, and cut the total to float32. Nothing is rounded to the nearest.
template <int count, class Product> float truncated_sum(float sum, Product product) {
  double terms[count + 1], largest = 0, exact = 0;
  for (int k = 0; k <= count; ++k) {
    exact += terms[k] = k < count ? product(k) : sum;
    largest = max(largest, __builtin_fabs(terms[k]));
  }
  if (!largest || !__builtin_isfinite(exact)) return exact;
  double unit = with_bits(largest, 0x7FFul << 52) / (1 << 25), per_unit = 1 / unit;
  int64_t units = 0;
  for (double term : terms) units += int64_t(term * per_unit);
  return with_bits(units * unit, ~0ul << 29);
}

// Term k of a word, which holds two values of 16 bits, or one in TF32, whose last bits are ignored.
double term(uint word, int k, float (*widen)(ushort)) {
  return widen ? widen(word >> k % 2 * 16) : k % 2 ? 0 : __uint_as_float(word >> 13 << 13);
}

void run_block() {
  static auto* stacks = (char*)mmap(nullptr, 1024 * kStackBytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  static int sparse = madvise(stacks, 1024 * kStackBytes, MADV_NOHUGEPAGE);
  memset(shared_memory, 0xFF, shared_bytes);  // NaN in every type
  signals.clear();
  for (size_t t = 0; t < threads.size(); ++t) {
    auto** top = (void**)(stacks + (t + 1) * kStackBytes - t % 64 * 64);
    top[-2] = (void*)start;
    threads[t].stack = top - 8;
    threads[t].done = threads[t].barriers = threads[t].meetings = 0;
    for (auto* work : {&threads[t].copies, &threads[t].products})
      work->groups.resize(1), work->groups[0].clear();
  }
  // A warp runs as far as it can before the next has a turn, so warps drift apart.
  for (bool running = true; running && !fault;) {
    bool any = running = false;
    for (size_t first = 0; first < threads.size(); first += 32) do {
      progressed = false;
      for (current = first; current < first + 32 && current < threads.size() && !fault; ++current) {
        if (threads[current].done) continue;
        threadIdx = {uint(current % blockDim.x), uint(current / blockDim.x % blockDim.y),
                     uint(current / blockDim.x / blockDim.y)};
        switch_stack(&scheduler, threads[current].stack);
        running = true;
      }
      any |= progressed;
    } while (progressed && !fault);
    if (running && !any && !fault) fault = "deadlock";
  }
}

}  // namespace

const char* run_grid(void (*entry)(void**), void** given, dim3 grid, dim3 block, size_t shared) {
  kernel = entry, arguments = given, gridDim = grid, blockDim = block, shared_bytes = shared;
  threads.resize(block.x * block.y * block.z);
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x && !fault; ++blockIdx.x) run_block();
  return fault;
}

void __syncthreads() { wait_for(0, threads.size(), &Thread::barriers); }

void checked_copy(void* to, const void* from, int bytes) {
  check(to, bytes), check(from, bytes);
  memcpy(to, from, bytes);
}

void start_copy(void* to, const void* from, int bytes, bool inside) {
  check(to, bytes), check(from, bytes);
  memset(to, 0xFF, bytes);
  threads[current].copies.add([=] { inside ? memcpy(to, from, bytes) : memset(to, 0, bytes); });
}
void commit_copies() { threads[current].copies.commit(); }
void finish_copies(int pending) { threads[current].copies.finish(pending); }

void make_signal(void* signal, int count) { check(signal, 8), signals[signal] = {count, count, 0}; }
void await_signal(void* address, int parity) {
  if (!signals.count(address)) fail("a signal was awaited before it was made");
  for (auto& signal = signals[address]; signal.settle(), signal.given % 2 == parity;) yield();
  progressed = true;
}
void arrive_if(void* address, int wanted) {
  auto& signal = signals[address];
  if (wanted && --signal.missing < 0) fail("too many arrivals at a signal");
  if (signal.copies.empty()) signal.settle();
  progressed = true;
}
void arrive_after_copies(void* signal) {
  auto& started = threads[current].copies.groups.back();
  auto& tied = signals[signal].copies;
  tied.insert(tied.end(), started.begin(), started.end());
  started.clear();
  arrive_if(signal, true);
}
void copy_bulk(void* to, const void* from, int bytes, void* signal) {
  check(to, 16), check(from, 16), check((char*)to + bytes - 16, 16);
  memset(to, 0xFF, bytes);
  signals[signal].copies.push_back([=] { memcpy(to, from, bytes); });
  arrive_if(signal, true);
}

void share_matrices(uint* to, const void* row, bool transposed) {
  check(offer().row = row, 16);
  auto of = meet();
  int lane = current % 32;
  auto at = [&](int m, int y, int x) -> uint {
    return ((const ushort*)of(8 * m + (transposed ? x : y)).row)[transposed ? y : x];
  };
  for (int m = 0; m < 4; ++m)
    to[m] = at(m, lane / 4, lane % 4 * 2) | at(m, lane / 4, lane % 4 * 2 + 1) << 16;
}

uint64_t exchange_bits(uint64_t value, int mask) {
  if (current / 32 * 32 + 32 > threads.size()) fail("a shuffle in part of a warp");
  offer().row = (const void*)value;
  return (uint64_t)meet()(current % 32 ^ mask).row;
}

void warp_product(float* d, const uint* a, const uint* b, float (*widen)(ushort)) {
  memcpy(offer().a, a, 16), memcpy(offer().b, b, 8);
  auto of = meet();
  int lane = current % 32;
  for (int i = 0; i < 4; ++i)
    d[i] = truncated_sum<16>(d[i], [&](int k) {
      uint x = of(lane / 4 * 4 + k % 8 / 2).a[i / 2 + k / 8 * 2];
      uint w = of((lane % 4 * 2 + i % 2) * 4 + k % 8 / 2).b[k / 8];
      return term(x, k, widen) * term(w, k, widen);
    });
}

void start_product(float* d, const void* a, const void* b, int columns, bool transposed,
                   float (*widen)(ushort)) {
  int warp = current / 32 % 4, lane = current % 32;
  threads[current].products.add([=] {
    for (int i = 0; i < columns / 2; ++i)
      d[i] = truncated_sum<16>(d[i], [&](int k) {
        return (double)widen(*swizzled(a, 16 * warp + i % 4 / 2 * 8 + lane / 4, k, transposed)) *
               widen(*swizzled(b, i / 4 * 8 + lane % 4 * 2 + i % 2, k, transposed));
      });
  });
}

void start_register_product(float* d, const uint* a, const void* b, int columns, bool adds,
                            float (*widen)(ushort)) {
  memcpy(offer().a, a, 16);
  auto of = meet();
  int lane = current % 32;
  std::array<double, 32> rows;
  for (int i = 0; i < 32; ++i) {
    int k = i % 16;
    rows[i] = term(of(lane / 4 * 4 + k % 8 / 2).a[i / 16 + k / 8 * 2], k, widen);
  }
  threads[current].products.add([=] {
    for (int j = 0; j < columns / 4; ++j) {
      double column[16];
      int own = j / 2 * 8 + lane % 4 * 2 + j % 2;
      for (int k = 0; k < 16; ++k)
        column[k] = term(*(const uint*)swizzled(b, own, k & ~1, false), k, widen);
      for (int row = 0; row < 2; ++row) {
        float& sum = d[j / 2 * 4 + 2 * row + j % 2];
        sum = truncated_sum<16>(adds ? sum : 0, [&](int k) { return rows[16 * row + k] * column[k]; });
      }
    }
  });
}
void commit_products() { threads[current].products.commit(); }
void finish_products(int pending) { threads[current].products.finish(pending); }

float from_float16(ushort bits) {
  static const auto values = [] {
    std::array<float, 1 << 16> all;
    for (uint i = 0; i < all.size(); ++i) all[i] = __builtin_bit_cast(_Float16, ushort(i));
    return all;
  }();
  return values[bits];
}
ushort to_float16(float value) { return __builtin_bit_cast(ushort, (_Float16)value); }
float from_bfloat16(ushort bits) { return __builtin_bit_cast(float, (uint)bits << 16); }
ushort to_bfloat16(float value) {
  uint bits = __builtin_bit_cast(uint, value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
