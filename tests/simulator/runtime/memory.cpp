#include "memory.h"

#include <sys/mman.h>

#include <cstring>
#include <set>

extern "C" {
__attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);
}

namespace am::sim {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kLargestPoisoned = size_t(64) << 20;
constexpr size_t kLargest = size_t(1) << 40;

// Never destroyed, since buffers in other static objects may outlive it.
auto& live_buffers = *new std::set<GuardedBuffer*>;

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

}  // namespace

bool sanitizer_present() { return __asan_poison_memory_region != nullptr; }

void forbid(const void* start, size_t bytes) {
  if (sanitizer_present()) __asan_poison_memory_region(start, bytes);
}

void allow(const void* start, size_t bytes) {
  if (sanitizer_present()) __asan_unpoison_memory_region(start, bytes);
}

GuardedBuffer::GuardedBuffer(size_t bytes, size_t alignment) : size_(bytes) {
  if (bytes > kLargest) return;
  page_bytes_ = round_up(bytes, kPage);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* region = mmap(nullptr, mapped_bytes(), PROT_NONE, flags, -1, 0);
  if (region == MAP_FAILED) return;
  pages_ = static_cast<unsigned char*>(region) + kGuardBytes;
  if (mprotect(pages_, page_bytes_, PROT_READ | PROT_WRITE) != 0) return;
  if (mprotect(shadow(), kShadowPerByte * page_bytes_, PROT_READ | PROT_WRITE) != 0) return;
  // With huge pages, each row touched in a sparse buffer would cost megabytes.
  if (bytes > kLargestPoisoned) madvise(region, mapped_bytes(), MADV_NOHUGEPAGE);

  unsigned char* end = pages_ + page_bytes_;
  data_ = end - round_up(bytes, alignment);
  poison();
  forbid(pages_, data_ - pages_);
  forbid(data_ + bytes, end - (data_ + bytes));
  live_buffers.insert(this);
}

GuardedBuffer::~GuardedBuffer() {
  if (!pages_) return;
  live_buffers.erase(this);
  if (page_bytes_ > 0) {
    allow(pages_, kPage);
    allow(pages_ + page_bytes_ - kPage, kPage);
  }
  munmap(pages_ - kGuardBytes, mapped_bytes());
}

GuardedBuffer* GuardedBuffer::touching(uintptr_t start, uintptr_t end) {
  for (GuardedBuffer* buffer : live_buffers) {
    const uintptr_t pages = uintptr_t(buffer->pages_);
    if (pages < end && start < pages + buffer->page_bytes_) return buffer;
  }
  return nullptr;
}

void GuardedBuffer::poison() {
  if (size_ <= kLargestPoisoned) std::memset(data_, kPoisonByte, size_);
}

}  // namespace am::sim
