//! The plans of `kernels-common/scan/lean`, for one state on rows that are aligned in fours.

use super::{ScanInputs, THREADS, Tiling};
use crate::error::Result;
use crate::gpu::{Array, Device, Kernel, Launch, Scratch, Unit, View};
use crate::kernel_params;
use crate::ops::reduce::{Partials, reduce};
use crate::ops::scan::{Backward, Forward, Inputs};
use crate::tensor::{DType, Tensor};

/// The lanes of a channel, the steps of a lane, and those of a tile.
const LANES: usize = 16;
const RUN: usize = 8;
const STEPS: usize = LANES * RUN;
const BACKWARD_THREADS: usize = 2 * STEPS;
/// From this length, forward gives a channel twice the lanes.
const LONG_STEPS: usize = 8 * STEPS;
/// Two sets of `Terms` in backward.h, for the `dB` and `dC` of each channel.
const TERM_BYTES: usize = 4 * (BACKWARD_THREADS / LANES) * (STEPS + 32) * 4;

kernel_params! {
    struct LeanForwardParams {
        inputs: ScanInputs,
        /// The output, and the same before the gate.
        outputs: Array<View<3>, 2>,
        start_states: View<4>,
        end_states: View<4>,
        checkpoints: View<4>,
    }
}

kernel_params! {
    struct LeanBackwardParams {
        inputs: ScanInputs,
        /// `du`, `ddelta`, `dz`, and the forward pass's output.
        outputs: Array<View<3>, 4>,
        start_states: View<4>,
        dstart_states: View<4>,
        dend_states: View<4>,
        checkpoints: View<4>,
        /// Partial sums, one for each row.
        da: View<2>,
        dd: View<2>,
        dbias: View<2>,
        /// (`dB` or `dC`, a group's blocks * batch, ngroups, seqlen): partial sums.
        dbc: View<4>,
    }
}

const fn forward_kernel(name: &'static str, function: &'static str, min_blocks: u32) -> Kernel {
    Kernel::new::<LeanForwardParams>(name, function, THREADS as u32, min_blocks)
}

const fn backward_kernel(name: &'static str, function: &'static str) -> Kernel {
    Kernel::new::<LeanBackwardParams>(name, function, BACKWARD_THREADS as u32, 2)
}

/// For 16 lanes to a channel and for 32; then for float32, float16 and bfloat16.
static FORWARD: [[Kernel; 3]; 2] = [
    [
        forward_kernel("scan_lean_forward_f32_16", "scan::lean::forward<kF32, 16>", 4),
        forward_kernel("scan_lean_forward_f16_16", "scan::lean::forward<kF16, 16>", 6),
        forward_kernel("scan_lean_forward_bf16_16", "scan::lean::forward<kBF16, 16>", 6),
    ],
    [
        forward_kernel("scan_lean_forward_f32_32", "scan::lean::forward<kF32, 32>", 4),
        forward_kernel("scan_lean_forward_f16_32", "scan::lean::forward<kF16, 32>", 6),
        forward_kernel("scan_lean_forward_bf16_32", "scan::lean::forward<kBF16, 32>", 6),
    ],
];
static BACKWARD: [Kernel; 3] = [
    backward_kernel("scan_lean_backward_f32", "scan::lean::backward<kF32>"),
    backward_kernel("scan_lean_backward_f16", "scan::lean::backward<kF16>"),
    backward_kernel("scan_lean_backward_bf16", "scan::lean::backward<kBF16>"),
];

pub static UNIT: Unit = Unit {
    name: "scan_lean",
    header: "scan/lean/lean.h",
    kernels: &{
        let ([[a, b, c], [d, e, f]], [g, h, i]) = (&FORWARD, &BACKWARD);
        [a, b, c, d, e, f, g, h, i]
    },
};

/// A problem that these kernels can take.
pub struct Lean {
    inputs: Inputs,
    /// Whether every tensor with a time axis is made of whole runs of 16 bytes.
    in_runs: bool,
}

