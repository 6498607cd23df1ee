//! Cuts each row into chunks, inside which the state neither restarts nor is asked for.
//!
//! Chunks are counted from the last restart, so a sequence's result does not depend on its
//! neighbours, and no product mixes the tokens of two sequences.

use std::ops::Range;

use crate::ops::ssd::Inputs;
use crate::tensor::Tensor;

/// The most tokens in a chunk. Work inside a chunk grows with it, and traffic on the state shrinks.
pub const CHUNK: usize = 32;

/// Where the state before a chunk comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Carried,
    Zero,
    /// This index of the row's or the sequences' start states.
    Given(usize),
}

pub struct Chunk {
    pub tokens: Range<usize>,
    pub origin: Origin,
    /// Padding has [`Origin::Zero`], and may be longer than [`CHUNK`].
    pub padding: bool,
    /// The range whose last token is this chunk's.
    pub closes: Option<usize>,
}

/// Offsets, made to rise and to stay within the tokens. None at all if there is no tensor.
pub struct Ranges(Vec<usize>);

impl Ranges {
    pub fn new(inputs: &Inputs, offsets: Option<Tensor>) -> Self {
        let Some(offsets) = offsets else { return Self(Vec::new()) };
        let (mut least, most) = (0, (inputs.batch * inputs.seqlen) as i64);
        let bounded = (0..offsets.shape()[0]).map(|index| {
            least = offsets.get_index(&[index]).clamp(least, most);
            least as usize
        });
        Self(bounded.collect())
    }

    /// The range that holds `position`, and its extent.
    fn holding(&self, position: usize) -> Option<(usize, Range<usize>)> {
        let index = self.0.partition_point(|&offset| offset <= position).checked_sub(1)?;
        Some((index, self.0[index]..*self.0.get(index + 1)?))
    }

    pub fn empty_ones(&self) -> impl Iterator<Item = usize> {
        (1..self.0.len()).filter(|&end| self.0[end - 1] == self.0[end]).map(|end| end - 1)
    }
}

/// The chunks of every row. `ends` are the ranges whose end states matter.
pub fn schedule(inputs: &Inputs, ends: &Ranges) -> Vec<Vec<Chunk>> {
    let sequences = Ranges::new(inputs, inputs.cu_seqlens.filter(|_| inputs.restart));
    (0..inputs.batch).map(|row| chunks_of_row(inputs, row, &sequences, ends)).collect()
}

fn chunks_of_row(inputs: &Inputs, row: usize, sequences: &Ranges, ends: &Ranges) -> Vec<Chunk> {
    let mut chunks = Vec::<Chunk>::new();
    let mut previous_id = 0;
    for token in 0..inputs.seqlen {
        let position = row * inputs.seqlen + token;
        let id = inputs.seq_idx.map_or(0, |ids| ids.get_index(&[row, token]));
        let sequence = sequences.holding(position);
        let padding = id < 0 || inputs.restart && sequence.is_none();
        let origin = match sequence {
            _ if padding => Origin::Zero,
            Some((index, extent)) if extent.start == position => Origin::Given(index),
            _ if id != previous_id => Origin::Zero,
            _ if token > 0 => Origin::Carried,
            _ if inputs.restart => Origin::Zero,
            _ => Origin::Given(row),
        };
        let origin = match origin {
            Origin::Given(_) if inputs.given_states().is_none() => Origin::Zero,
            other => other,
        };
        previous_id = id;
        let closes = ends.holding(position).filter(|(_, extent)| extent.end == position + 1);
        let closes = closes.map(|(index, _)| index);
        let open = chunks.last_mut().filter(|last| {
            let room = origin == Origin::Carried && last.tokens.len() < CHUNK;
            last.closes.is_none() && last.padding == padding && (padding || room)
        });
        match open {
            Some(last) => (last.tokens.end, last.closes) = (token + 1, closes),
            None => chunks.push(Chunk { tokens: token..token + 1, origin, padding, closes }),
        }
    }
    chunks
}
