//! The convolution on the CPU. A tile holds a row of channels for each token, whatever the layout.

mod backward;
mod forward;
mod runs;
mod taps;
mod update;

pub(super) use backward::backward;
pub(super) use forward::forward;
pub(super) use update::update;

use std::ops::Range;

use super::inputs::Tokens;
use crate::cpu::simd::padded;

/// The size of a tile. It is long along the axis that is dense in memory.
#[derive(Clone, Copy)]
struct Tile {
    tokens: usize,
    /// Channels, in whole vectors.
    pitch: usize,
}

impl Tile {
    /// For channel-last tokens, the input and output tiles share the first-level cache.
    fn forward(tokens: &Tokens) -> Self {
        Self::of(tokens, (32, 128))
    }

    /// Larger, as each tile computes the activations of the tokens after it again.
    fn backward(tokens: &Tokens) -> Self {
        Self::of(tokens, (64, 256))
    }

    fn of(tokens: &Tokens, channel_last: (usize, usize)) -> Self {
        let (length, channels) = if tokens.is_channel_last() { channel_last } else { (256, 16) };
        // A tile costs the same however few of its channels exist, so the blocks are made even.
        let dim = tokens.dim.max(1);
        Self { tokens: length, pitch: padded(dim.div_ceil(dim.div_ceil(channels))) }
    }
}

/// `range` in consecutive pieces of at most `size`.
fn pieces(range: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}
