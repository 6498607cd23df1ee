//! The parts that the kernels' parameters share.

use crate::error::Result;
use crate::gpu::{Array, View, to_i32};
use crate::kernel_params;
use crate::ops::conv::inputs::{Filter, Slots};
use crate::tensor::Tensor;

kernel_params! {
    pub struct ConvFilter {
        weight: View<2>,
        bias: View<1>,
        width: i32,
        silu: bool,
        /// Whether there are four taps, and weights and biases are dense and aligned in fours.
        whole_pieces: bool,
    }
}

kernel_params! {
    pub struct ConvOffsets {
        /// (sequences + 1), or absent.
        values: View<1>,
        sequences: i32,
        tokens: i64,
    }
}

kernel_params! {
    pub struct ConvSlots {
        indices: View<1>,
        count: u64,
        padding: Array<i64, 2>,
    }
}

/// Whether every run of `count` elements along `axis` can move as one vector.
pub fn moves_in_pieces(tensor: &Tensor, axis: usize, count: usize) -> bool {
    count == 1
        || tensor.shape()[axis].is_multiple_of(count)
            && tensor.is_aligned_along(axis, count * tensor.dtype().size())
}

impl ConvFilter {
    /// Without a filter, one that has no history.
    pub fn new(filter: Option<&Filter>) -> Self {
        let whole_pieces = |filter: &Filter| {
            filter.width == 4
                && filter.weight.strides() == [4, 1]
                && moves_in_pieces(&filter.weight, 1, 4)
                && filter.bias.is_none_or(|bias| moves_in_pieces(&bias, 0, 4))
        };
        Self {
            weight: filter.map(|filter| filter.weight).into(),
            bias: filter.and_then(|filter| filter.bias).into(),
            width: filter.map_or(1, |filter| filter.width as i32),
            silu: filter.is_some_and(|filter| filter.silu),
            whole_pieces: filter.is_some_and(whole_pieces),
        }
    }
}

impl ConvOffsets {
    pub fn new(values: Option<Tensor>, sequences: usize, tokens: usize) -> Result<Self> {
        let sequences = to_i32("the number of sequences", sequences)?;
        Ok(Self { values: values.into(), sequences, tokens: tokens as i64 })
    }
}

impl From<Slots> for ConvSlots {
    fn from(Slots { indices, count, padding }: Slots) -> Self {
        Self { indices: indices.into(), count: count as u64, padding: Array(padding) }
    }
}
