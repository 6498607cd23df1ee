//! The plan of backward.h: where to cut the rows, the adjoints there, the gradients and their sums.

use super::{
    Dense, DenseInputs, LEAST_CHANNELS, PLANE_BYTES, PLANE_STATES, UNIT, WAVE, WAVES, Walk,
    fitting, is_built_for,
};
use crate::error::Result;
use crate::gpu::{Array, Device, Divisor, Kernel, Launch, Scratch, View, to_i32};
use crate::kernel_params;
use crate::ops::reduce::{Partials, reduce};
use crate::ops::scan::gpu::ScanBackwardTensors;
use crate::ops::scan::{Backward, CHECKPOINT_STEPS, Inputs};
use crate::tensor::DType;

/// The channels of a wave, and of a block.
const WAVE_CHANNELS: usize = 16;
const CHANNELS: usize = WAVES * WAVE_CHANNELS;
/// The blocks whose registers fit a compute unit.
const RESIDENT: usize = 2;
/// `Stage` and `Turn` in backward.h.
const STAGE_BYTES: usize = CHECKPOINT_STEPS * PLANE_BYTES
    + 128
    + 4 * CHANNELS * PLANE_STATES
    + 4 * WAVES * 2 * PLANE_STATES * (CHECKPOINT_STEPS + 4);
const TURN_BYTES: usize = 6 * 4 * CHANNELS;

kernel_params! {
    /// A job is one chunk of every `workers`-th row.
    struct DenseBackwardParams {
        inputs: DenseInputs,
        tensors: ScanBackwardTensors,
        /// (batch, chunks - 1, dim, dstate): the adjoint after each chunk but the last.
        adjoints: View<4>,
        /// Each block's records, where shared memory is too small for them.
        turns: View<1>,
        /// Partial sums for each job: of `dA`, and of the gradients of `D` and `delta_bias`.
        da: View<3>,
        channel_sums: Array<View<2>, 2>,
        /// Partial sums of `dB` and `dC`, one for each two blocks of a group's channels.
        dbc: Array<View<2>, 2>,
        workers: Divisor,
        batch: i32,
        /// The steps of a row's first chunk, and of each other.
        head_steps: i32,
        tail_steps: i32,
        rounds: i32,
        /// The turns of a round: a power of two.
        turns_each: i32,
        /// A wave's shared memory for one tile of tokens.
        tile_bytes: i32,
    }
}

const fn kernel(name: &'static str, function: &'static str) -> Kernel {
    Kernel::new::<DenseBackwardParams>(name, function, (WAVES * WAVE) as u32, RESIDENT as u32)
        .only(is_built_for)
}

/// With its records in global memory, and in shared memory.
pub static KERNELS: [Kernel; 2] = [
    kernel("scan_dense_backward_large", "dense::backward<false>"),
    kernel("scan_dense_backward", "dense::backward<true>"),
];

/// A row's chunks, in tiles: one of `head`, and then as many of `tail` as it takes.
#[derive(Clone, Copy, Debug)]
struct Cuts {
    head: usize,
    tail: usize,
}

impl Cuts {
    fn chunks(self, tiles: usize) -> usize {
        1 + (tiles - self.head).div_ceil(self.tail)
    }