impl Lean {
    /// `others` are the problem's further tensors with a value for each token.
    fn new(inputs: &Inputs, others: &[Option<Tensor>], device: &Device) -> Option<Self> {
        let Inputs { batch, dim, seqlen, dstate, u, b, c, .. } = *inputs;
        // The other kernels can share out the steps of a few long rows.
        let fills =
            seqlen <= 32 * STEPS || batch.saturating_mul(dim) >= 4 * device.compute_units as usize;
        let fits = dstate == 1
            && inputs.is_usual()
            && inputs.seq_idx.or(inputs.cu_seqlens).is_none()
            && b.groups() == c.groups()
            && seqlen > STEPS / 2
            && seqlen.is_multiple_of(RUN / 2);
        if !fits || !fills {
            return None;
        }
        let [b, c] = [b, c].map(|each| Some(each.tensor().select(4, 0).select(2, 0)));
        let tokens = [Some(inputs.delta), Some(u), inputs.z, b, c];
        let all = || tokens.iter().chain(others).flatten();
        let is_usual = |tensor: &Tensor| {
            // A block's offsets are unsigned, and reach over 16 channels.
            tensor.dtype() == u.dtype()
                && tensor.is_aligned_along(2, RUN / 2 * u.dtype().size())
                && i32::try_from(tensor.strides()[0]).is_ok()
                && (0..1 << 27).contains(&tensor.strides()[1])
        };
        let in_runs = seqlen.is_multiple_of(RUN) && all().all(|each| each.is_aligned_along(2, 16));
        all().all(is_usual).then_some(Self { inputs: *inputs, in_runs })
    }

    pub fn for_forward(problem: &Forward, device: &Device) -> Option<Self> {
        let is_plain = problem.pool.is_none() && problem.step_sums.is_none();
        Self::new(&problem.inputs, &[problem.out, problem.ungated], device).filter(|_| is_plain)
    }

    pub fn for_backward(problem: &Backward, device: &Device) -> Option<Self> {
        let Backward { inputs, dout, du, ddelta, dz, out, .. } = *problem;
        Self::new(&inputs, &[Some(dout), Some(du), Some(ddelta), dz, out], device)
    }

    /// The kernel's inputs, and its blocks.
    fn describe(&self, dout: Option<Tensor>, channels: usize) -> Result<(ScanInputs, usize)> {
        let inputs = &self.inputs;
        let tiling =
            Tiling { all_aligned: self.in_runs, ..inputs.tiling(dout, &[], channels, STEPS) };
        Ok((inputs.for_kernel(&tiling, 1)?, inputs.batch * inputs.channel_blocks(channels)))
    }

    pub fn forward(&self, problem: &Forward) -> Result<Launch> {
        let long = usize::from(self.inputs.seqlen >= LONG_STEPS);
        let (inputs, blocks) = self.describe(None, THREADS / (LANES << long))?;
        let params = LeanForwardParams {
            inputs,
            outputs: Array([problem.out.into(), problem.ungated.into()]),
            start_states: problem.start_states.into(),
            end_states: problem.end_states.into(),
            checkpoints: problem.checkpoints.into(),
        };
        let kernel = &FORWARD[long][self.inputs.u.dtype() as usize];
        Ok(Launch::new(&UNIT, kernel, blocks, THREADS, 0, &params)?.spread_evenly())
    }

    /// `problem` has its checkpoints.
    pub fn backward(
        &self,
        problem: &Backward,
        device: &Device,
        scratch: &mut dyn Scratch,
    ) -> Result<Vec<Launch>> {
        let Inputs { batch, dim, seqlen, u, b, .. } = self.inputs;
        let (inputs, blocks) = self.describe(Some(problem.dout), BACKWARD_THREADS / LANES)?;
        let shape = [2, blocks / b.groups(), b.groups(), seqlen];
        let dbc = scratch.tensor("partial sums", DType::F32, &shape)?;
        let mut partials = Partials::new(scratch);
        partials.pairs.push((dbc.select(0, 0), *problem.db.tensor()));
        partials.pairs.push((dbc.select(0, 1), *problem.dc.tensor()));
        let outputs = [Some(problem.du), Some(problem.ddelta), problem.dz, problem.out];
        let params = LeanBackwardParams {
            inputs,
            outputs: Array(outputs.map(View::from)),
            start_states: problem.start_states.into(),
            dstart_states: problem.dstart_states.into(),
            dend_states: problem.dend_states.into(),
            checkpoints: problem.checkpoints.into(),
            da: partials.of(Some(problem.da), &[batch, dim])?.into(),
            dd: partials.of(problem.dd, &[batch, dim])?.into(),
            dbias: partials.of(problem.ddelta_bias, &[batch, dim])?.into(),
            dbc: dbc.into(),
        };
        let kernel = &BACKWARD[u.dtype() as usize];
        let launch = Launch::new(&UNIT, kernel, blocks, BACKWARD_THREADS, TERM_BYTES, &params)?;
        Ok(vec![launch.spread_evenly(), reduce(device, &partials.pairs)?])
    }
}
