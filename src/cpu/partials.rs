//! A gradient that several tasks contribute to, summed in an order that the threads do not affect.

use super::tiles::write_tile;
use super::{Buffer, threads};
use crate::error::Result;
use crate::tensor::Tensor;

/// Floats that one task of the final sum adds up.
const TILE: usize = 4096;

/// `count` parts, each shaped like `target`, whose sum goes to `target`.
pub struct Partials {
    target: Tensor,
    /// The parts along a first axis. A single part is `target` itself.
    parts: Tensor,
    memory: Buffer,
}

impl Partials {
    /// `target` must be real, and have at least one axis.
    pub fn new(target: Tensor, count: usize) -> Result<Self> {
        if count == 1 {
            return Ok(Self { target, parts: target.unsqueeze(0), memory: Buffer::default() });
        }
        let shape = [&[count], target.shape()].concat();
        // SAFETY: `memory` is kept beside the view.
        let (memory, parts) = unsafe { Buffer::with_view(target.name, &shape) }?;
        Ok(Self { target, parts, memory })
    }

    pub fn count(&self) -> usize {
        self.parts.shape()[0]
    }

    /// Where contributor `index` must write every element, once. Valid while `self` lives.
    pub fn part(&self, index: usize) -> Tensor {
        self.parts.select(0, index)
    }

    /// Writes the sum, which is zero if there are no parts.
    ///
    /// # Safety
    /// The target must be writable, and no other thread may be using it or a part.
    pub unsafe fn finish(self, threads: usize) {
        if self.count() == 1 || self.target.is_empty() {
            return;
        }
        let mut target = self.target.unsqueeze(0);
        while target.ndim() > 2 && target.shape().ends_with(&[1]) {
            target = target.select(target.ndim() - 1, 0);
        }
        let &[ref outer @ .., rows, columns] = target.shape() else { unreachable!() };
        let width = columns.min(TILE);
        let height = TILE / width;
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
        let planes: usize = outer.iter().product();
        threads::for_each(threads, self.memory.len(), 0..planes * down * across, |task| {
            let (plane, row) = (task / (down * across), task / across % down * height);
            let column = task % across * width;
            let mut tile = target;
            let mut rest = plane;
            for (axis, size) in outer.iter().enumerate().rev() {
                (tile, rest) = (tile.select(axis, rest % size), rest / size);
            }
            let tile = tile.narrow(0, row..rows.min(row + height));
            let tile = tile.narrow(1, column..columns.min(column + width));
            // A tile is whole rows or a piece of one, so it is contiguous in each part.
            let start = (plane * rows + row) * columns + column;
            let mut sums = [0.0; TILE];
            let sums = &mut sums[..tile.shape().iter().product()];
            for part in self.memory.chunks(planes * rows * columns) {
                sums.iter_mut().zip(&part[start..]).for_each(|(sum, value)| *sum += value);
            }
            // SAFETY: the caller's promise, and each task has its own tile.
            unsafe { write_tile(&tile, sums, tile.shape()[1]) };
        });
    }
}
