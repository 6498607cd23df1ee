//! The general backward plan: chunk summaries, the scan, and its sums.

use super::{MOST_STATES, ScanBackwardTensors, ScanInputs, THREADS, Tiling, coefficient_floats};
use crate::error::Result;
use crate::gpu::{Device, Divisor, Kernel, Launch, Scratch, Unit, View, to_i32};
use crate::kernel_params;
use crate::ops::reduce::{Partials, reduce};
use crate::ops::scan::{Backward, CHECKPOINT_STEPS, Coefficients, Inputs};
use crate::tensor::DType;

kernel_params! {
    /// A job is one chunk of one sequence. A worker is the blocks that take every `workers`-th job.
    struct ScanBackwardParams {
        inputs: ScanInputs,
        tensors: ScanBackwardTensors,
        /// (workers, dim, states): where a worker's adjoints rest.
        adjoints: View<3>,
        /// (jobs, dim, states): the adjoint before a chunk, if that after it is zero.
        summaries: View<3>,
        /// (jobs, dim, 2): the sum of a chunk's steps, and whether the state restarts in it.
        spans: View<3>,
        /// Partial sums, one for each worker.
        da: View<4>,
        db_constant: View<4>,
        dc_constant: View<4>,
        dd: View<2>,
        dbias: View<2>,
        /// Partial sums, one for each block of a group's channels.
        db: View<5>,
        dc: View<5>,
        chunks: Divisor,
        jobs: i32,
        workers: i32,
    }
}

const fn kernel(name: &'static str, function: &'static str, min_blocks: u32) -> Kernel {
    Kernel::new::<ScanBackwardParams>(name, function, THREADS as u32, min_blocks)
}

/// The kernel that summarises chunks, and the one that makes the gradients.
static USUAL: [Kernel; 2] = [
    kernel("scan_summary", "scan::backward<float, false, true>", 5),
    kernel("scan_backward", "scan::backward<float, false, false>", 2),
];
static CONSTANT: [Kernel; 2] = [
    kernel("scan_summary_constant", "scan::backward<float, true, true>", 3),
    kernel("scan_backward_constant", "scan::backward<float, true, false>", 3),
];
static COMPLEX: [Kernel; 2] = [
    kernel("scan_summary_complex", "scan::backward<scan::Complex, true, true>", 2),
    kernel("scan_backward_complex", "scan::backward<scan::Complex, true, false>", 2),
];

pub static UNIT: Unit = Unit {
    name: "scan_backward",
    header: "scan/backward.h",
    kernels: &[&USUAL[0], &USUAL[1], &CONSTANT[0], &CONSTANT[1], &COMPLEX[0], &COMPLEX[1]],
};

/// The blocks that should share a compute unit.
const RESIDENT: usize = 2;

/// How many states a block holds at once, and the bytes of shared memory that takes.
fn state_block(inputs: &Inputs, device: &Device, tiling: &Tiling) -> (usize, usize) {
    let waves = THREADS / device.wave as usize;
    let bytes = |states: usize| {
        let records = states * tiling.channels * 4 * inputs.parts;
        let rows = states * coefficient_floats(CHECKPOINT_STEPS, inputs.parts);
        let sums = states * waves * 2 * CHECKPOINT_STEPS * inputs.parts;
        4 * (records + rows) + (4 * sums).max(4 * tiling.buffer_bytes)
    };
    let room = (device.shared_per_unit / RESIDENT).min(device.shared_per_block);
    let fitting = [MOST_STATES, 8].into_iter().find(|&states| bytes(states) <= room).unwrap_or(4);
    let states = fitting.min(inputs.dstate.next_multiple_of(4).max(4));
    (states, bytes(states))
}

