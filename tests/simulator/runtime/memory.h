// Memory that notices being overrun, for device allocations and for LDS.
#pragma once

#include <cstddef>
#include <cstdint>

namespace am::sim {

constexpr unsigned char kPoisonByte = 0xff;  // NaN in every float type, and -1 as an index.

// Marks memory unusable or usable, if AddressSanitizer is in the process.
void forbid(const void* start, size_t bytes);
void allow(const void* start, size_t bytes);
bool sanitizer_present();

// Poisoned bytes between two inaccessible regions. A huge buffer is left unpoisoned, so that only
// the pages it uses cost memory. The caller serialises construction and destruction.
class GuardedBuffer {
 public:
  static constexpr size_t kGuardBytes = size_t(1) << 20;  // Enough for an overrun by whole rows.
  static constexpr size_t kShadowPerByte = 8;

  GuardedBuffer(size_t bytes, size_t alignment);
  GuardedBuffer(const GuardedBuffer&) = delete;
  ~GuardedBuffer();

  // The live buffer that has pages in this range of addresses, or null.
  static GuardedBuffer* touching(uintptr_t start, uintptr_t end);

  // Null if there was no room.
  unsigned char* data() const { return data_; }
  size_t size() const { return size_; }
  // Room for the history of each byte, at first all zeros.
  void* shadow() const { return pages_ + page_bytes_ + kGuardBytes; }
  void poison();

 private:
  size_t mapped_bytes() const { return 2 * kGuardBytes + (1 + kShadowPerByte) * page_bytes_; }

  unsigned char* pages_ = nullptr;
  size_t page_bytes_ = 0;
  unsigned char* data_ = nullptr;
  size_t size_;
};

}  // namespace am::sim
