// The slots that a request reads and writes; see src/ops/scan/pool.rs. A negative slot is none.
#pragma once

#include "offsets.h"

namespace am::scan {

struct Request {
  const ScanPool& pool;
  const i32 index;

  AM_DEVICE i64 start_slot() const {
    const bool resumes = !pool.in_use || (pool.resumes.present() && own(pool.resumes) != 0);
    return resumes ? slot(has_blocks() ? own(pool.initial) : 0) : -1;
  }

  AM_DEVICE i64 end_slot() const { return slot(has_blocks() ? own(pool.last) : 0); }

  AM_DEVICE bool has_blocks() const { return pool.block_size != 0; }

  AM_DEVICE i64 block_slot(i32 block) const { return slot(i64(u64(own(pool.first)) + block)); }

  AM_DEVICE i64 first_block_length() const {
    if (!pool.chunk_offsets.present()) return pool.block_size;
    const i64 before = index == 0 ? -1 : at(pool.last_chunks, index - 1);
    if (before < -1 || before >= pool.chunks - 1) return pool.block_size;
    const i64 length =
        i64(u64(at(pool.chunk_offsets, before + 2)) - u64(at(pool.chunk_offsets, before + 1)));
    return length > 0 ? min(length, pool.block_size) : pool.block_size;
  }

  AM_DEVICE i64 slot(i64 column) const {
    if (!pool.indexed) return index;
    if (u64(column) >= u64(pool.columns)) return -1;
    const i64 found = uniform_wide(load_index(pool.slots, pool.slots.offset(index, column)));
    return u64(found) < u64(pool.size) && found != pool.null_slot ? found : -1;
  }

  AM_DEVICE i64 own(const View<1>& view) const { return at(view, index); }

  static AM_DEVICE i64 at(const View<1>& view, i64 i) {
    return uniform_wide(load_index(view, view.offset(i)));
  }
};

}  // namespace am::scan