/// The chunks in a sequence that leave the busiest compute unit with least to do.
fn chunks(inputs: &Inputs, device: &Device, channel_blocks: usize) -> usize {
    let length = (inputs.batch * inputs.seqlen).div_ceil(inputs.sequences.max(1));
    let tiles = length.div_ceil(CHECKPOINT_STEPS);
    let cost = |chunks: usize| {
        let blocks = inputs.sequences.saturating_mul(channel_blocks * chunks);
        let rounds = blocks.div_ceil(device.compute_units as usize).max(1);
        // A block that has a unit to itself takes two thirds of the time that two do.
        let rounds = (rounds / RESIDENT) as f64 + (rounds % RESIDENT) as f64 * 0.7;
        // A summary costs a fifth of the gradients, and starting a chunk half a tile.
        let summaries = 0.2 * (chunks - 1) as f64 / chunks as f64;
        rounds * (tiles.div_ceil(chunks) as f64 * (1.0 + summaries) + 0.5)
    };
    (1..=tiles.clamp(1, 64)).min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(1)
}

pub fn plan(problem: &Backward, device: &Device, scratch: &mut dyn Scratch) -> Result<Vec<Launch>> {
    let inputs = &problem.inputs;
    let Inputs { batch, dim, seqlen, dstate, parts, .. } = *inputs;
    let mut launches = Vec::new();
    let ([summary, main], channels) = match (inputs.is_usual(), parts) {
        (true, _) => (&USUAL, 64),
        (false, 1) => (&CONSTANT, 32),
        (false, _) => (&COMPLEX, 32),
    };
    let channel_blocks = inputs.channel_blocks(channels);
    let outputs = problem.token_outputs();
    let tiling = inputs.tiling(Some(problem.dout), &outputs, channels, CHECKPOINT_STEPS);
    let (states, shared) = state_block(inputs, device, &tiling);
    let chunks = chunks(inputs, device, channel_blocks);
    let jobs = inputs.ranges() * chunks;
    // Very many short sequences share workers, or their partial sums would outgrow the inputs.
    let enough = (16 * RESIDENT * device.compute_units as usize).div_ceil(channel_blocks.max(1));
    let workers = if chunks > 1 { jobs } else { jobs.min(enough) };

    let floats = inputs.checkpoint_shape()[3];
    let summarised = if chunks > 1 { jobs } else { 0 };
    let adjoints = scratch.tensor("adjoints", DType::F32, &[workers, dim, floats])?;
    let summaries = scratch.tensor("summaries", DType::F32, &[summarised, dim, floats])?;
    let spans = scratch.tensor("spans", DType::F32, &[summarised, dim, 2])?;
    let mut partials = Partials::new(scratch);
    let like_a = [workers, dim, dstate, parts];
    let by_block = |of: Coefficients| {
        [channel_blocks / of.groups(), batch, of.groups(), dstate, seqlen * parts]
    };
    let params = ScanBackwardParams {
        inputs: inputs.for_kernel(&tiling, states)?,
        tensors: problem.into(),
        adjoints: adjoints.into(),
        summaries: summaries.into(),
        spans: spans.into(),
        db: partials.of(problem.db.varying(), &by_block(problem.db))?.into(),
        dc: partials.of(problem.dc.varying(), &by_block(problem.dc))?.into(),
        da: partials.of(Some(problem.da), &like_a)?.into(),
        db_constant: partials.of(problem.db.constant(), &like_a)?.into(),
        dc_constant: partials.of(problem.dc.constant(), &like_a)?.into(),
        dd: partials.of(problem.dd, &[workers, dim])?.into(),
        dbias: partials.of(problem.ddelta_bias, &[workers, dim])?.into(),
        chunks: Divisor::new("the number of chunks", chunks)?,
        jobs: to_i32("the number of sequences", jobs)?,
        workers: workers as i32,
    };
    let blocks = workers * channel_blocks;
    if chunks > 1 {
        let params = ScanBackwardParams { adjoints: summaries.into(), ..params };
        launches
            .push(Launch::new(&UNIT, summary, blocks, THREADS, shared, &params)?.spread_evenly());
    }
    launches.push(Launch::new(&UNIT, main, blocks, THREADS, shared, &params)?.spread_evenly());
    launches.push(reduce(device, &partials.pairs)?);
    Ok(launches)
}