    /// The cuts that end soonest, for `blocks` blocks a chunk. `walk` is what finding the adjoints
    /// costs for each tile of so many tails, where a block's tile costs 1.
    ///
    /// Blocks start in order, so short tails fill the places that the last heads leave free.
    fn best(
        tiles: usize,
        blocks: usize,
        units: usize,
        resident: usize,
        walk: impl Fn(usize) -> f64,
    ) -> Self {
        let places = units * resident;
        let length = |tiles: usize| tiles as f64 + 0.5;
        // A block that has a unit to itself runs faster.
        let rounds = |blocks: usize| match blocks % places {
            last if 0 < last && last <= units && resident > 1 => (blocks / places) as f64 + 0.7,
            _ => blocks.div_ceil(places) as f64,
        };
        let even = (1..=tiles.min(64)).map(|chunks| {
            let cuts = Self { head: tiles.div_ceil(chunks), tail: tiles.div_ceil(chunks) };
            (cuts, rounds(blocks.saturating_mul(cuts.chunks(tiles))) * length(cuts.head))
        });
        let free = places - blocks % places;
        let uneven = (1..=8).filter_map(|tails: usize| {
            let turns = blocks.saturating_mul(tails).div_ceil(free);
            let tail = tiles / tails.saturating_add(turns);
            let cuts = Self { head: tiles - tails * tail, tail };
            let last = length(cuts.head).max(turns as f64 * length(tail));
            (tail > 0 && free < places)
                .then(|| (cuts, (blocks / places) as f64 * length(cuts.head) + last))
        });
        let total = |(cuts, time): (Self, f64)| match cuts.chunks(tiles) - 1 {
            0 => (cuts, time),
            tails => (cuts, time + 0.6 + walk(tails) * length(cuts.tail)),
        };
        let best = even.chain(uneven).map(total).min_by(|a, b| a.1.total_cmp(&b.1));
        best.map_or(Self { head: tiles, tail: tiles }, |(cuts, _)| cuts)
    }
}

/// The backward pass of a problem.
pub struct Gradients {
    dense: Dense,
    is_resident: bool,
}

impl Gradients {
    /// None if the general kernels must take the problem.
    pub fn new(problem: &Backward, device: &Device) -> Option<Self> {
        // The padding of a checkpoint is unset, and a round would read it.
        if problem.inputs.dstate > 2 && !problem.inputs.dstate.is_multiple_of(4) {
            return None;
        }
        let others = problem.further_tokens();
        // With many states the copy pays for narrow groups too, and saves up to a quarter.
        let least = if problem.inputs.dstate > 16 { 8 } else { LEAST_CHANNELS };
        let dense = Dense::new(&problem.inputs, &others, problem.checkpoints, least, device)?;
        let mut plan = Self { dense, is_resident: false };
        let without = plan.resident_blocks(device);
        plan.is_resident = true;
        plan.is_resident = plan.resident_blocks(device) == without && plan.turns_each() > 1;
        (without > 0).then_some(plan)
    }

    fn rounds(&self) -> usize {
        self.dense.inputs.dstate.div_ceil(PLANE_STATES)
    }

    fn turns_each(&self) -> usize {
        self.dense.inputs.dstate.next_power_of_two().min(PLANE_STATES)
    }

    fn tile_bytes(&self) -> usize {
        4 * 2 * self.dense.window_bytes(CHECKPOINT_STEPS)
    }

    fn turn_bytes(&self) -> usize {
        (self.rounds() * PLANE_STATES + 1) * TURN_BYTES
    }

    fn shared(&self) -> usize {
        let turns = if self.is_resident { self.turn_bytes() } else { 0 };
        2 * (STAGE_BYTES + WAVES * self.tile_bytes()) + turns
    }

    fn resident_blocks(&self, device: &Device) -> usize {
        fitting(device, self.shared()).min(RESIDENT)
    }

    fn cuts(&self, blocks: usize, device: &Device) -> Cuts {
        let tiles = self.dense.inputs.seqlen.div_ceil(CHECKPOINT_STEPS);
        // A block's cycles for each step.
        let cycles = 34.0 * (self.rounds() * self.turns_each()) as f64 + 170.0;
        let walk = |tails| {
            let walk =
                Walk::reverse(self.dense, tails, device).and_then(|walk| walk.cycles(device));
            walk.map_or(f64::INFINITY, |walk| walk / cycles)
        };
        Cuts::best(tiles, blocks, device.compute_units as usize, self.resident_blocks(device), walk)
    }

