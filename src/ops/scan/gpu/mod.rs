//! The selective scan's plans. Its kernels are in `kernels-common/scan`.

mod backward;
mod dense;
mod forward;
mod lean;

pub use backward::UNIT as BACKWARD_UNIT;
pub use dense::UNIT as DENSE_UNIT;
pub use forward::UNIT as FORWARD_UNIT;
pub use lean::{UNIT as LEAN_UNIT, prefer as prefer_lean};

use self::lean::Lean;
use super::{Backward, Coefficients, Forward, Inputs};
use crate::error::Result;
use crate::gpu::{Array, Device, Divisor, Launch, Scratch, View, to_i32};
use crate::kernel_params;
use crate::tensor::{DType, Tensor};

const THREADS: usize = 128;
/// `kMostStates` in coefficients.h.
const MOST_STATES: usize = 16;

kernel_params! {
    struct ScanInputs {
        /// `delta`, `u`, `z` and the output's gradient.
        tokens: Array<View<3>, 4>,
        a: View<3>,
        /// `B` is in `b` if it varies, and otherwise in `b_constant`. So is `C`.
        b: View<5>,
        c: View<5>,
        b_constant: View<3>,
        c_constant: View<3>,
        d: View<1>,
        delta_bias: View<1>,
        seq_idx: View<2>,
        cu_seqlens: View<1>,
        batch: i32,
        seqlen: i32,
        dstate: i32,
        sequences: i32,
        /// The states whose `B` and `C` are in shared memory together.
        state_block: i32,
        /// The channels in a band: a run that lies in one group of `B` and in one of `C`.
        band: i32,
        band_blocks: Divisor,
        channel_blocks: Divisor,
        /// The bands in a group.
        b_bands: Divisor,
        c_bands: Divisor,
        /// The shared memory through which one tile of tokens passes, if it is not aligned.
        buffer_bytes: i32,
        /// Whether every input and output with a time axis is aligned along it.
        all_aligned: bool,
        /// Whether those are also of one 16-bit dtype, with 32-bit strides; and the same of `B` and `C`.
        plain: bool,
        plain_coefficients: bool,
        softplus: bool,
    }
}

kernel_params! {
    /// What every backward kernel reads and writes beside its inputs and partial sums.
    struct ScanBackwardTensors {
        /// `du`, `ddelta`, `dz`, and the forward pass's output.
        outputs: Array<View<3>, 4>,
        start_states: View<4>,
        dstart_states: View<4>,
        dend_states: View<4>,
        checkpoints: View<4>,
    }
}

impl From<&Backward> for ScanBackwardTensors {
    fn from(problem: &Backward) -> Self {
        Self {
            outputs: Array(problem.token_outputs().map(View::from)),
            start_states: problem.start_states.into(),
            dstart_states: problem.dstart_states.into(),
            dend_states: problem.dend_states.into(),
            checkpoints: problem.checkpoints.into(),
        }
    }
}

pub fn forward(
    problem: &Forward,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let walk = dense::Walk::forward(problem, device);
    if let Some(lean) = Lean::for_forward(problem, walk.is_some(), device) {
        return Ok(vec![lean.forward(problem, device)?]);
    }
    match walk {
        Some(walk) => walk.plan(problem, scratch),
        None => Ok(vec![forward::plan(problem, device)?]),
    }
}

pub fn backward(
    problem: &Backward,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let (mut problem, mut launches) = (*problem, Vec::new());
    let shape = problem.inputs.checkpoint_shape();
    if problem.checkpoints.is_none() && !shape.contains(&0) {
        problem.checkpoints = Some(scratch.tensor("checkpoints", DType::F32, &shape)?);
        let Backward { inputs, start_states, checkpoints, .. } = problem;
        launches = forward(
            &Forward { start_states, checkpoints, ..Forward::new(inputs) },
            device,
            scratch,
        )?;
    }
    let dense = dense::Gradients::new(&problem, device);
    launches.extend(if let Some(lean) = Lean::for_backward(&problem, dense.is_some(), device) {
        lean.backward(&problem, device, scratch)?
    } else if let Some(gradients) = dense {
        gradients.plan(&problem, device, scratch)?
    } else {
        backward::plan(&problem, device, scratch)?
    });
    Ok(launches)
}

impl Backward {
    /// The outputs with a value for each token, in the kernels' order.
    fn token_outputs(&self) -> [Option<Tensor>; 4] {
        [Some(self.du), Some(self.ddelta), self.dz, self.out]
    }

