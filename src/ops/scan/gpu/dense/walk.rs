//! The plan of walk.h: how many lanes share a channel's states.

use super::chain::chain;
use super::{
    Dense, DenseInputs, LEAST_CHANNELS, PLANE_BYTES, PLANE_STATES, RUN, UNIT, WAVE, WAVES, fitting,
    is_built_for,
};
use crate::error::Result;
use crate::gpu::{Array, Device, Divisor, Kernel, Launch, Scratch, View};
use crate::kernel_params;
use crate::ops::scan::{Backward, Forward, Inputs};
use crate::tensor::{DType, Tensor};

/// The blocks whose registers fit a compute unit.
const RESIDENT: usize = 4;

kernel_params! {
    struct DenseWalkParams {
        inputs: DenseInputs,
        /// The output, and the same before the gate.
        outputs: Array<View<3>, 2>,
        start_states: View<4>,
        end_states: View<4>,
        /// (batch, count, dim, states): the checkpoints, or in reverse each piece's adjoints.
        kept: View<4>,
        /// In reverse: a row's pieces follow its head, and each leaves the sum of its step sizes.
        step_sums: View<3>,
        pieces: Divisor,
        head_steps: i32,
        piece_steps: i32,
        state_blocks: i32,
        /// A wave's shared memory, in units of 16 bytes.
        wave_quads: i32,
    }
}

/// One way to divide a block of states among lanes.
pub struct Shape {
    own: usize,
    lanes: usize,
    reverse: bool,
    /// A unit's cycles for each step, on an H100: with one block, and what each further block adds.
    cycles: [f64; 2],
    pub kernel: Kernel,
}

macro_rules! shape {
    ($name:literal, $reverse:literal, $own:literal, $lanes:literal, $cycles:expr) => {
        Shape {
            own: $own,
            lanes: $lanes,
            reverse: $reverse,
            cycles: $cycles,
            kernel: Kernel::new::<DenseWalkParams>(
                concat!("scan_dense_", $name, "_", $own, "x", $lanes),
                concat!("dense::walk<", $own, ", ", $lanes, ", ", $reverse, ">"),
                (WAVES * WAVE) as u32,
                RESIDENT as u32,
            )
            .only(is_built_for),
        }
    };
}

pub static FORWARD: [Shape; 3] = [
    shape!("forward", false, 4, 4, [96.0, 46.0]),
    shape!("forward", false, 2, 8, [59.0, 25.0]),
    shape!("forward", false, 2, 4, [80.0, 34.0]),
];
pub static REVERSE: [Shape; 2] =
    [shape!("reverse", true, 4, 4, [72.0, 39.0]), shape!("reverse", true, 2, 4, [56.0, 26.0])];

/// A walk over a problem's rows.
pub struct Walk {
    dense: Dense,
    shape: &'static Shape,
    /// The parts of a row that are walked side by side.
    pieces: usize,
}

impl Walk {
    /// None if the general kernels must take the problem, or would be faster.
    pub fn forward(problem: &Forward, device: &Device) -> Option<Self> {
        if problem.pool.is_some() || problem.step_sums.is_some() {
            return None;
        }
        let dense = Dense::new(
            &problem.inputs,
            &[problem.out, problem.ungated],
            problem.checkpoints,
            LEAST_CHANNELS,
            device,
        )?;
        let Inputs { batch, dim, seqlen, dstate, u, .. } = dense.inputs;
        // The general kernels share out a channel's steps, so they need fewer channels to fill a
        // unit. They are at their best on aligned 16-bit tokens, and need long rows for either.
        let each = batch.saturating_mul(dim) / device.compute_units as usize;
        let is_plain = dense.direct && u.dtype().size() == 2;
        let wins = seqlen < 128 || if is_plain { each >= 32 && dstate > 8 } else { each >= 16 };
        Self::fastest(dense, &FORWARD, 1, device).filter(|_| wins)
    }

    pub(super) fn reverse(dense: Dense, pieces: usize, device: &Device) -> Option<Self> {
        Self::fastest(dense, &REVERSE, pieces, device)
    }

