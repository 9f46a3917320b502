// Stands in for libcuda.so.1 and libcudart.so.13, as far as TVM and tunecli use them.
// A "cubin" is the path of a library that g++ built from the kernels.
#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "device.h"

const char* run_grid(void (*entry)(void**), void** arguments, dim3 grid, dim3 block, size_t shared);

namespace {
constexpr int kInvalid = 1, kOutOfMemory = 2, kNotReady = 600, kLaunchFailed = 719;
constexpr int kCaptureSpoilt = 901;
constexpr size_t kPage = 4096, kMostShared = 227 << 10;
const char* fault;  // as on a GPU, it makes every later call fail
std::map<void*, std::pair<void*, size_t>> mappings;
std::map<void*, size_t> shared_limits;
thread_local int selected;  // of EMULATOR_GPUS devices, which share one memory
int status() { return fault ? kLaunchFailed : 0; }

template <class T> int fill(T* to, T value, size_t count) {
  while (count--) *to++ = value;
  return status();
}

struct Launch { dim3 grid, block; uint shared_bytes; void* stream; };

// A graph holds the launches that were made on the capturing stream. Their arguments are pointers.
struct Node { Launch launch; void (*function)(void**); std::vector<void*> values; };
using Graph = std::vector<Node>;
std::map<void*, Graph*> captures;
std::map<void*, int> argument_counts;
// A capture in the global mode, which is torch's, is spoilt by calls that wait for the GPU.
bool strict_capture, spoilt;
int waited() { return spoilt |= strict_capture, status(); }
}  // namespace

extern "C" {
int cuInit(int) { return 0; }
// cuda-bindings finds each function through this one.
int cuGetProcAddress_v2(const char* name, void** function) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(self, (std::string(name) + "_v2").c_str()) ?: dlsym(self, name);
  return 0;
}
int cuDeviceGetCount(int* count) { return *count = atoi(getenv("EMULATOR_GPUS") ?: "1"), 0; }
int cuDeviceGetUuid(char* uuid, int) { return strncpy(uuid, getenv("EMULATOR_UUID") ?: "", 16), 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Emulated GPU"), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  std::map<int, int> facts{{13, 1000000}, {16, 4},  {36, 1000000}, {37, 64},
                           {38, 1 << 20}, {75, 9}, {97, kMostShared}};
  return *value = facts[attribute], 0;
}
const char* cudaGetErrorString(int code) {
  return fault ? fault : code == kOutOfMemory ? "out of memory" : "invalid value";
}
const char* cudaGetErrorName(int code) { return cudaGetErrorString(code); }
int cuGetErrorName(int code, const char** name) { return *name = cudaGetErrorString(code), 0; }
int cuGetErrorString(int code, const char** name) { return cuGetErrorName(code, name); }

// An allocation starts as NaN, and ends at a page that may not be touched.
int cudaMalloc(void** pointer, size_t bytes) {
  size_t used = (bytes + 15) / 16 * 16, pages = (used + kPage - 1) / kPage * kPage;
  waited();
  if (bytes > 1ul << 30) return kOutOfMemory;
  auto* start = (char*)mmap(nullptr, pages + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start + kPage, pages, PROT_READ | PROT_WRITE);
  memset(start + kPage, 0xFF, pages);
  mappings[*pointer = start + kPage + pages - used] = {start, pages + 2 * kPage};
  return 0;
}
int cudaFree(void* pointer) {
  return waited(), munmap(mappings[pointer].first, mappings[pointer].second);
}
int cudaMemcpyAsync(void* to, const void* from, size_t bytes) {
  return memcpy(to, from, bytes), status();
}
int cuMemsetD8_v2(uchar* to, uint value, size_t count) { return fill<uchar>(to, value, count); }
int cuMemsetD16_v2(ushort* to, uint value, size_t count) { return fill<ushort>(to, value, count); }
int cuMemsetD32_v2(uint* to, uint value, size_t count) { return fill(to, value, count); }