    /// Every tensor with a value for each token that is not among the inputs.
    fn further_tokens(&self) -> [Option<Tensor>; 5] {
        let [du, ddelta, dz, out] = self.token_outputs();
        [Some(self.dout), du, ddelta, dz, out]
    }
}

impl Coefficients {
    fn varying(self) -> Option<Tensor> {
        matches!(self, Self::Varying(_)).then(|| *self.tensor())
    }

    fn constant(self) -> Option<Tensor> {
        matches!(self, Self::Constant(_)).then(|| *self.tensor())
    }
}

impl Inputs {
    /// Whether the tuned kernels apply: a real `A`, with a `B` and a `C` that both vary.
    fn is_usual(&self) -> bool {
        self.parts == 1 && self.b.varying().and(self.c.varying()).is_some()
    }

    fn band(&self) -> usize {
        let (mut a, mut b) = (self.dim / self.b.groups(), self.dim / self.c.groups());
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a.max(1)
    }

    /// The blocks that one sequence needs, at `channels` a block.
    fn channel_blocks(&self, channels: usize) -> usize {
        self.dim / self.band() * self.band().div_ceil(channels)
    }

    /// The sequences, and the padding on either side of their offsets.
    fn ranges(&self) -> usize {
        self.sequences + if self.cu_seqlens.is_some() { 2 } else { 0 }
    }

    /// `outputs` are those that have a value for each token.
    fn tiling(
        &self,
        dout: Option<Tensor>,
        outputs: &[Option<Tensor>],
        channels: usize,
        steps: usize,
    ) -> Tiling {
        let tokens = [Some(self.delta), Some(self.u), self.z, dout];
        let all = || tokens.iter().chain(outputs).flatten();
        let size = all().map(|tensor| tensor.dtype().size()).max().unwrap_or(0);
        let all_aligned = all().all(|tensor| tensor.is_aligned_along(2, 16));
        Tiling {
            tokens,
            channels,
            buffer_bytes: channels * (steps * size + 16),
            all_aligned,
            plain: are_plain(all(), 2),
        }
    }

    fn for_kernel(&self, tiling: &Tiling, state_block: usize) -> Result<ScanInputs> {
        let channels = tiling.channels;
        let band = self.band();
        let bands = |of: Coefficients| Divisor::new("dim", (self.dim / of.groups() / band).max(1));
        Ok(ScanInputs {
            tokens: Array(tiling.tokens.map(View::from)),
            a: self.a.into(),
            b: self.b.varying().into(),
            c: self.c.varying().into(),
            b_constant: self.b.constant().into(),
            c_constant: self.c.constant().into(),
            d: self.d.into(),
            delta_bias: self.delta_bias.into(),
            seq_idx: self.seq_idx.into(),
            cu_seqlens: self.cu_seqlens.into(),
            batch: to_i32("batch", self.batch)?,
            seqlen: to_i32("seqlen", self.seqlen)?,
            dstate: to_i32("dstate", self.dstate)?,
            sequences: to_i32("the number of sequences", self.sequences)?,
            state_block: state_block as i32,
            band: to_i32("dim", band)?,
            band_blocks: Divisor::new("dim", band.div_ceil(channels))?,
            channel_blocks: Divisor::new("dim", self.channel_blocks(channels).max(1))?,
            b_bands: bands(self.b)?,
            c_bands: bands(self.c)?,
            buffer_bytes: tiling.buffer_bytes as i32,
            all_aligned: tiling.all_aligned,
            plain: tiling.plain,
            plain_coefficients: self.is_usual()
                && are_plain([self.b.tensor(), self.c.tensor()].into_iter(), 3),
            softplus: self.delta_softplus,
        })
    }
}

/// How a block moves its tiles of tokens: `Tokens` in tokens.h.
#[derive(Clone, Copy)]
struct Tiling {
    tokens: [Option<Tensor>; 4],
    channels: usize,
    buffer_bytes: usize,
    all_aligned: bool,
    plain: bool,
}

/// Whether the tensors have one 16-bit dtype, are aligned along `axis` and have 32-bit strides.
fn are_plain<'a>(tensors: impl Iterator<Item = &'a Tensor>, axis: usize) -> bool {
    let mut dtype = None;
    tensors.into_iter().all(|tensor| {
        *dtype.get_or_insert(tensor.dtype()) == tensor.dtype()
            && tensor.dtype().size() == 2
            && tensor.is_aligned_along(axis, 16)
            && tensor.strides().iter().all(|&stride| i32::try_from(stride).is_ok())
    })
}

/// The floats of one state's `B` and `C`: `Coefficients` in coefficients.h.
fn coefficient_floats(steps: usize, parts: usize) -> usize {
    2 * steps * parts + 4
}
