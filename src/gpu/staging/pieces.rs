//! Cutting a strided view into the ranges of bytes that are worth one copy each.

use std::ops::Range;

use crate::error::Result;
use crate::tensor::Tensor;

/// A piece takes in the gaps of its view while it stays under this size...
const SMALL: usize = 1 << 20;
/// ...or under this many times the bytes that the view has in it.
const SPARSEST: usize = 16;

/// An axis's size, and its positive stride in bytes.
type Axis = (usize, usize);

/// A view as `outer` axes of pieces, each of `inner` axes of dense runs. Small gaps are inside
/// pieces, where they are read and never written; wide ones are between them, and never touched.
pub(super) struct Pieces {
    start: usize,
    run: usize,
    inner: Vec<Axis>,
    outer: Vec<Axis>,
    /// The bytes from the start of a piece to its end.
    pub length: usize,
}

impl Pieces {
    /// `tensor` must not be empty.
    pub fn of(tensor: &Tensor) -> Self {
        let element = tensor.dtype().size();
        let strides = tensor.strides().iter().map(|stride| stride.unsigned_abs() * element);
        let mut axes: Vec<Axis> = tensor.shape().iter().copied().zip(strides).collect();
        axes.retain(|&(_, stride)| stride > 0);
        axes.sort_by_key(|&(_, stride)| stride);

        let start = tensor.span().start;
        let mut pieces =
            Self { start, run: element, inner: vec![], outer: vec![], length: element };
        let mut own = element;
        for (size, stride) in axes {
            let length = pieces.length + (size - 1) * stride;
            own = own.saturating_mul(size);
            if !pieces.outer.is_empty() || length > SMALL.max(own.saturating_mul(SPARSEST)) {
                pieces.outer.push((size, stride));
                continue;
            }
            if pieces.inner.is_empty() && stride <= pieces.run {
                pieces.run = length;
            } else {
                pieces.inner.push((size, stride));
            }
            pieces.length = length;
        }
        pieces
    }

    /// Whether every byte of a piece belongs to the view.
    pub fn are_dense(&self) -> bool {
        self.inner.is_empty()
    }

    /// Calls `visit` with the address of each piece.
    pub fn for_each(&self, mut visit: impl FnMut(usize) -> Result<()>) -> Result<()> {
        offsets(&self.outer).try_for_each(|offset| visit(self.start + offset))
    }

    /// The view's own bytes within a piece.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        offsets(&self.inner).map(|offset| offset..offset + self.run)
    }
}

fn offsets(axes: &[Axis]) -> impl Iterator<Item = usize> {
    let count: usize = axes.iter().map(|&(size, _)| size).product();
    (0..count).map(move |flat| {
        let step =
            |(rest, offset), &(size, stride): &Axis| (rest / size, offset + rest % size * stride);
        axes.iter().fold((flat, 0), step).1
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::tensor::{DType, Location};

    const BASE: usize = 1 << 40;

    fn pieces(axes: [(usize, isize); 3]) -> Pieces {
        // SAFETY: the view is only measured, never read or written.
        let view = unsafe { Tensor::new("t", BASE, DType::Bool, Location::Host, axes.into_iter()) };
        Pieces::of(&view.unwrap())
    }

    #[test]
    fn the_runs_are_exactly_the_elements() {
        let choices =
            [(1, 5), (2, 0), (3, 1), (2, 2), (3, -3), (4, 7), (2, 1 << 33), (3, -1 << 21)];
        let pairs = choices.iter().flat_map(|&a| choices.map(|b| (a, b)));
        for axes in pairs.flat_map(|(a, b)| choices.map(|c| [a, b, c])) {
            let mut elements = BTreeSet::from([BASE]);
            for (size, stride) in axes {
                let along =
                    |at: usize| (0..size as isize).map(move |i| at.wrapping_add_signed(i * stride));
                elements = elements.into_iter().flat_map(along).collect();
            }
            let (pieces, mut covered) = (pieces(axes), BTreeSet::new());
            let visit = |piece: usize| {
                assert!(pieces.runs().all(|run| run.end <= pieces.length));
                covered.extend(pieces.runs().flatten().map(|offset| piece + offset));
                Ok(())
            };
            pieces.for_each(visit).unwrap();
            assert_eq!(covered, elements, "{axes:?}");
        }
    }

    #[test]
    fn wide_gaps_are_skipped_and_narrow_ones_are_not() {
        assert_eq!(pieces([(2, 1 << 32), (3, 100), (10, 1)]).length, 210);
        assert!(pieces([(1 << 10, 1 << 12), (1 << 6, 1 << 22), (1 << 10, 1)]).outer.is_empty());
    }
}
