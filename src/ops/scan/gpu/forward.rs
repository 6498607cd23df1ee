//! The general forward plan: how many lanes share a channel's steps.

use super::{MOST_STATES, ScanInputs, THREADS, Tiling, coefficient_floats};
use crate::error::{Error, Result};
use crate::gpu::{Array, Device, Kernel, Launch, Unit, View};
use crate::kernel_params;
use crate::ops::scan::{Forward, Inputs, Pool};
use crate::tensor::Tensor;

const LANE_STEPS: usize = 16;

kernel_params! {
    /// [`Pool`]. Without one, sequence `i` starts from state `i` and ends in state `i`.
    struct ScanPool {
        slots: View<2>,
        resumes: View<1>,
        initial: View<1>,
        first: View<1>,
        last: View<1>,
        chunk_offsets: View<1>,
        last_chunks: View<1>,
        size: i64,
        columns: i64,
        chunks: i64,
        null_slot: i64,
        /// Zero without a prefix cache.
        block_size: i64,
        in_use: bool,
        indexed: bool,
    }
}

kernel_params! {
    struct ScanForwardParams {
        inputs: ScanInputs,
        /// The output, and the same before the gate.
        outputs: Array<View<3>, 2>,
        start_states: View<4>,
        end_states: View<4>,
        checkpoints: View<4>,
        step_sums: View<2>,
        pool: ScanPool,
        /// The shared memory before the states.
        room_floats: i32,
    }
}

const fn kernel(name: &'static str, function: &'static str, min_blocks: u32) -> Kernel {
    Kernel::new::<ScanForwardParams>(name, function, THREADS as u32, min_blocks)
}

static WIDE: Kernel = kernel("scan_forward_4", "scan::forward<float, 4, false>", 4);
static MIDDLE: Kernel = kernel("scan_forward_16", "scan::forward<float, 16, false>", 4);
static LONG: Kernel = kernel("scan_forward_32", "scan::forward<float, 32, false>", 3);
static CONSTANT: Kernel = kernel("scan_forward_constant", "scan::forward<float, 16, true>", 3);
static COMPLEX: Kernel =
    kernel("scan_forward_complex", "scan::forward<scan::Complex, 16, true>", 2);

pub static UNIT: Unit = Unit {
    name: "scan_forward",
    header: "scan/forward.h",
    kernels: &[&WIDE, &MIDDLE, &LONG, &CONSTANT, &COMPLEX],
};

/// One way to run a problem.
struct Shape {
    kernel: &'static Kernel,
    lanes: usize,
    tiling: Tiling,
    state_block: usize,
    room_floats: usize,
    shared: usize,
}

impl Shape {
    /// None if the states do not fit in shared memory.
    fn new(
        problem: &Forward,
        device: &Device,
        kernel: &'static Kernel,
        lanes: usize,
    ) -> Option<Self> {
        let inputs = &problem.inputs;
        let (channels, steps) = (THREADS / lanes, lanes * LANE_STEPS);
        let (record, least) = if inputs.is_usual() { (2, 4) } else { (inputs.parts, 1) };
        let states = channels * (inputs.dstate | 1) * record;
        // Half the lanes collect a checkpoint, with a gap after each one's states.
        let collected = THREADS / 2 * inputs.parts;
        let per_state = coefficient_floats(steps, inputs.parts) + collected;
        let wanted = (device.shared_per_unit / kernel.min_blocks as usize).saturating_sub(1024);
        let fitting = (wanted.min(device.shared_per_block) / 4).saturating_sub(states + collected)
            / per_state;
        let state_block =
            1 << fitting.min(inputs.dstate.next_power_of_two()).clamp(least, MOST_STATES).ilog2();
        let tiling = inputs.tiling(None, &[problem.out, problem.ungated], channels, steps);
        let room_floats = (state_block * per_state + collected).max(2 * tiling.buffer_bytes / 4);
        let shared = 4 * (room_floats + states);
        let shape = Self { kernel, lanes, tiling, state_block, room_floats, shared };
        (shared <= device.shared_per_block).then_some(shape)
    }

