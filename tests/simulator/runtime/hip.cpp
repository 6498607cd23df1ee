// A test double of libamdhip64: the entry points that anymamba and its tests call.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "gpu.h"

using namespace am::sim;

namespace {

// The fields of the original hipDeviceProp_t that are filled in, by offset.
constexpr size_t kPropertiesBytes = 792;
constexpr size_t kName = 0, kSharedPerBlock = 264, kWarpSize = 276, kComputeUnits = 336;
constexpr size_t kArchName = 396;

constexpr int kHostToDevice = 1, kDeviceToHost = 2;
constexpr unsigned kNonBlocking = 1;

thread_local int current_ordinal;
thread_local Status last_error;

const Device* device_at(int ordinal) {
  return size_t(ordinal) < devices(true).size() ? devices(true)[ordinal] : nullptr;
}

// HIP keeps an error until hipGetLastError takes it, and torch would take it for its own.
Status kept(Status status) {
  if (status != kSuccess) last_error = status;
  return status;
}

Status no_such_device() { return kept(refuse(kInvalidDevice, "hipErrorInvalidDevice")); }

template <class T>
void put(char* properties, size_t offset, T value) {
  std::memcpy(properties + offset, &value, sizeof value);
}

}  // namespace

extern "C" {

Status hipInit(unsigned) {
  return devices(true).empty() ? kept(refuse(kNoDevice, "hipErrorNoDevice")) : kSuccess;
}

Status hipRuntimeGetVersion(int* version) {
  const char* chosen = std::getenv("AM_SIM_HIP_VERSION");
  *version = chosen ? std::atoi(chosen) : 60342134;  // 6.3
  return kSuccess;
}

Status hipGetLastError() { return std::exchange(last_error, kSuccess); }
const char* hipGetErrorName(int status) { return describe(status); }

Status hipGetDeviceCount(int* count) {
  *count = int(devices(true).size());
  return hipInit(0);
}

Status hipGetDevice(int* ordinal) {
  *ordinal = current_ordinal;
  return kSuccess;
}

Status hipSetDevice(int ordinal) {
  if (!device_at(ordinal)) return no_such_device();
  current_ordinal = ordinal;
  return kSuccess;
}

Status hipGetDeviceProperties(char* properties, int ordinal) {
  const Device* device = device_at(ordinal);
  if (!device) return no_such_device();
  const char* target = device->target.c_str();
  std::memset(properties, 0, kPropertiesBytes);
  std::snprintf(properties + kName, 256, "Simulated %s", target);
  const bool has_modes = device->target.compare(0, 4, "gfx9") == 0;
  std::snprintf(properties + kArchName, 256, "%s%s", target, has_modes ? ":sramecc+:xnack-" : "");
  put(properties, kSharedPerBlock, size_t(device->shared_at_most));
  put(properties, kWarpSize, device->wave);
  put(properties, kComputeUnits, device->compute_units);
  return kSuccess;
}

Status hipMalloc(void** address, size_t bytes) { return kept(allocate(address, bytes)); }
Status hipFree(void* address) { return kept(release(address)); }

Status hipMemcpy(void* to, const void* from, size_t bytes, int kind) {
  if (kind != kHostToDevice && kind != kDeviceToHost) {
    return kept(refuse(kInvalidValue, "only copies between host and device are simulated"));
  }
  return kept(copy(to, from, bytes, kind == kHostToDevice));
}

Status hipModuleLoadData(Module** module, const void* image) {
  return kept(load_module(module, image, device_at(current_ordinal)));
}

Status hipModuleGetFunction(Function** function, Module* module, const char* name) {
  return kept(find_function(function, module, name));
}

Status hipModuleLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y,
                             unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared, Stream* stream, void** arguments, void**) {
  return kept(launch(function, device_at(current_ordinal), {grid_x, grid_y, grid_z},
                     {block_x, block_y, block_z}, shared, stream, arguments));
}

Status hipStreamCreateWithFlags(Stream** stream, unsigned flags) {
  return create_stream(stream, !(flags & kNonBlocking));
}

Status hipStreamDestroy(Stream* stream) { return kept(destroy_stream(stream)); }
Status hipStreamSynchronize(Stream* stream) { return kept(synchronize(stream)); }

Status hipThreadExchangeStreamCaptureMode(int* mode) { return exchange_capture_mode(mode); }
Status hipStreamBeginCapture(Stream* stream, int mode) { return kept(begin_capture(stream, mode)); }
Status hipStreamEndCapture(Stream* stream, Graph** graph) { return kept(end_capture(stream, graph)); }
Status hipGraphLaunch(const Graph* graph, Stream* stream) { return kept(submit(stream, *graph)); }

Status hipStreamIsCapturing(const Stream* stream, int* status) {
  *status = is_capturing(stream);
  return kSuccess;
}

Status hipGraphGetNodes(const Graph* graph, void** nodes, size_t* count) {
  *count = graph->size();
  return nodes ? kept(refuse(kInvalidValue, "nodes can only be counted")) : kSuccess;
}

Status hipGraphInstantiate(Graph** executable, const Graph* graph, void*, char*, size_t) {
  *executable = new Graph(*graph);
  return kSuccess;
}

Status hipGraphDestroy(Graph* graph) {
  delete graph;
  return kSuccess;
}

Status hipGraphExecDestroy(Graph* graph) { return hipGraphDestroy(graph); }

}  // extern "C"
