//! Turns offsets, ids and slots into plain lists of what to scan, and where states come and go.

use std::ops::Range;

use super::STEPS;
use crate::ops::scan::{CHECKPOINT_STEPS, Inputs, Pool, PrefixCache};
use crate::tensor::Tensor;

/// Steps of one row that neither restart the state nor store it before their end.
pub struct Piece {
    pub row: usize,
    pub steps: Range<usize>,
    /// Whether the state is zeroed first, as it is for all padding.
    pub restarts: bool,
    pub padding: bool,
    /// The slot that gets the state afterwards.
    pub stores: Option<usize>,
}

impl Piece {
    /// The (dim, state) checkpoint before this piece, if there is a place for one.
    pub fn checkpoint(&self, checkpoints: &Tensor) -> Option<Tensor> {
        let index = (self.steps.start / CHECKPOINT_STEPS).checked_sub(1)?;
        let on_grid = self.steps.start.is_multiple_of(STEPS);
        on_grid.then(|| checkpoints.select(0, self.row).select(0, index))
    }
}

#[derive(Default)]
pub struct Sequence {
    /// None for the padding before the first offset and after the last.
    pub index: Option<usize>,
    /// The slots of the start state and of the end state.
    pub start: Option<usize>,
    pub end: Option<usize>,
    pub pieces: Vec<Piece>,
}

/// Every position, once. `pool` comes with its number of slots.
pub fn schedule(inputs: &Inputs, pool: Option<(Pool, usize)>) -> Vec<Sequence> {
    let total = inputs.batch * inputs.seqlen;
    let mut least = 0;
    let offsets = (0..=inputs.sequences).map(|index| {
        let Some(offsets) = inputs.cu_seqlens else { return index * inputs.seqlen };
        least = offsets.get_index(&[index]).clamp(least, total as i64);
        least as usize
    });
    let offsets: Vec<usize> = offsets.collect();
    let mut sequences = Vec::with_capacity(offsets.len() + 1);
    for (index, ends) in offsets.windows(2).enumerate() {
        let request = pool.map(|(pool, slots)| Request { pool, slots, index });
        let (start, end) = request.map_or((Some(index), Some(index)), |request| request.slots());
        let blocks = request.map_or(Vec::new(), |request| request.blocks(ends[0]..ends[1]));
        let pieces = pieces(inputs, ends[0]..ends[1], false, &blocks);
        sequences.push(Sequence { index: Some(index), start, end, pieces });
    }
    for unused in [0..offsets[0], offsets[inputs.sequences]..total] {
        if !unused.is_empty() {
            sequences
                .push(Sequence { pieces: pieces(inputs, unused, true, &[]), ..Default::default() });
        }
    }
    sequences
}

/// `stores` are rising positions before which the state goes to a slot.
fn pieces(
    inputs: &Inputs,
    positions: Range<usize>,
    unused: bool,
    stores: &[(usize, usize)],
) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut stores = stores.iter().copied().peekable();
    let mut position = positions.start;
    while position < positions.end {
        let (row, start) = (position / inputs.seqlen, position % inputs.seqlen);
        let limit = stores.peek().map_or(positions.end, |&(before, _)| before);
        let mut end =
            (start + 1).next_multiple_of(STEPS).min(inputs.seqlen).min(start + limit - position);
        let (mut restarts, mut padding) = (unused, unused);
        if let Some(ids) = inputs.seq_idx {
            let id = |step| ids.get_index(&[row, step]);
            end = (start + 1..end).find(|&step| id(step) != id(start)).unwrap_or(end);
            padding = id(start) < 0;
            restarts = padding || start > 0 && id(start - 1) != id(start);
        }
        // No sequence may cross into the next row. One that does starts again there.
        restarts |= start == 0 && position > positions.start;
        position += end - start;
        let stores = stores.next_if(|&(before, _)| before == position).map(|(_, slot)| slot);
        pieces.push(Piece { row, steps: start..end, restarts, padding, stores });
    }
    pieces
}

/// One sequence's view of a pool.
#[derive(Clone, Copy)]
struct Request {
    pool: Pool,
    slots: usize,
    index: usize,
}

fn bounded(index: i64, count: usize) -> Option<usize> {
    usize::try_from(index).ok().filter(|&index| index < count)
}

impl Request {
    fn own(&self, tensor: Tensor) -> i64 {
        tensor.get_index(&[self.index])
    }

    fn slot(&self, column: i64) -> Option<usize> {
        let Some(table) = self.pool.slots else { return Some(self.index) };
        let slot = table.get_index(&[self.index, bounded(column, table.shape()[1])?]);
        bounded(slot, self.slots).filter(|_| Some(slot) != self.pool.null_slot)
    }

    /// The slots of the start state and of the end state.
    fn slots(&self) -> (Option<usize>, Option<usize>) {
        let cache = self.pool.prefix_cache;
        let (start, end) =
            cache.map_or((0, 0), |cache| (self.own(cache.initial), self.own(cache.last)));
        let resumes = self.pool.resumes.is_some_and(|flags| self.own(flags) != 0);
        (self.slot(start).filter(|_| resumes), self.slot(end))
    }

    /// The end and the slot of each block that closes before the sequence does.
    fn blocks(&self, positions: Range<usize>) -> Vec<(usize, usize)> {
        let Some(cache) = self.pool.prefix_cache else { return Vec::new() };
        let first = self.first_chunk_len(&cache).unwrap_or(usize::MAX).min(cache.block_size);
        let ends = (positions.start.saturating_add(first)..positions.end).step_by(cache.block_size);
        let slot = |block| self.slot(self.own(cache.first).saturating_add(block));
        ends.zip(0..).filter_map(|(end, block)| Some((end, slot(block)?))).collect()
    }

    fn first_chunk_len(&self, cache: &PrefixCache) -> Option<usize> {
        let [offsets, last_chunks] = cache.chunks?;
        let before = self.index.checked_sub(1).map_or(-1, |index| last_chunks.get_index(&[index]));
        let chunk = bounded(before.saturating_add(1), offsets.shape()[0] - 1)?;
        let len = offsets.get_index(&[chunk + 1]).saturating_sub(offsets.get_index(&[chunk]));
        usize::try_from(len).ok().filter(|&len| len > 0)
    }
}