    fn blocks(&self, inputs: &Inputs, sequences: usize) -> usize {
        sequences.saturating_mul(inputs.channel_blocks(THREADS / self.lanes))
    }

    /// The time that the busiest compute unit takes, in arbitrary units.
    fn cost(&self, inputs: &Inputs, device: &Device) -> f64 {
        let length = (inputs.batch * inputs.seqlen).div_ceil(inputs.sequences.max(1));
        let tiles = length.div_ceil(self.lanes * LANE_STEPS);
        let blocks = self.blocks(inputs, inputs.sequences).div_ceil(device.compute_units as usize);
        // Each doubling of the lanes adds a round of shuffles, and halves the reuse of B and C.
        let per_tile = 1.0 + self.lanes as f64 / 80.0;
        // Fewer than three blocks leave a unit waiting for memory and for its own results.
        let resident = blocks.min(device.shared_per_unit / self.shared).clamp(1, 3) as f64;
        (tiles * blocks) as f64 * per_tile * (resident + 1.0) / resident
    }
}

pub fn plan(problem: &Forward, device: &Device) -> Result<Launch> {
    let inputs = &problem.inputs;
    let choices: &[_] = match (inputs.is_usual(), inputs.parts) {
        (true, _) => &[(&WIDE, 4), (&MIDDLE, 16), (&LONG, 32)],
        (false, 1) => &[(&CONSTANT, 16)],
        (false, _) => &[(&COMPLEX, 16)],
    };
    let shape = choices
        .iter()
        .filter_map(|&(kernel, lanes)| Shape::new(problem, device, kernel, lanes))
        .min_by(|a, b| a.cost(inputs, device).total_cmp(&b.cost(inputs, device)))
        .ok_or_else(|| Error::value("A", "have at most 512 states on this GPU", inputs.dstate))?;
    let params = ScanForwardParams {
        inputs: inputs.for_kernel(&shape.tiling, shape.state_block)?,
        outputs: Array([problem.out.into(), problem.ungated.into()]),
        start_states: problem.start_states.into(),
        end_states: problem.end_states.into(),
        checkpoints: problem.checkpoints.into(),
        step_sums: problem.step_sums.into(),
        pool: describe_pool(problem.pool, problem.end_states),
        room_floats: shape.room_floats as i32,
    };
    let blocks = shape.blocks(inputs, inputs.ranges());
    Ok(Launch::new(&UNIT, shape.kernel, blocks, THREADS, shape.shared, &params)?.spread_evenly())
}

fn describe_pool(pool: Option<Pool>, states: Option<Tensor>) -> ScanPool {
    let slots = pool.and_then(|pool| pool.slots);
    let cache = pool.and_then(|pool| pool.prefix_cache);
    let chunks = cache.and_then(|cache| cache.chunks);
    ScanPool {
        slots: slots.into(),
        resumes: pool.and_then(|pool| pool.resumes).into(),
        initial: cache.map(|cache| cache.initial).into(),
        first: cache.map(|cache| cache.first).into(),
        last: cache.map(|cache| cache.last).into(),
        chunk_offsets: chunks.map(|[offsets, _]| offsets).into(),
        last_chunks: chunks.map(|[_, last]| last).into(),
        size: states.map_or(0, |states| states.shape()[0] as i64),
        columns: slots.map_or(0, |slots| slots.shape()[1] as i64),
        chunks: chunks.map_or(0, |[offsets, _]| offsets.shape()[0] as i64 - 1),
        null_slot: pool.and_then(|pool| pool.null_slot).unwrap_or(-1),
        // No sequence is this long, and the kernel's sums cannot overflow.
        block_size: cache.map_or(0, |cache| cache.block_size.min(1 << 60) as i64),
        in_use: pool.is_some(),
        indexed: slots.is_some(),
    }
}
