//! Whether strided views share memory. A kernel that writes through such views would race.

use crate::tensor::Tensor;

/// How many candidate index differences a search may try before it gives up.
const SEARCH_BUDGET: u32 = 1 << 14;

/// One stride in bytes, and the range of whole multiples of it that are on offer.
#[derive(Clone, Copy)]
struct Term {
    stride: i64,
    least: i64,
    most: i64,
}

/// The positive strides of `tensor` in bytes, each with its largest index.
fn axes(tensor: &Tensor) -> impl Iterator<Item = (i64, i64)> {
    let element = tensor.dtype().size() as i64;
    let axes = tensor.shape().iter().zip(tensor.strides());
    axes.filter(|&(&size, _)| size > 1)
        .map(move |(&size, &stride)| (stride.abs() as i64 * element, size as i64 - 1))
}

/// Whether some sum of multiples of `terms`, largest stride first, lies in `low..=high`.
/// A search that runs out of budget answers no: only exotic layouts get that far.
fn reaches(terms: &[Term], low: i64, high: i64, budget: &mut u32) -> bool {
    let Some((term, rest)) = terms.split_first() else {
        return low <= 0 && 0 <= high;
    };
    let rest_least: i64 = rest.iter().map(|term| term.stride * term.least).sum();
    let rest_most: i64 = rest.iter().map(|term| term.stride * term.most).sum();
    let first = (low - rest_most + term.stride - 1).div_euclid(term.stride).max(term.least);
    let last = (high - rest_least).div_euclid(term.stride).min(term.most);
    for multiple in first..=last {
        if *budget == 0 {
            return false;
        }
        *budget -= 1;
        let step = multiple * term.stride;
        if reaches(rest, low - step, high - step, budget) {
            return true;
        }
    }
    false
}

/// Whether two different indices of `tensor` name the same element.
pub fn overlaps_itself(tensor: &Tensor) -> bool {
    if tensor.is_empty() {
        return false;
    }
    // The usual layout: each stride steps over everything that the smaller ones reach.
    let nested = axes(tensor).enumerate().all(|(axis, (stride, _))| {
        let inner = axes(tensor).enumerate().filter(|&(at, (s, _))| at != axis && s <= stride);
        stride > inner.map(|(_, (stride, last))| stride * last).sum()
    });
    if nested {
        return false;
    }
    let mut terms: Vec<_> =
        axes(tensor).map(|(stride, last)| Term { stride, least: -last, most: last }).collect();
    terms.sort_by_key(|term| -term.stride);
    if terms.iter().any(|term| term.stride == 0) {
        return true;
    }
    // Try each axis as the first one on which the two indices differ.
    (0..terms.len()).any(|first| {
        terms[first].least = 1;
        reaches(&terms[first..], 0, 0, &mut { SEARCH_BUDGET })
    })
}

/// Whether two views on one device have a byte in common. Interleaved slices of one parent do not.
pub fn overlap(a: &Tensor, b: &Tensor) -> bool {
    let (span_a, span_b) = (a.span(), b.span());
    if span_a.start.max(span_b.start) >= span_a.end.min(span_b.end) {
        return false;
    }
    let of_a = axes(a).map(|(stride, last)| Term { stride, least: 0, most: last });
    let of_b = axes(b).map(|(stride, last)| Term { stride, least: -last, most: 0 });
    let mut terms: Vec<_> = of_a.chain(of_b).filter(|term| term.stride != 0).collect();
    terms.sort_by_key(|term| -term.stride);
    terms.dedup_by(|next, kept| {
        let same = next.stride == kept.stride;
        if same {
            (kept.least, kept.most) = (kept.least + next.least, kept.most + next.most);
        }
        same
    });
    let gap = span_b.start as i64 - span_a.start as i64;
    let (low, high) = (gap + 1 - a.dtype().size() as i64, gap + b.dtype().size() as i64 - 1);
    reaches(&terms, low, high, &mut { SEARCH_BUDGET })
}

/// Whether two views name the same elements in the same order.
pub fn same_view(a: &Tensor, b: &Tensor) -> bool {
    (a.address(), a.dtype(), a.shape(), a.strides())
        == (b.address(), b.dtype(), b.shape(), b.strides())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::tensor::{DType, Location};

    fn view(offset: usize, axes: [(usize, isize); 2]) -> (Tensor, Vec<isize>) {
        let address = 4096 + 4 * offset;
        // SAFETY: the view is only measured, never read or written.
        let tensor =
            unsafe { Tensor::new("t", address, DType::F32, Location::Host, axes.into_iter()) };
        let [(rows, row_stride), (columns, column_stride)] = axes;
        let elements = (0..rows as isize).flat_map(|row| {
            (0..columns as isize)
                .map(move |c| offset as isize + row * row_stride + c * column_stride)
        });
        (tensor.unwrap(), elements.collect())
    }

    fn views() -> Vec<(Tensor, Vec<isize>)> {
        let axes = [(1, 9), (2, 0), (3, 1), (2, 3), (3, -2), (4, 6), (0, 1)];
        let pairs = axes.iter().flat_map(|&a| axes.iter().map(move |&b| [a, b]));
        pairs.flat_map(|axes| [0, 1, 3, 20].map(|offset| view(offset, axes))).collect()
    }

    #[test]
    fn self_overlap_agrees_with_enumeration() {
        for (tensor, elements) in views() {
            let distinct: HashSet<_> = elements.iter().collect();
            assert_eq!(overlaps_itself(&tensor), distinct.len() < elements.len(), "{tensor:?}");
        }
    }

    #[test]
    fn overlap_agrees_with_enumeration() {
        let views = views();
        for (a, of_a) in &views {
            for (b, of_b) in &views {
                let shared = of_a.iter().any(|element| of_b.contains(element));
                assert_eq!(overlap(a, b), shared, "{a:?} {b:?}");
            }
        }
    }
}
