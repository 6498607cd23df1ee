//! Fetches the next tiles into the cache a little at a time, while the current ones are worked on.
//!
//! A tile is many short runs far apart, which the processor's own prefetcher does not follow.

use std::ops::Range;

use crate::tensor::Tensor;

const LINE: usize = 64;
/// Bytes in each run of memory that is dense throughout.
const DENSE_RUN: usize = 8 * LINE;

/// The tiles to fetch. All their runs are spread evenly over the turns: each may miss the
/// translation buffer, and a burst of those stalls the arithmetic.
#[derive(Default)]
pub struct Upcoming {
    tiles: Vec<Runs>,
    turns: usize,
    per_turn: usize,
}

/// The runs of one tile that are still to be fetched, of which there is at least one.
struct Runs {
    next: Range<usize>,
    stride: isize,
    left: usize,
}

impl Upcoming {
    /// Takes views with two axes, to be fetched in `turns` calls of [`Self::advance`].
    pub fn set(&mut self, tiles: impl Iterator<Item = Tensor>, turns: usize) {
        self.tiles.clear();
        self.turns = turns;
        for tile in tiles {
            let Some(dense) = (0..2).find(|&axis| tile.strides()[axis] == 1) else { continue };
            let size = tile.dtype().size();
            self.push(Runs {
                next: tile.address()..tile.address() + tile.shape()[dense] * size,
                stride: tile.strides()[1 - dense].wrapping_mul(size as isize),
                left: tile.shape()[1 - dense],
            });
        }
    }

    /// Adds `floats` to what [`Self::set`] took.
    pub fn add(&mut self, floats: &[f32]) {
        let (start, left) = (floats.as_ptr().addr(), size_of_val(floats).div_ceil(DENSE_RUN));
        self.push(Runs { next: start..start + DENSE_RUN, stride: DENSE_RUN as isize, left });
    }

    fn push(&mut self, tile: Runs) {
        if tile.left > 0 {
            self.tiles.push(tile);
            let runs: usize = self.tiles.iter().map(|tile| tile.left).sum();
            self.per_turn = runs.div_ceil(self.turns.max(1));
        }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        for _ in 0..self.per_turn {
            let Some(Runs { next, stride, left }) = self.tiles.last_mut() else { return };
            (next.start / LINE..next.end.div_ceil(LINE)).for_each(|line| fetch(line * LINE));
            let [start, end] = [next.start, next.end].map(|at| at.wrapping_add_signed(*stride));
            (*next, *left) = (start..end, *left - 1);
            if *left == 0 {
                self.tiles.pop();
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Buffer;

    #[test]
    fn everything_is_fetched_by_the_last_turn_and_not_before() {
        // SAFETY: `memory` outlives the view.
        let (memory, tile) = unsafe { Buffer::with_view("tile", &[10, 64]) }.unwrap();
        let mut upcoming = Upcoming::default();
        upcoming.set([tile, tile.narrow(0, 0..0), tile.transpose(0, 1)].into_iter(), 5);
        upcoming.add(&memory);
        for _ in 0..5 {
            assert!(!upcoming.tiles.is_empty());
            upcoming.advance();
        }
        assert!(upcoming.tiles.is_empty());
        upcoming.advance();
    }
}
