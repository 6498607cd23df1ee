#include "module.h"

#include <elf.h>

#include <cstring>

#include "gpu.h"

namespace am::sim {
namespace {

constexpr char kPlaceholder[] = "placeholder\n";

// The start of the `<kernel>.kd` symbol that an AMD runtime launches from.
struct KernelDescriptor {
  uint32_t group_segment_size, private_segment_size, kernarg_size;
};

template <class T>
T read(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

}  // namespace

Module::Module(const void* image, const Device& device) : device_(device) {
  const char* bytes = static_cast<const char*>(image);
  if (std::strncmp(bytes, ELFMAG, SELFMAG) == 0) {
    read_elf(bytes);
  } else {
    is_placeholder_ = std::strncmp(bytes, kPlaceholder, sizeof kPlaceholder - 1) == 0;
    fits_device_ = is_placeholder_;
  }
}

Function* Module::find(const char* name) {
  const auto found = functions_.find(name);
  if (found != functions_.end()) return &found->second;
  return is_placeholder_ ? &add(name) : nullptr;
}

Function& Module::add(const std::string& name) {
  return functions_[name] = {name, &device_, 0, 0, device_.shared_by_default};
}

void Module::read_elf(const char* image) {
  const auto header = read<Elf64_Ehdr>(image);
  const auto section = [&](unsigned index) {
    return read<Elf64_Shdr>(image + header.e_shoff + index * header.e_shentsize);
  };
  const bool is_amd = header.e_machine == EM_AMDGPU;
  // Both vendors name the processor in the low byte of the flags.
  const unsigned built = header.e_flags & 0xff, card = device_.processor;
  fits_device_ = device_.is_amd()
                     ? is_amd && built == card
                     : header.e_machine == EM_CUDA && built / 10 == card / 10 && built <= card;

  for (unsigned index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr table = section(index);
    if (table.sh_type != (is_amd ? SHT_DYNSYM : SHT_SYMTAB)) continue;
    const char* names = image + section(table.sh_link).sh_offset;
    for (size_t at = 0; at < table.sh_size; at += sizeof(Elf64_Sym)) {
      const auto symbol = read<Elf64_Sym>(image + table.sh_offset + at);
      const std::string name = names + symbol.st_name;
      if (is_amd && name.size() > 3 && name.substr(name.size() - 3) == ".kd") {
        const Elf64_Shdr home = section(symbol.st_shndx);
        const auto descriptor =
            read<KernelDescriptor>(image + home.sh_offset + (symbol.st_value - home.sh_addr));
        Function& function = add(name.substr(0, name.size() - 3));
        function.static_shared = descriptor.group_segment_size;
        function.argument_bytes = descriptor.kernarg_size;
      } else if (!is_amd && symbol.st_info == ELF64_ST_INFO(STB_GLOBAL, STT_FUNC)) {
        add(name);
      }
    }
  }
}

}  // namespace am::sim
