// A test double of libcuda: the entry points that anymamba calls. A context is its device.

#include <cstdio>

#include "gpu.h"

using namespace am::sim;

namespace {

enum Attribute {
  kMultiprocessors = 16,
  kMajor = 75,
  kMinor = 76,
  kSharedPerMultiprocessor = 81,
  kSharedPerBlockOptIn = 97,
};
constexpr int kStaticShared = 1, kMaxDynamicShared = 8;  // A function's attributes.
constexpr unsigned kReservedSharedPerBlock = 1024;

// The start of CUlaunchConfig.
struct LaunchConfig {
  Shape grid, block;
  unsigned shared;
  Stream* stream;
};

thread_local const Device* current;

const Device* device_at(int ordinal) {
  return size_t(ordinal) < devices(false).size() ? devices(false)[ordinal] : nullptr;
}

Status no_context() { return refuse(kInvalidDevice, "no context is current"); }

}  // namespace

extern "C" {

Status cuInit(unsigned) {
  return devices(false).empty() ? refuse(kNoDevice, "CUDA_ERROR_NO_DEVICE") : kSuccess;
}

Status cuDriverGetVersion(int* version) {
  *version = 12090;
  return kSuccess;
}

Status cuGetErrorName(int status, const char** name) {
  *name = describe(status);
  return kSuccess;
}

Status cuDeviceGetCount(int* count) {
  *count = int(devices(false).size());
  return kSuccess;
}

Status cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return device_at(ordinal) ? kSuccess : refuse(kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE");
}

Status cuDeviceGetName(char* name, int size, int ordinal) {
  std::snprintf(name, size, "Simulated %s", device_at(ordinal)->target.c_str());
  return kSuccess;
}

Status cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
  const Device& device = *device_at(ordinal);
  switch (attribute) {
    case kMultiprocessors: *value = device.compute_units; break;
    case kMajor: *value = device.processor / 10; break;
    case kMinor: *value = device.processor % 10; break;
    case kSharedPerMultiprocessor: *value = device.shared_at_most + kReservedSharedPerBlock; break;
    case kSharedPerBlockOptIn: *value = device.shared_at_most; break;
    default: return refuse(kInvalidValue, "that attribute is not simulated");
  }
  return kSuccess;
}

Status cuDevicePrimaryCtxRetain(const Device** context, int ordinal) {
  *context = device_at(ordinal);
  return kSuccess;
}

Status cuCtxGetCurrent(const Device** context) {
  *context = current;
  return kSuccess;
}

Status cuCtxSetCurrent(const Device* context) {
  current = context;
  return kSuccess;
}

Status cuMemAlloc_v2(void** address, size_t bytes) {
  if (bytes == 0) return refuse(kInvalidValue, "CUDA cannot allocate nothing");
  return current ? allocate(address, bytes) : no_context();
}

Status cuMemFree_v2(void* address) { return release(address); }

Status cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) {
  return current ? copy(to, from, bytes, true) : no_context();
}

Status cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) {
  return current ? copy(to, from, bytes, false) : no_context();
}

Status cuModuleLoadData(Module** module, const void* image) {
  return load_module(module, image, current);
}

Status cuModuleGetFunction(Function** function, Module* module, const char* name) {
  return find_function(function, module, name);
}

Status cuFuncGetAttribute(int* value, int attribute, const Function* function) {
  *value = function->static_shared;
  return attribute == kStaticShared ? kSuccess : refuse(kInvalidValue, "not simulated");
}

Status cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (attribute != kMaxDynamicShared || unsigned(value) > function->device->shared_at_most) {
    return refuse(kInvalidValue, "more shared memory than the device has");
  }
  function->dynamic_shared_limit = value;
  return kSuccess;
}

Status cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void** arguments,
                        void**) {
  return launch(function, current, config->grid, config->block, config->shared, config->stream,
                arguments);
}

Status cuStreamSynchronize(Stream* stream) { return current ? synchronize(stream) : no_context(); }
Status cuThreadExchangeStreamCaptureMode(int* mode) { return exchange_capture_mode(mode); }

}  // extern "C"
