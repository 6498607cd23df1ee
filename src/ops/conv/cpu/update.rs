//! Decode steps. A task takes a block of channels through every request, so two requests that
//! name one slot never race.

use std::ops::Range;

use super::pieces;
use super::runs::{ranges, tile_of};
use super::taps::Taps;
use crate::cpu::Buffer;
use crate::cpu::simd::{LANES, padded};
use crate::cpu::threads::for_each_with;
use crate::cpu::tiles::{read_tile, write_tile, zero_tile};
use crate::error::Result;
use crate::ops::conv::update::{Layout, Update};

/// Floats to aim for in the tile of a state and its new tokens.
const TILE: usize = 4096;

struct Workspace<'a> {
    problem: &'a Update,
    pitch: usize,
    taps: Taps,
    /// The state's columns that matter, oldest first, and then the new tokens.
    stream: Buffer,
    out: Buffer,
}

/// The columns of a ring of `size`, from `start` on, as two ranges.
fn wrapped(start: usize, size: usize) -> [Range<usize>; 2] {
    [start..size, 0..start]
}

impl Workspace<'_> {
    /// The columns that a request reads, and those that take the stream from a given row on.
    fn columns(
        &self,
        request: usize,
        count: usize,
    ) -> ([Range<usize>; 2], [Range<usize>; 2], usize) {
        let (size, history) = (self.problem.state.shape()[2], self.problem.filter.history());
        match self.problem.layout {
            Layout::Queue => (wrapped(0, size), wrapped(0, size), count),
            Layout::Ring(positions) => {
                let ring = size.max(1);
                let start = positions.get_index(&[request]).rem_euclid(ring as i64) as usize;
                (wrapped(start, size), wrapped((start + count) % ring, size), count)
            }
            Layout::Speculative(counts) => {
                let accepted = counts.get_index(&[request]).clamp(1, (size - history + 1) as i64);
                let start = accepted as usize - 1;
                ([start..start + history, 0..0], [0..size.min(history + count - 1), 0..0], 1)
            }
        }
    }

    fn step(&mut self, request: usize, row: usize, times: Range<usize>, channels: &Range<usize>) {
        let (problem, pitch, count) = (self.problem, self.pitch, times.len());
        let out = tile_of(&problem.out, row, channels, times.clone());
        let Some(slot) = problem.slots.get(request) else {
            // SAFETY: `out` is writable, and a task has its channels to itself.
            return unsafe { zero_tile(&out) };
        };
        let state =
            |columns: &Range<usize>| tile_of(&problem.state, slot, channels, columns.clone());
        let (read, written, mut first) = self.columns(request, count);
        let mut rows = 0;
        for columns in read.iter().filter(|columns| !columns.is_empty()) {
            read_tile(&state(columns), &mut self.stream[rows * pitch..], pitch);
            rows += columns.len();
        }
        let x = tile_of(&problem.x, row, channels, times);
        read_tile(&x, &mut self.stream[rows * pitch..], pitch);
        let window = &self.stream[(rows - problem.filter.history()) * pitch..];
        self.taps.convolve(window, &mut self.out[..count * pitch]);
        // SAFETY: as above.
        unsafe { write_tile(&out, &self.out, pitch) };
        for columns in written.iter().filter(|columns| !columns.is_empty()) {
            // SAFETY: the state is writable, and a task has its channels of every slot to itself.
            unsafe { write_tile(&state(columns), &self.stream[first * pitch..], pitch) };
            first += columns.len();
        }
    }
}

pub fn update(problem: &Update, threads: usize) -> Result<()> {
    let [_, dim, seqlen] = problem.x.dims("")?;
    let requests: Vec<_> = match &problem.offsets {
        Some(offsets) => ranges(offsets, seqlen).map(|times| (0, times)).collect(),
        None => (0..problem.requests).map(|row| (row, 0..seqlen)).collect(),
    };
    let longest = requests.iter().map(|(_, times)| times.len()).max().unwrap_or(0);
    let rows = (problem.state.shape()[2] + longest).max(1);
    let pitch = padded((TILE / rows).min(dim).max(LANES));
    let workspace = || {
        let (stream, out) = (Buffer::zeros(&[rows, pitch])?, Buffer::zeros(&[longest, pitch])?);
        Ok(Workspace { problem, pitch, taps: Taps::new(problem.filter, pitch)?, stream, out })
    };
    let work = requests.len() * dim * rows;
    for_each_with(threads, work, pieces(0..dim, pitch), workspace, |workspace, channels| {
        workspace.taps.load(&channels);
        for (request, (row, times)) in requests.iter().enumerate() {
            if !times.is_empty() {
                workspace.step(request, *row, times.clone(), &channels);
            }
        }
    })
}
