//! Fetches the next tiles into the cache a little at a time, while the current ones are worked on.
//!
//! A tile is many short runs far apart, which the processor's own prefetcher does not follow.

use std::ops::Range;

use crate::tensor::Tensor;

const LINE: usize = 64;

/// The tiles to fetch.
#[derive(Default)]
pub struct Upcoming(Vec<Runs>);

/// The runs of one tile that are still to be fetched.
struct Runs {
    next: Range<usize>,
    stride: isize,
    left: usize,
    per_turn: usize,
}

impl Upcoming {
    /// Takes views with two axes, to be fetched in `turns` calls of [`Self::advance`].
    pub fn set(&mut self, tiles: impl Iterator<Item = Tensor>, turns: usize) {
        self.0.clear();
        self.0.extend(tiles.filter_map(|tile| {
            let dense = (0..2).find(|&axis| tile.strides()[axis] == 1)?;
            let (size, left) = (tile.dtype().size(), tile.shape()[1 - dense]);
            Some(Runs {
                next: tile.address()..tile.address() + tile.shape()[dense] * size,
                stride: tile.strides()[1 - dense].wrapping_mul(size as isize),
                left,
                per_turn: left.div_ceil(turns.max(1)),
            })
        }));
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        for Runs { next, stride, left, per_turn } in &mut self.0 {
            for _ in 0..*per_turn.min(left) {
                (next.start / LINE..next.end.div_ceil(LINE)).for_each(|line| fetch(line * LINE));
                let [start, end] = [next.start, next.end].map(|at| at.wrapping_add_signed(*stride));
                (*next, *left) = (start..end, *left - 1);
            }
        }
    }
}

/// Into the second level: runs a power of two apart would push each other out of the first.
#[inline(always)]
fn fetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, which faults at no address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address as _);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