int cuModuleLoadData(void** module, const char* path) {
  return (*module = dlopen(path, RTLD_NOW)) ? 0 : kInvalid;
}
int cuModuleGetFunction(void** function, void* module, const char* name) {
  if (!(*function = dlsym(module, ("enter_" + std::string(name)).c_str()))) return kInvalid;
  argument_counts[*function] = *(int*)dlsym(module, ("arguments_of_" + std::string(name)).c_str());
  return 0;
}
int cuFuncSetAttribute(void* function, int attribute, int value) {
  if (attribute == 8) shared_limits[function] = value;
  return size_t(value) > kMostShared ? kInvalid : 0;
}
int cuLaunchKernelEx(const Launch* l, void (*function)(void**), void** arguments) {
  size_t limit = max<size_t>(48 << 10, shared_limits[(void*)function]);
  if (l->block.x * l->block.y * l->block.z > 1024 || l->shared_bytes > limit) return kInvalid;
  if (captures.count(l->stream)) {
    auto& values = captures[l->stream]->emplace_back(Node{*l, function}).values;
    for (int i = 0; i < argument_counts[(void*)function]; ++i) values.push_back(*(void**)arguments[i]);
  } else if (!fault) {
    fault = run_grid(function, arguments, l->grid, l->block, l->shared_bytes);
  }
  return 0;
}

int cuStreamCreate(void** stream) { return *stream = new char, 0; }
int cuStreamBeginCapture(void* stream, int mode) {
  return strict_capture = mode == 0, spoilt = false, captures[stream] = new Graph, 0;
}
int cuStreamEndCapture(void* stream, Graph** graph) {
  *graph = captures[stream], captures.erase(stream), strict_capture = false;
  return spoilt ? kCaptureSpoilt : 0;
}
int cuGraphInstantiateWithFlags(Graph** instance, Graph* graph) { return *instance = graph, 0; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphLaunch(Graph* graph) {
  for (auto& node : *graph) {
    std::vector<void*> arguments;
    for (auto& value : node.values) arguments.push_back(&value);
    cuLaunchKernelEx(&node.launch, node.function, arguments.data());
  }
  return status();
}

int cuEventCreate(double** event) { return *event = new double, 0; }
int cuEventRecord(double* event) {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  return *event = std::chrono::duration<double, std::milli>(now).count(), status();
}
int cuEventElapsedTime(float* ms, double* start, double* stop) { return *ms = *stop - *start, 0; }
int cuEventQuery() { return kNotReady; }

int cudaGetDevice(int* device) { return *device = selected, 0; }
int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }
int cudaSetDevice(int device) { return selected = device, 0; }
#define RETURNS(value, name) int name() { return value; }
RETURNS(waited(), cuCtxSynchronize) RETURNS(status(), cuEventSynchronize)
RETURNS(waited(), cudaStreamSynchronize) RETURNS(0, cudaPeekAtLastError)
RETURNS(0, cuModuleUnload) RETURNS(0, cuLaunchHostFunc)
RETURNS(0, cudaGetLastError) RETURNS(0, cudaMemGetInfo)
RETURNS(0, cuMemHostRegister_v2) RETURNS(0, cuMemHostUnregister)

RETURNS(0, cuGraphDestroy)  // the instance is the same object

// TVM's library links to these, and nothing here calls them.
#define UNUSED(name) RETURNS(kInvalid, name)
UNUSED(cuTensorMapEncodeTiled) UNUSED(cudaDeviceGetAttribute) UNUSED(cudaEventCreate)
UNUSED(cudaEventDestroy) UNUSED(cudaEventElapsedTime) UNUSED(cudaEventRecord)
UNUSED(cudaEventSynchronize) UNUSED(cudaFreeHost) UNUSED(cudaGetDeviceCount)
UNUSED(cudaGetDeviceProperties) UNUSED(cudaGraphDestroy)
UNUSED(cudaGraphExecDestroy) UNUSED(cudaGraphInstantiate) UNUSED(cudaGraphLaunch)
UNUSED(cudaMallocHost) UNUSED(cudaMemcpyPeerAsync)
UNUSED(cudaStreamBeginCapture) UNUSED(cudaStreamCreate) UNUSED(cudaStreamCreateWithFlags)
UNUSED(cudaStreamDestroy) UNUSED(cudaStreamEndCapture) UNUSED(cudaStreamWaitEvent)
}
