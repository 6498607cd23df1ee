//! The plans of `kernels-common/scan/dense`, for whole rows whose `B` and `C` many channels share.

mod backward;
mod chain;
mod walk;

pub use backward::Gradients;
pub use walk::Walk;

use crate::error::Result;
use crate::gpu::{Array, Device, Divisor, Kernel, Launch, Matrix, Scratch, Unit, View, to_i32};
use crate::kernel_params;
use crate::ops::scan::{CHECKPOINT_STEPS, Inputs};
use crate::tensor::{DType, Tensor};

const WAVE: usize = 32;
/// The waves of a block.
const WAVES: usize = 4;
/// The steps that a lane owns.
const RUN: usize = 8;
const PLANE_STATES: usize = 8;
/// The bytes of one step of a plane.
const PLANE_BYTES: usize = 2 * PLANE_STATES * 4;
/// With fewer channels to a group, the float32 copy of `B` and `C` would outweigh the tokens.
const LEAST_CHANNELS: usize = 48;

kernel_params! {
    struct DenseStageParams {
        /// `B` and `C`.
        coefficients: Array<View<4>, 2>,
        staged: View<1>,
        cleared: View<1>,
        cleared_quads: i64,
        /// Those of the whole launch.
        threads: i64,
        tiles: Divisor,
        planes: Divisor,
        groups: Divisor,
        seqlen: i32,
        dstate: i32,
    }
}

kernel_params! {
    struct DenseInputs {
        /// `delta`, `u`, `z` and the output's gradient.
        tokens: Array<View<3>, 4>,
        a: View<3>,
        d: View<1>,
        delta_bias: View<1>,
        /// `B` and `C`, in the planes of stage.h.
        staged: View<1>,
        plane_quads: i32,
        planes: i32,
        groups: i32,
        seqlen: i32,
        dstate: i32,
        group_channels: i32,
        /// The blocks that a group's channels take, and a row's.
        group_blocks: Divisor,
        channel_blocks: Divisor,
        /// Whether every tensor of tokens is made of aligned runs.
        direct: bool,
        softplus: bool,
    }
}

/// The kernels wait for no load, which takes the asynchronous copies that came with `mma`.
fn is_built_for(_wave: u32, matrix: Matrix) -> bool {
    matrix.has_mma()
}

static STAGE: Kernel =
    Kernel::new::<DenseStageParams>("scan_dense_stage", "dense::stage", 128, 8).only(is_built_for);

pub static UNIT: Unit = Unit {
    name: "scan_dense",
    header: "scan/dense/dense.h",
    kernels: &[
        &STAGE,
        &walk::FORWARD[0].kernel,
        &walk::FORWARD[1].kernel,
        &walk::FORWARD[2].kernel,
        &walk::REVERSE[0].kernel,
        &walk::REVERSE[1].kernel,
        &chain::KERNEL,
        &backward::KERNELS[0],
        &backward::KERNELS[1],
    ],
};

/// A problem that these kernels can take.
#[derive(Clone, Copy)]
pub struct Dense {
    inputs: Inputs,
    groups: usize,
    direct: bool,
}

impl Dense {
    /// `others` are the problem's further tensors with a value for each token. A group must have
    /// `least_channels`.
    fn new(
        inputs: &Inputs,
        others: &[Option<Tensor>],
        checkpoints: Option<Tensor>,
        least_channels: usize,
        device: &Device,
    ) -> Option<Self> {
        let tokens = [Some(inputs.delta), Some(inputs.u), inputs.z];
        let all = || tokens.iter().chain(others).flatten();
        // Strides are 32-bit factors in the kernels, and a lane's elements up to 16 steps apart.
        let is_near = |stride: &isize| i32::try_from(*stride).is_ok();
        let is_usual = |tensor: &Tensor| {
            tensor.dtype() == inputs.u.dtype()
                && tensor.strides().iter().all(is_near)
                && is_near(&tensor.strides()[2].saturating_mul(16))
        };
        let groups = inputs.b.groups();
        let Inputs { batch, dim, seqlen, dstate, .. } = *inputs;
        // So are a row's checkpoints, the floats of a plane, and the bytes of all groups' states.
        let counts = [
            [seqlen / CHECKPOINT_STEPS + 1, dim, dstate + 3],
            [seqlen + 16 * RUN, PLANE_BYTES / 4, 1],
            [batch, groups, 4 * (dstate + 2 * PLANE_STATES)],
        ];
        let fits = |factors: [usize; 3]| {
            i32::try_from(factors.into_iter().fold(1, usize::saturating_mul)).is_ok()
        };
        let applies = is_built_for(device.wave, device.matrix)
            && inputs.is_usual()
            && inputs.seq_idx.or(inputs.cu_seqlens).is_none()
            && !inputs.b.tensor().is_empty()
            && inputs.c.groups() == groups
            && inputs.dim / groups >= least_channels
            && checkpoints.is_none_or(|tensor| tensor.strides().iter().all(is_near))
            && counts.into_iter().all(fits)
            && all().all(is_usual);
        let direct =
            inputs.seqlen.is_multiple_of(RUN) && all().all(|tensor| tensor.is_aligned_along(2, 16));
        applies.then_some(Self { inputs: *inputs, groups, direct })
    }

