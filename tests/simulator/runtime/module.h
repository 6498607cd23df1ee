// A loaded code object: the real bytes are read for their target and symbols, never run.
#pragma once

#include <map>
#include <string>

namespace am::sim {

struct Device;

struct Function {
  std::string name;
  const Device* device = nullptr;
  unsigned static_shared = 0;
  unsigned argument_bytes = 0;  // Zero if the object does not say.
  unsigned dynamic_shared_limit = 0;
};

class Module {
 public:
  // Takes an AMD ELF, a cubin, or the line "placeholder", which stands for an object
  // that has not been compiled yet and has every symbol.
  Module(const void* image, const Device& device);

  bool fits_device() const { return fits_device_; }

  // Null if the object has no such kernel.
  Function* find(const char* name);

 private:
  Function& add(const std::string& name);
  void read_elf(const char* image);

  const Device& device_;
  bool fits_device_ = false;
  bool is_placeholder_ = false;
  std::map<std::string, Function> functions_;
};

}  // namespace am::sim
