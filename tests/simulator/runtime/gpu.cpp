#include "gpu.h"

#include <cstdint>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "grid.h"
#include "memory.h"

namespace am::sim {

struct Stream {
  bool blocking;
  Graph pending;
  Graph* capture = nullptr;
  int capture_mode = 0;
};

// Gives the host build of a kernel, or null. The Python side compiles it on first use.
using Resolver = const Kernel* (*)(const char* target, const char* name);

namespace {

using Lock = std::lock_guard<std::recursive_mutex>;

std::recursive_mutex mutex;
std::vector<const Device*> amd_devices, nvidia_devices;
std::map<const unsigned char*, GuardedBuffer, std::greater<>> allocations;  // By address.
std::set<Stream*> streams;
Resolver resolver;
Status planned_failure;
thread_local int capture_mode;
thread_local std::pair<int, std::string> last_refusal;

bool fails_as_planned(Status status) {
  return planned_failure == status && std::exchange(planned_failure, kSuccess);
}

Status run(const Graph& work) {
  for (const auto& step : work) {
    if (const Status status = step()) return status;
  }
  return kSuccess;
}

Status check_not_capturing(const std::string& action) {
  for (const Stream* stream : streams) {
    const bool forbids = stream->capture && stream->capture_mode != kRelaxedCapture;
    if (forbids && capture_mode != kRelaxedCapture) {
      return refuse(kCaptureUnsupported, action + " while a stream is capturing");
    }
  }
  return kSuccess;
}

Status check_stream(Stream* stream) {
  return streams.count(stream) ? kSuccess : refuse(kInvalidHandle, "no such stream");
}

Status prepare_transfer(const void* address, size_t bytes) {
  const auto* start = static_cast<const unsigned char*>(address);
  const auto home = allocations.lower_bound(start);
  const bool inside =
      home != allocations.end() && start + bytes <= home->first + home->second.size();
  if (bytes > 0 && !inside) return refuse(kInvalidValue, "the range is not in one allocation");
  if (const Status status = check_not_capturing("a blocking transfer")) return status;
  return synchronize(nullptr);
}

Status check_launch(const Function& function, Shape grid, Shape block, unsigned shared) {
  const Device& device = *function.device;
  const auto invalid = [&](const char* why) {
    return refuse(kInvalidValue, function.name + ": " + why);
  };
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1) return invalid("not 1-D");
  if (grid.x == 0 || grid.x > INT32_MAX) return invalid("the grid is empty or too large");
  if (device.is_amd() && uint64_t(grid.x) * block.x > UINT32_MAX) {
    return invalid("HIP counts a grid's threads in 32 bits");
  }
  if (uint64_t(shared) + function.static_shared > function.dynamic_shared_limit) {
    return invalid("too much shared memory");
  }
  return kSuccess;
}

}  // namespace

Status refuse(Status status, const std::string& reason) {
  last_refusal = {status, reason};
  return status;
}

const char* describe(int status) {
  if (status == kSuccess) return "success";
  return status == last_refusal.first ? last_refusal.second.c_str() : "a simulated error";
}

const std::vector<const Device*>& devices(bool amd) { return amd ? amd_devices : nvidia_devices; }

Status allocate(void** address, size_t bytes) {
  const Lock lock(mutex);
  if (const Status status = check_not_capturing("allocating")) return status;
  *address = nullptr;
  if (fails_as_planned(kOutOfMemory)) return refuse(kOutOfMemory, "out of memory");
  if (bytes == 0) return kSuccess;
  decltype(allocations) fresh;
  fresh.try_emplace(nullptr, bytes, 256);
  auto node = fresh.extract(fresh.begin());
  if (!node.mapped().data()) return refuse(kOutOfMemory, "out of memory");
  node.key() = node.mapped().data();
  *address = node.mapped().data();
  allocations.insert(std::move(node));
  return kSuccess;
}

Status release(void* address) {
  const Lock lock(mutex);
  if (!address) return kSuccess;
  const auto found = allocations.find(static_cast<unsigned char*>(address));
  if (found == allocations.end()) return refuse(kInvalidValue, "not an allocation");
  Status status = kSuccess;  // Freeing waits for the whole device.
  for (Stream* stream : streams) {
    if (!stream->capture && status == kSuccess) status = synchronize(stream);
  }
  allocations.erase(found);
  return status;
}

Status copy(void* to, const void* from, size_t bytes, bool to_device) {
  const Lock lock(mutex);
  if (const Status status = prepare_transfer(to_device ? to : from, bytes)) return status;
  std::memcpy(to, from, bytes);
  return kSuccess;
}

Status create_stream(Stream** stream, bool blocking) {
  const Lock lock(mutex);
  streams.insert(*stream = new Stream{blocking, {}});
  return kSuccess;
}

