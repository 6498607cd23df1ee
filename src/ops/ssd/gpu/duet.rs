//! What a walk by `duet.h` adds to the forward plan: the launch of `common.h` before each pass.

use super::engine::{DuetKernels, Engine};
use super::instances::DUET_UNIT;
use super::params::{SsdCommonParams, SsdDuetParams, SsdForwardParams};
use super::steps::Steps;
use crate::error::Result;
use crate::gpu::{Array, Device, Divisor, Launch, Scratch, View, to_i32};
use crate::ops::ssd::Inputs;
use crate::tensor::DType;

pub struct Duet<'a> {
    kernels: &'static DuetKernels,
    inputs: &'a Inputs,
    engine: &'a Engine,
    common: SsdCommonParams,
}

impl<'a> Duet<'a> {
    pub fn new(
        kernels: &'static DuetKernels,
        inputs: &'a Inputs,
        engine: &'a Engine,
        steps: &Steps,
        scratch: &mut dyn Scratch,
    ) -> Result<Self> {
        let Inputs { batch, seqlen, ngroups, b, c, .. } = *inputs;
        // A `Token` of common.h.
        let words = 2 * kernels.held * engine.tile_bytes / engine.size / 4 + engine.size;
        let tokens = scratch.tensor("scores", DType::I32, &[batch, ngroups, seqlen, words])?;
        let common = SsdCommonParams {
            layout: steps.layout_for(engine, &[b, c]),
            coefficients: Array([b, c].map(View::from)),
            out: tokens.into(),
            groups: Divisor::new("ngroups", ngroups)?,
            turns: Divisor::new("seqlen", steps.turns)?,
            first_state: 0,
        };
        Ok(Self { kernels, inputs, engine, common })
    }

    /// The launch that comes before this pass, and the pass's own parameters.
    pub fn pass(
        &self,
        mut walk: SsdForwardParams,
        device: &Device,
    ) -> Result<(Launch, SsdDuetParams)> {
        let Self { kernels, inputs, engine, .. } = *self;
        let common = SsdCommonParams { first_state: walk.first_state, ..self.common };
        let blocks = inputs.batch * inputs.ngroups * common.turns.value as usize;
        let (threads, bytes) = (engine.threads(device), 2 * kernels.held * engine.tile_bytes);
        let launch = Launch::new(&DUET_UNIT, &kernels.common, blocks, threads, bytes, &common)?;
        walk.layout.copyable = engine.can_copy(&inputs.x);
        let strips = engine.group_strips(inputs);
        let params = SsdDuetParams {
            walk,
            common: common.out,
            pairs: Divisor::new("nheads", strips.div_ceil(2))?,
            group_strips: to_i32("nheads", strips)?,
        };
        Ok((launch, params))
    }
}