    fn group_blocks(&self, channels: usize) -> usize {
        (self.inputs.dim / self.groups).div_ceil(channels)
    }

    /// The bytes of one tensor's window of `steps` steps: `Windows` in window.h.
    fn window_bytes(&self, steps: usize) -> usize {
        WAVE * RUN / steps * (steps * self.inputs.u.dtype().size() + 16)
    }

    /// Adds the launch that converts `B` and `C`, padded to whole tiles of `states` and `steps`.
    /// It also zeroes `cleared`, which has a multiple of four floats.
    fn stage(
        &self,
        [states, steps]: [usize; 2],
        cleared: Option<Tensor>,
        scratch: &mut dyn Scratch,
        launches: &mut Vec<Launch>,
    ) -> Result<Tensor> {
        let Inputs { batch, seqlen, dstate, b, c, .. } = self.inputs;
        let planes = dstate.next_multiple_of(states).div_ceil(PLANE_STATES);
        let steps = seqlen.next_multiple_of(steps);
        let shape = [batch * self.groups, planes, steps * PLANE_BYTES / 4];
        let staged = scratch.tensor("B and C", DType::F32, &shape)?;
        let tiles = steps / CHECKPOINT_STEPS;
        let (blocks, threads) = (shape[0] * planes * tiles, STAGE.max_threads as usize);
        let params = DenseStageParams {
            coefficients: Array([b, c].map(|each| each.tensor().select(4, 0).into())),
            staged: staged.merged(1).into(),
            cleared: cleared.into(),
            cleared_quads: cleared.map_or(0, |floats| floats.shape()[0] as i64 / 4),
            threads: (blocks * threads) as i64,
            tiles: Divisor::new("seqlen", tiles)?,
            planes: Divisor::new("dstate", planes)?,
            groups: Divisor::new("ngroups", self.groups)?,
            seqlen: to_i32("seqlen", seqlen)?,
            dstate: to_i32("dstate", dstate)?,
        };
        launches.push(Launch::new(&UNIT, &STAGE, blocks, threads, 0, &params)?);
        Ok(staged)
    }

    /// For waves with `channels` channels each.
    fn for_kernel(&self, staged: Tensor, channels: usize) -> Result<DenseInputs> {
        let inputs = &self.inputs;
        let group_blocks = self.group_blocks(WAVES * channels);
        Ok(DenseInputs {
            tokens: Array([Some(inputs.delta), Some(inputs.u), inputs.z, None].map(View::from)),
            a: inputs.a.into(),
            d: inputs.d.into(),
            delta_bias: inputs.delta_bias.into(),
            staged: staged.merged(1).into(),
            plane_quads: staged.shape()[2] as i32 / 4,
            planes: staged.shape()[1] as i32,
            groups: self.groups as i32,
            seqlen: inputs.seqlen as i32,
            dstate: inputs.dstate as i32,
            group_channels: (to_i32("dim", inputs.dim)? as usize / self.groups) as i32,
            group_blocks: Divisor::new("dim", group_blocks)?,
            channel_blocks: Divisor::new("dim", self.groups * group_blocks)?,
            direct: self.direct,
            softplus: inputs.delta_softplus,
        })
    }
}

/// The blocks with `shared` bytes each that a compute unit's shared memory holds.
fn fitting(device: &Device, shared: usize) -> usize {
    // The driver takes a kilobyte for each.
    if shared > device.shared_per_block {
        0
    } else {
        (device.shared_per_unit / (shared + 1024)).max(1)
    }
}