    fn fastest(
        dense: Dense,
        shapes: &'static [Shape],
        pieces: usize,
        device: &Device,
    ) -> Option<Self> {
        let walks = shapes.iter().map(|shape| Self { dense, shape, pieces });
        let timed = walks.filter_map(|walk| Some((walk.cycles(device)?, walk)));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, walk)| walk)
    }

    /// The states and the steps that a block takes at once.
    pub(super) fn tile(&self) -> [usize; 2] {
        [self.shape.own * self.shape.lanes, RUN * self.shape.lanes]
    }

    fn state_blocks(&self) -> usize {
        self.dense.inputs.dstate.div_ceil(self.tile()[0])
    }

    fn channels(&self) -> usize {
        WAVE / self.shape.lanes
    }

    fn blocks(&self) -> usize {
        let group_blocks = self.dense.group_blocks(WAVES * self.channels());
        self.dense.inputs.batch.saturating_mul(self.dense.groups * group_blocks * self.pieces)
    }

    fn wave_bytes(&self) -> usize {
        let Shape { own, lanes, .. } = *self.shape;
        let parts = if self.shape.reverse { 0 } else { 2 * WAVE + 2 };
        let states = self.state_blocks() * 2 * WAVE * own * 4;
        16 * lanes * (4 * self.channels() + 2 + parts)
            + states
            + 3 * self.dense.window_bytes(self.tile()[1])
    }

    fn shared(&self) -> usize {
        let [states, steps] = self.tile();
        2 * (states / PLANE_STATES) * (steps * PLANE_BYTES + 16) + WAVES * self.wave_bytes()
    }

    /// The cycles of the busiest compute unit for each step. None if a block does not fit.
    pub(super) fn cycles(&self, device: &Device) -> Option<f64> {
        let resident = fitting(device, self.shared()).min(RESIDENT);
        if resident == 0 {
            return None;
        }
        let [first, further] = self.shape.cycles;
        let blocks = self.blocks().div_ceil(device.compute_units as usize);
        let cycles = further * blocks as f64 + (first - further) * blocks.div_ceil(resident) as f64;
        let [seqlen, steps] = [self.dense.inputs.seqlen, self.tile()[1]];
        let padding = seqlen.next_multiple_of(steps) as f64 / seqlen as f64;
        Some(cycles * padding * (0.3 + 0.7 * self.state_blocks() as f64))
    }

    pub fn plan(&self, problem: &Forward, scratch: &mut dyn Scratch) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        let staged = self.dense.stage(self.tile(), None, scratch, &mut launches)?;
        let params = DenseWalkParams {
            outputs: Array([problem.out.into(), problem.ungated.into()]),
            start_states: problem.start_states.into(),
            end_states: problem.end_states.into(),
            ..self.params(staged, problem.checkpoints)?
        };
        launches.push(self.launch(&params)?);
        Ok(launches)
    }

    /// Adds the launches that leave in `adjoints` those before step `head`, and then before every
    /// `apart` steps.
    pub(super) fn find_adjoints(
        &self,
        problem: &Backward,
        [staged, adjoints]: [Tensor; 2],
        [head, apart]: [usize; 2],
        scratch: &mut dyn Scratch,
        launches: &mut Vec<Launch>,
    ) -> Result<()> {
        let step_sums = scratch.tensor("step sums", DType::F32, &adjoints.shape()[..3])?;
        let mut params = DenseWalkParams {
            start_states: problem.dend_states.into(),
            step_sums: step_sums.into(),
            head_steps: head as i32,
            piece_steps: apart as i32,
            ..self.params(staged, Some(adjoints))?
        };
        params.inputs.tokens.0[1] = problem.dout.into();
        launches.push(self.launch(&params)?);
        if self.pieces > 1 {
            launches.push(chain(&self.dense.inputs, adjoints, step_sums)?);
        }
        Ok(())
    }

    fn params(&self, staged: Tensor, kept: Option<Tensor>) -> Result<DenseWalkParams> {
        Ok(DenseWalkParams {
            inputs: self.dense.for_kernel(staged, self.channels())?,
            outputs: Array([None.into(); 2]),
            start_states: None.into(),
            end_states: None.into(),
            kept: kept.into(),
            step_sums: None.into(),
            pieces: Divisor::new("seqlen", self.pieces)?,
            head_steps: 0,
            piece_steps: 0,
            state_blocks: self.state_blocks() as i32,
            wave_quads: (self.wave_bytes() / 16) as i32,
        })
    }

    fn launch(&self, params: &DenseWalkParams) -> Result<Launch> {
        let (kernel, threads) = (&self.shape.kernel, WAVES * WAVE);
        Ok(Launch::new(&UNIT, kernel, self.blocks(), threads, self.shared(), params)?
            .spread_evenly())
    }
}
