// Turns the instructions that a failure concerns into source lines, with binutils' addr2line.

#include <dlfcn.h>
#include <execinfo.h>

#include <cstdint>
#include <cstdio>
#include <string_view>
#include <utility>
#include <vector>

#include "grid.h"

namespace am::sim {
namespace {

std::vector<std::pair<std::string, const void*>> mentions;

// Such as " view.h:116 scan.h:40", innermost first where calls were inlined.
std::string source_lines(const char* library, uintptr_t offset) {
  char text[4096];
  std::snprintf(text, sizeof text, "addr2line -ise '%s' %#lx", library, offset);
  FILE* output = popen(text, "r");
  if (!output) return " ?";
  std::string lines;
  while (std::fgets(text, sizeof text, output)) {
    const std::string_view line = text;
    if (line.find("source.cpp") == 0) continue;
    lines.append(" ").append(line.substr(0, line.find_first_of(" \n")));
  }
  pclose(output);
  return lines;
}

}  // namespace

void mention(const char* label, const void* return_address) {
  mentions.emplace_back(label, return_address);
}

void mention_callers() {
  void* callers[32];
  const int count = backtrace(callers, 32);
  for (int i = 0; i < count; ++i) mention("this thread", callers[i]);
}

std::string take_mentions(const Kernel& kernel) {
  Dl_info own{}, home{};
  dladdr(reinterpret_cast<void*>(kernel.entry), &own);
  std::string text, last_label;
  for (const auto& [label, address] : std::exchange(mentions, {})) {
    if (!dladdr(address, &home) || home.dli_fbase != own.dli_fbase) continue;
    if (label != std::exchange(last_label, label)) text += "; " + label + " is at";
    text += source_lines(own.dli_fname, uintptr_t(address) - 1 - uintptr_t(own.dli_fbase));
  }
  return text;
}

}  // namespace am::sim
