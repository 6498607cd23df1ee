// Simulated GPUs, in terms that both vendors' runtimes share: devices, memory, streams, graphs.
// hip.cpp and cuda.cpp give this the vendors' names.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "../device/workgroup.h"
#include "module.h"

namespace am::sim {

// HIP and the CUDA driver agree on these numbers.
enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailure = 719,
  kCaptureUnsupported = 900,
};

// Records the reason, which `describe` then gives as the error's name.
Status refuse(Status status, const std::string& reason);
const char* describe(int status);

struct Device {
  std::string target;
  unsigned processor;  // As in the flags of an ELF.
  int wave;
  int compute_units;
  unsigned shared_by_default, shared_at_most;

  bool is_amd() const { return target.compare(0, 3, "gfx") == 0; }
};

const std::vector<const Device*>& devices(bool amd);

Status allocate(void** address, size_t bytes);
Status release(void* address);
// Both wait for the blocking streams first, as work on the null stream does.
Status copy(void* to, const void* from, size_t bytes, bool to_device);

using Graph = std::vector<std::function<Status()>>;

// Work on the null stream runs at once. On any other it runs as late as it may, when the stream
// is waited for, so that work sent to the wrong stream gives a wrong result.
struct Stream;
Status create_stream(Stream** stream, bool blocking);
Status destroy_stream(Stream* stream);
Status synchronize(Stream* stream);
Status submit(Stream* stream, const Graph& work);

// While any stream captures, a thread may allocate, copy or load code only in relaxed mode.
constexpr int kRelaxedCapture = 2;
Status begin_capture(Stream* stream, int mode);
Status end_capture(Stream* stream, Graph** graph);
bool is_capturing(const Stream* stream);
Status exchange_capture_mode(int* mode);

Status load_module(Module** module, const void* image, const Device* device);
Status find_function(Function** function, Module* module, const char* name);

struct Shape {
  unsigned x, y, z;
};

Status launch(const Function* function, const Device* current, Shape grid, Shape block,
              unsigned shared, Stream* stream, void** arguments);

}  // namespace am::sim