    /// `problem` has its checkpoints, if it is long enough for any.
    pub fn plan(
        &self,
        problem: &Backward,
        device: &Device,
        scratch: &mut dyn Scratch,
    ) -> Result<Vec<Launch>> {
        let Inputs { batch, dim, seqlen, dstate, .. } = problem.inputs;
        let (groups, group_blocks) = (self.dense.groups, self.dense.group_blocks(CHANNELS));
        let channel_blocks = groups * group_blocks;
        // Very many rows share workers, or their partial sums would outgrow the inputs.
        let enough = (16 * RESIDENT * device.compute_units as usize).div_ceil(channel_blocks);
        let workers = batch.div_ceil(batch.div_ceil(enough));
        let cuts = self.cuts(workers * channel_blocks, device);
        let chunks = cuts.chunks(seqlen.div_ceil(CHECKPOINT_STEPS));
        let steps = [cuts.head, cuts.tail].map(|tiles| tiles * CHECKPOINT_STEPS);

        let mut launches = Vec::new();
        let reverse = (chunks > 1).then(|| Walk::reverse(self.dense, chunks - 1, device)).flatten();
        let tile = reverse.as_ref().map_or([PLANE_STATES, CHECKPOINT_STEPS], Walk::tile);
        let pairs = group_blocks.div_ceil(2);
        let floats = pairs * batch * groups * dstate * seqlen;
        let sums = scratch.tensor("partial sums", DType::F32, &[2, floats.next_multiple_of(4)])?;
        let staged = self.dense.stage(tile, Some(sums.merged(1)), scratch, &mut launches)?;
        let jobs = workers * chunks;
        let da = scratch.tensor("partial sums", DType::F32, &[jobs, dim, dstate])?;
        // A job reads its adjoints first and writes its share of dA last, so they can share room.
        let adjoints = if workers == batch && dstate.is_multiple_of(4) {
            da.unflatten(0, chunks, batch).narrow(0, 0..chunks - 1).transpose(0, 1)
        } else {
            let shape = [batch, chunks - 1, dim, dstate.next_multiple_of(4)];
            scratch.tensor("adjoints", DType::F32, &shape)?
        };
        if let Some(reverse) = reverse {
            reverse.find_adjoints(problem, [staged, adjoints], steps, scratch, &mut launches)?;
        }

        let blocks = jobs * channel_blocks;
        let words = if self.is_resident { 0 } else { blocks * self.turn_bytes() / 4 };
        let turns = scratch.tensor("records", DType::F32, &[words])?;
        let mut partials = Partials::new(scratch);
        partials.pairs.push((da, problem.da));
        let dbc = [0, 1].map(|which| {
            let sums =
                sums.select(0, which).narrow(0, 0..floats).unflatten(0, pairs, floats / pairs);
            partials.pairs.push((sums, *[problem.db, problem.dc][which].tensor()));
            sums
        });
        let channel_sums = [
            partials.of(problem.dd, &[jobs, dim])?,
            partials.of(problem.ddelta_bias, &[jobs, dim])?,
        ];
        let mut params = DenseBackwardParams {
            inputs: self.dense.for_kernel(staged, WAVE_CHANNELS)?,
            tensors: problem.into(),
            adjoints: adjoints.into(),
            turns: turns.into(),
            da: da.into(),
            channel_sums: Array(channel_sums.map(View::from)),
            dbc: Array(dbc.map(View::from)),
            workers: Divisor::new("batch", workers)?,
            batch: to_i32("batch", batch)?,
            head_steps: steps[0] as i32,
            tail_steps: steps[1] as i32,
            rounds: self.rounds() as i32,
            turns_each: self.turns_each() as i32,
            tile_bytes: self.tile_bytes() as i32,
        };
        params.inputs.tokens.0[3] = problem.dout.into();
        let kernel = &KERNELS[usize::from(self.is_resident)];
        let launch = Launch::new(&UNIT, kernel, blocks, WAVES * WAVE, self.shared(), &params)?;
        launches.push(launch.spread_evenly());
        launches.push(reduce(device, &partials.pairs)?);
        Ok(launches)
    }
}
