// Asynchronous copies, which land as late as they may: when their own thread waits for them.

#include <cstdint>
#include <cstring>
#include <vector>

#include "accesses.h"
#include "grid.h"
#include "memory.h"

namespace am::sim {
namespace {

struct Copy {
  void* to;
  const void* from;
  int bytes, source_bytes, group;
  const void* code;
};

struct Queue {
  std::vector<Copy> copies;
  int committed_groups;
};

Queue queues[kMaxThreads];
bool any_used;

Queue& own_queue() {
  any_used = true;
  return queues[running.thread];
}

}  // namespace

void reset_copies() {
  if (!any_used) return;
  for (Queue& queue : queues) {
    queue.copies.clear();
    queue.committed_groups = 0;
  }
  any_used = false;
}

void defer_copy(void* to, const void* from, int bytes, int source_bytes) {
  const uintptr_t source = source_bytes > 0 ? uintptr_t(from) : 0;
  if ((uintptr_t(to) | source) % bytes != 0) {
    fail("misaligned asynchronous copy of %d bytes from %p to %p", bytes, from, to);
  }
  const void* code = __builtin_return_address(0);
  if (source_bytes > 0) accesses::check(from, source_bytes, false, code);
  accesses::check(to, bytes, true, code);
  std::memset(to, kPoisonByte, bytes);
  Queue& queue = own_queue();
  queue.copies.push_back({to, from, bytes, source_bytes, queue.committed_groups, code});
}

void commit_copies() { ++own_queue().committed_groups; }

void wait_copies(int pending_groups) {
  Queue& queue = own_queue();
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end(); ++copy) {
    if (copy->group >= queue.committed_groups - pending_groups) break;
    accesses::check(copy->to, copy->bytes, true, copy->code);
    std::memset(copy->to, 0, copy->bytes);
    if (copy->source_bytes > 0) std::memcpy(copy->to, copy->from, copy->source_bytes);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace am::sim
