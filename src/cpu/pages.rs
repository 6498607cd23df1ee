//! Huge pages for memory that is about to be written for the first time.
//!
//! The allocator maps a large output anew for each call, and taking its faults 4 KiB at a time
//! costs more than a convolution does.

use std::ops::Range;

/// Asks for huge pages within `bytes`, unless that memory is in use already. It is only a hint.
#[cfg(target_os = "linux")]
pub fn expect_writes(bytes: Range<usize>) {
    const HUGE: usize = 2 << 20;
    // glibc reuses smaller blocks, and on its heap the hint slowed a backward pass.
    if bytes.len() < 16 * HUGE {
        return;
    }
    let (start, end) = (bytes.start.next_multiple_of(HUGE), bytes.end / HUGE * HUGE);
    let mut is_resident = 0u8;
    // SAFETY: neither call reads or changes the memory, and one page needs one byte of answer.
    unsafe {
        if libc::mincore((end - HUGE) as _, 1, &mut is_resident) == 0 && is_resident & 1 == 0 {
            libc::madvise(start as _, end - start, libc::MADV_HUGEPAGE);
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub fn expect_writes(_: Range<usize>) {}
