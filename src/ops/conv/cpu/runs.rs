//! The runs of a batch, and the inputs around them.

use std::ops::Range;

use super::pieces;
use crate::cpu::tiles::read_tile;
use crate::ops::conv::inputs::Stream;
use crate::tensor::Tensor;

/// Neighbouring tokens of one row that share a history. It may be empty.
#[derive(Clone)]
pub struct Run {
    pub row: usize,
    pub tokens: Range<usize>,
    pub padding: bool,
    /// The slots of the state before it and the state after it.
    pub opens: Option<usize>,
    pub closes: Option<usize>,
}

impl Run {
    fn stateless(row: usize, tokens: Range<usize>, padding: bool) -> Self {
        Self { row, tokens, padding, opens: None, closes: None }
    }

    pub fn len(&self) -> isize {
        self.tokens.len() as isize
    }

    /// The (tokens, channels) view of `tensor` (batch, dim, seqlen) at `times` since the run began.
    pub fn view(&self, tensor: &Tensor, channels: &Range<usize>, times: Range<usize>) -> Tensor {
        let start = self.tokens.start;
        tile_of(tensor, self.row, channels, start + times.start..start + times.end)
    }

    /// Fills a row of `to` for each of `times`, which may be negative: zero outside the run.
    pub fn read(
        &self,
        tensor: &Tensor,
        channels: &Range<usize>,
        times: Range<isize>,
        to: &mut [f32],
        pitch: usize,
    ) {
        let (inside, skipped) = common(&times, 0..self.len());
        to[..skipped * pitch].fill(0.0);
        to[(skipped + inside.len()) * pitch..times.len() * pitch].fill(0.0);
        if !inside.is_empty() {
            read_tile(&self.view(tensor, channels, inside), &mut to[skipped * pitch..], pitch);
        }
    }

    /// [`Self::read`] of `x`, with the initial state before the run.
    pub fn read_inputs(
        &self,
        stream: &Stream,
        channels: &Range<usize>,
        times: Range<isize>,
        to: &mut [f32],
        pitch: usize,
    ) {
        self.read(&stream.tokens.x, channels, times.clone(), to, pitch);
        if let Some((states, slot)) = stream.initial.zip(self.opens) {
            let (columns, skipped) = common(&times, -(states.shape()[2] as isize)..0);
            let state = tile_of(&states, slot, channels, columns);
            read_tile(&state, &mut to[skipped * pitch..], pitch);
        }
    }
}

/// The part of `source` within `times`, counted from the start of `source`, and how many of `times`
/// come before it.
pub fn common(times: &Range<isize>, source: Range<isize>) -> (Range<usize>, usize) {
    let (start, end) = (times.start.max(source.start), times.end.min(source.end));
    if start >= end {
        return (0..0, 0);
    }
    let within = (start - source.start) as usize..(end - source.start) as usize;
    (within, (start - times.start) as usize)
}

/// The (times, channels) view of one row of a (rows, dim, time) tensor.
pub fn tile_of(
    tensor: &Tensor,
    row: usize,
    channels: &Range<usize>,
    times: Range<usize>,
) -> Tensor {
    tensor.select(0, row).narrow(0, channels.clone()).narrow(1, times).transpose(0, 1)
}

/// The ranges that `offsets` cuts out of `total` tokens. They never overlap, whatever it holds.
pub fn ranges(offsets: &Tensor, total: usize) -> impl Iterator<Item = Range<usize>> {
    let at = move |index| offsets.get_index(&[index]).clamp(0, total as i64) as usize;
    (1..offsets.shape()[0]).scan(at(0), move |start, index| {
        let range = *start..at(index).max(*start);
        *start = range.end;
        Some(range)
    })
}

/// Runs that cover every token once. One opens each sequence's state, and one closes it.
pub fn runs(stream: &Stream) -> Vec<Run> {
    let tokens = &stream.tokens;
    let mut runs = Vec::new();
    let Some(offsets) = &tokens.cu_seqlens else {
        for row in 0..tokens.batch {
            let first = runs.len();
            runs.extend(runs_of_row(stream, row));
            runs[first].opens = Some(row);
            runs[first..].iter_mut().rfind(|run| !run.padding).expect("one is real").closes =
                Some(row);
        }
        return runs;
    };
    let mut covered = 0;
    for (sequence, range) in ranges(offsets, tokens.batch * tokens.seqlen).enumerate() {
        runs.extend(by_row(covered..range.start, tokens.seqlen, true));
        covered = range.end;
        let first = runs.len();
        runs.extend(by_row(range, tokens.seqlen, false));
        if runs.len() == first {
            runs.push(Run::stateless(0, 0..0, false));
        }
        let slot = stream.slots.get(sequence);
        let resumes = stream.resumes.is_none_or(|flags| flags.get_index(&[sequence]) != 0);
        runs[first].opens = slot.filter(|_| resumes);
        runs.last_mut().expect("one was added").closes = slot;
    }
    runs.extend(by_row(covered..tokens.batch * tokens.seqlen, tokens.seqlen, true));
    runs
}

/// Positions among all tokens, as a run in each row that they touch.
fn by_row(positions: Range<usize>, seqlen: usize, padding: bool) -> impl Iterator<Item = Run> {
    let Range { start, end } = positions;
    let rows = if start < end { start / seqlen..end.div_ceil(seqlen) } else { 0..0 };
    rows.map(move |row| {
        let tokens = start.saturating_sub(row * seqlen)..seqlen.min(end - row * seqlen);
        Run::stateless(row, tokens, padding)
    })
}

/// The runs of a row without `cu_seqlens`. The first is not padding, if need be by being empty.
fn runs_of_row(stream: &Stream, row: usize) -> Vec<Run> {
    let seqlen = stream.tokens.seqlen;
    let Some(seq_idx) = &stream.tokens.seq_idx else {
        return vec![Run::stateless(row, 0..seqlen, false)];
    };
    let mut runs = vec![Run::stateless(row, 0..0, false)];
    let mut current = None;
    for t in 0..seqlen {
        let id = seq_idx.get_index(&[row, t]);
        if current.map_or(id < 0, |current| current != id) {
            runs.push(Run::stateless(row, t..t, id < 0));
        }
        current = Some(id);
        runs.last_mut().expect("it starts with one").tokens.end = t + 1;
    }
    runs
}

/// Some tokens of a run, counted from its start.
pub type Span<'a> = (&'a Run, Range<usize>);

/// Every run in pieces of at most `size` tokens.
pub fn spans(runs: &[Run], size: usize) -> Vec<Span<'_>> {
    let of_run = |run| pieces(0..Run::len(run) as usize, size).map(move |times| (run, times));
    runs.iter().flat_map(of_run).collect()
}

/// The spans of one `group` of `size`, each with the one after it in the group.
pub fn group_of<'a>(
    spans: &'a [Span<'a>],
    group: usize,
    size: usize,
) -> impl Iterator<Item = (&'a Span<'a>, Option<&'a Span<'a>>)> {
    let own = spans.chunks(size).nth(group).unwrap_or_default();
    own.iter().enumerate().map(|(index, span)| (span, own.get(index + 1)))
}