Status destroy_stream(Stream* stream) {
  const Lock lock(mutex);
  if (const Status status = check_stream(stream)) return status;
  const Status status = run(stream->pending);
  streams.erase(stream);
  delete stream->capture;
  delete stream;
  return status;
}

Status synchronize(Stream* stream) {
  const Lock lock(mutex);
  if (!stream) {
    for (Stream* other : streams) {
      if (!other->blocking) continue;
      if (const Status status = synchronize(other)) return status;
    }
    return kSuccess;
  }
  if (const Status status = check_stream(stream)) return status;
  if (stream->capture) return refuse(kCaptureUnsupported, "waiting for a capturing stream");
  return run(std::exchange(stream->pending, {}));
}

Status submit(Stream* stream, const Graph& work) {
  const Lock lock(mutex);
  if (const Status status = stream ? check_stream(stream) : synchronize(nullptr)) return status;
  if (!stream) return run(work);
  Graph& queue = stream->capture ? *stream->capture : stream->pending;
  queue.insert(queue.end(), work.begin(), work.end());
  return kSuccess;
}

Status begin_capture(Stream* stream, int mode) {
  const Lock lock(mutex);
  if (const Status status = check_stream(stream)) return status;
  if (stream->capture) return refuse(kInvalidValue, "the stream is already capturing");
  stream->capture = new Graph;
  stream->capture_mode = mode;
  return kSuccess;
}

Status end_capture(Stream* stream, Graph** graph) {
  const Lock lock(mutex);
  if (const Status status = check_stream(stream)) return status;
  if (!stream->capture) return refuse(kInvalidValue, "the stream is not capturing");
  *graph = std::exchange(stream->capture, nullptr);
  return kSuccess;
}

bool is_capturing(const Stream* stream) { return stream && stream->capture; }

Status exchange_capture_mode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

Status load_module(Module** module, const void* image, const Device* device) {
  const Lock lock(mutex);
  if (!device) return refuse(kInvalidDevice, "no device is current");
  if (const Status status = check_not_capturing("loading a module")) return status;
  Module loaded(image, *device);
  if (!loaded.fits_device()) return refuse(kNoBinaryForGpu, "not code for " + device->target);
  *module = new Module(std::move(loaded));
  return kSuccess;
}

Status find_function(Function** function, Module* module, const char* name) {
  const Lock lock(mutex);
  *function = module->find(name);
  return *function ? kSuccess : refuse(kNotFound, std::string("the object has no ") + name);
}

Status launch(const Function* function, const Device* current, Shape grid, Shape block,
              unsigned shared, Stream* stream, void** arguments) {
  if (!function || !arguments) return refuse(kInvalidValue, "no function, or no arguments");
  const std::string& name = function->name;
  if (function->device != current) return refuse(kInvalidHandle, name + " is another device's");
  if (const Status status = check_launch(*function, grid, block, shared)) return status;
  if (fails_as_planned(kLaunchFailure)) return refuse(kLaunchFailure, "a planned failure");

  // Outside the lock: the resolver waits for Python's, which a thread that wants ours may hold.
  const Kernel* kernel = resolver(current->target.c_str(), name.c_str());
  if (!kernel) return refuse(kLaunchFailure, name + " has no host build; see stderr");
  const size_t bytes = kernel->argument_bytes;
  if (function->argument_bytes != 0 && function->argument_bytes != bytes) {
    return refuse(kInvalidValue, name + ": the code object takes an argument of another size");
  }
  const auto* first = static_cast<const unsigned char*>(arguments[0]);
  const auto step = [=, argument = std::vector<unsigned char>(first, first + bytes)] {
    const char* failure = am_sim_run_grid(kernel, argument.data(), grid.x, block.x, shared);
    return failure ? refuse(kLaunchFailure, name + ": " + failure) : kSuccess;
  };
  return submit(stream, {step});
}

extern "C" void* am_sim_allocate(unsigned bytes) {
  void* address = nullptr;
  allocate(&address, bytes);
  return address;
}

extern "C" int am_sim_count_allocations() { return int(allocations.size()); }

// Fails the next allocation or the next launch, whichever `status` belongs to.
extern "C" void am_sim_fail_once(Status status) { planned_failure = status; }

extern "C" void am_sim_set_resolver(Resolver function) { resolver = function; }

extern "C" void am_sim_add_device(const char* target, unsigned processor, int wave,
                                  int compute_units, unsigned shared_by_default,
                                  unsigned shared_at_most) {
  const Lock lock(mutex);
  const auto* device =
      new Device{target, processor, wave, compute_units, shared_by_default, shared_at_most};
  (device->is_amd() ? amd_devices : nvidia_devices).push_back(device);
}

}  // namespace am::sim
