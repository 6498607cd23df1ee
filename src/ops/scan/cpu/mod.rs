//! The selective scan on the CPU.
//!
//! A vector's lanes are neighbouring channels: a *strip*. Time is cut into *pieces*, and within a
//! piece one element of the state at a time is carried through every step, in registers. A task
//! owns some sequences and a block of strips, which share each piece's `B` and `C`.

mod adjoint;
mod backward;
mod forward;
mod number;
mod schedule;
mod strip;

use std::ops::Range;

pub use backward::backward;
pub use forward::forward;

use super::{CHECKPOINT_STEPS, Inputs};
use crate::cpu::simd::LANES;

/// The most steps in a piece. Only the checkpoints between pieces are used.
const STEPS: usize = 2 * CHECKPOINT_STEPS;

struct Task {
    /// Which run of sequences, and which block of channels.
    run: usize,
    block: usize,
    sequences: Range<usize>,
    channels: Range<usize>,
}

impl Task {
    fn strips(&self) -> impl Iterator<Item = Range<usize>> {
        let end = self.channels.end;
        self.channels.clone().step_by(LANES).map(move |start| start..end.min(start + LANES))
    }
}

/// How sequences and channels are dealt to tasks.
#[derive(Clone, Copy)]
struct Tasks {
    sequences: usize,
    runs: usize,
    /// Channels come in `cells` of `cell`, each within one group of `B` and one of `C`.
    cell: usize,
    cells: usize,
    blocks_per_cell: usize,
}

impl Tasks {
    /// At least `wanted` tasks if there is work enough, in at most `most_runs` runs of sequences.
    fn new(inputs: &Inputs, sequences: usize, most_runs: usize, wanted: usize) -> Self {
        let (mut cell, mut rest) = (inputs.dim / inputs.b.groups(), inputs.dim / inputs.c.groups());
        while rest > 0 {
            (cell, rest) = (rest, cell % rest);
        }
        let cells = inputs.dim.checked_div(cell).unwrap_or(0);
        // Each block has its own partial dB and dC, which must stay small beside its du.
        let fewest = cell.div_ceil((4 * inputs.dstate).max(256));
        let runs = (4 * wanted).div_ceil((cells * fewest).max(1)).min(most_runs).min(sequences);
        let blocks = wanted.div_ceil((cells * runs).max(1)).max(fewest);
        Self { sequences, runs, cell, cells, blocks_per_cell: blocks.min(cell.div_ceil(LANES)) }
    }

    fn blocks(self) -> usize {
        self.cells * self.blocks_per_cell
    }

    fn most_strips(self) -> usize {
        self.cell.div_ceil(LANES).div_ceil(self.blocks_per_cell.max(1))
    }

    fn iter(self) -> impl ExactSizeIterator<Item = Task> + Send {
        let Self { sequences, runs, cell, blocks_per_cell, .. } = self;
        (0..runs * self.blocks()).map(move |index| {
            let (run, block) = (index / self.blocks(), index % self.blocks());
            let (base, within) = (block / blocks_per_cell * cell, block % blocks_per_cell);
            let first =
                |i: usize| base + cell.min(i * cell.div_ceil(LANES) / blocks_per_cell * LANES);
            let sequences = run * sequences / runs..(run + 1) * sequences / runs;
            Task { run, block, sequences, channels: first(within)..first(within + 1) }
        })
    }
}

/// What a call costs, in units of one element of a streaming operator.
fn work(inputs: &Inputs) -> usize {
    let steps = inputs.batch * inputs.seqlen + inputs.sequences;
    (steps * inputs.dim).saturating_mul(inputs.dstate / 2 + 4)
}
