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
    fn of(tokens: &Tokens) -> Self {
        let (length, channels) = if tokens.is_channel_last() { (32, 512) } else { (256, 16) };
        Self { tokens: length, pitch: padded(tokens.dim.clamp(1, channels)) }
    }
}

/// `range` in consecutive pieces of at most `size`.
fn pieces(range: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}
