//! The two forward operators, for training and for serving, which are one problem.

use super::inputs::Unchecked;
use super::{Inputs, Pool, PrefixCache, cpu, gpu};
use crate::arguments;
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::operator::{In, Operator, Out, Problem};
use crate::tensor::{DType, Tensor};

#[derive(Debug, Clone, Copy)]
pub struct Forward {
    pub inputs: Inputs,
    /// May be the very view that `delta` or `z` is.
    pub out: Option<Tensor>,
    /// The output before `silu(z)` multiplies it.
    pub ungated: Option<Tensor>,
    /// (sequences or slots, dim, dstate, parts), like `end_states`. With a pool they are one view.
    pub start_states: Option<Tensor>,
    pub end_states: Option<Tensor>,
    pub pool: Option<Pool>,
    /// See [`Inputs::checkpoint_shape`].
    pub checkpoints: Option<Tensor>,
    /// (sequences, dim), float32: the sum of each sequence's steps.
    pub step_sums: Option<Tensor>,
}

impl Forward {
    /// A problem with no outputs yet.
    pub fn new(inputs: Inputs) -> Self {
        Self {
            inputs,
            out: None,
            ungated: None,
            start_states: None,
            end_states: None,
            pool: None,
            checkpoints: None,
            step_sums: None,
        }
    }
}

impl Problem for Forward {
    fn cpu(&self, threads: usize) -> Result<()> {
        cpu::forward(self, threads)
    }

    fn plan(&self, device: &Device, scratch: &mut dyn Scratch) -> Result<Vec<Launch>> {
        gpu::forward(self, device, scratch)
    }
}

arguments! {
    pub struct ScanForward {
        u: In,
        delta: In,
        A: In,
        B: In,
        C: In,
        D: Option<In>,
        z: Option<In>,
        delta_bias: Option<In>,
        initial_state: Option<In>,
        seq_idx: Option<In>,
        cu_seqlens: Option<In>,
        delta_softplus: bool,
        out: Out,
        last_state: Option<Out>,
        checkpoints: Option<Out>,
        ungated: Option<Out>,
        step_sums: Option<Out>,
    }
}

impl Operator for ScanForward {
    const NAME: &str = "scan_forward";

    fn check(self) -> Result<impl Problem + 'static> {
        let Self { delta_bias, delta_softplus, seq_idx, cu_seqlens, z, D: d, .. } = self;
        let (tokens, coefficients) = ([self.u, self.delta], [self.A, self.B, self.C]);
        let inputs = Unchecked {
            tokens,
            coefficients,
            d,
            z,
            delta_bias,
            delta_softplus,
            seq_idx,
            cu_seqlens,
        }
        .check()?;
        inputs.expect_tokens(&[Some(self.out), self.ungated])?;
        if let Some(sums) = self.step_sums {
            let shape = [inputs.sequences, inputs.dim];
            sums.expect_dtype(&[DType::F32])?.expect_shape("sequences, dim", &shape)?;
        }
        Ok(Forward {
            out: Some(self.out),
            ungated: self.ungated,
            start_states: inputs.expect_states(self.initial_state)?,
            end_states: inputs.expect_states(self.last_state)?,
            checkpoints: inputs.expect_checkpoints(self.checkpoints)?,
            step_sums: self.step_sums,
            ..Forward::new(inputs)
        })
    }
}

arguments! {
    /// The output overwrites `z` if there is a `delta`. Otherwise `overwritten` is `delta`.
    pub struct ScanServe {
        u: In,
        ssm_states: Out,
        overwritten: Out,
        delta: Option<In>,
        A: In,
        B: In,
        C: In,
        D: Option<In>,
        delta_bias: Option<In>,
        delta_softplus: bool,
        query_start_loc: Option<In>,
        cache_indices: Option<In>,
        has_initial_state: Option<In>,
        null_block_id: Option<i64>,
        block_size: i64,
        block_idx_first_scheduled_token: Option<In>,
        block_idx_last_scheduled_token: Option<In>,
        initial_state_idx: Option<In>,
        cu_chunk_seqlen: Option<In>,
        last_chunk_indices: Option<In>,
    }
}

impl Operator for ScanServe {
    const NAME: &str = "scan_serve";

    fn check(self) -> Result<impl Problem + 'static> {
        let mut out = self.overwritten;
        out.name = if self.delta.is_some() { "z" } else { "delta" };
        let inputs = Unchecked {
            tokens: [self.u, self.delta.unwrap_or(out)],
            coefficients: [self.A, self.B, self.C],
            d: self.D,
            z: self.delta.and(Some(out)),
            delta_bias: self.delta_bias,
            delta_softplus: self.delta_softplus,
            seq_idx: None,
            cu_seqlens: self.query_start_loc,
        }
        .check()?;
        let [slots, ..] = self.ssm_states.dims::<3>("slots, dim, dstate")?;
        if self.cache_indices.is_none() && slots < inputs.sequences {
            let expected = format!("have a slot for each of the {} requests", inputs.sequences);
            return Err(Error::value("ssm_states", expected, slots));
        }
        let states = Some(inputs.expect_pool(self.ssm_states, "slots", slots)?);
        Ok(Forward {
            out: Some(out),
            start_states: states,
            end_states: states,
            pool: Some(self.checked_pool(inputs.sequences)?),
            ..Forward::new(inputs)
        })
    }
}

impl ScanServe {
    fn checked_pool(&self, requests: usize) -> Result<Pool> {
        let prefix_cache = self.checked_prefix_cache(requests)?;
        let slots = match (self.cache_indices, prefix_cache) {
            (None, None) => None,
            (None, Some(_)) => return Err(needed_by_prefix_cache("cache_indices")),
            (Some(slots), None) => Some(slots.expect_index("requests", &[requests])?.unsqueeze(1)),
            (Some(slots), Some(_)) => {
                let [_, blocks] = slots.dims("requests, blocks")?;
                Some(slots.expect_index("requests, blocks", &[requests, blocks])?)
            }
        };
        let resumes =
            self.has_initial_state.map(|flags| flags.expect_flags("requests", &[requests]));
        Ok(Pool {
            slots,
            resumes: resumes.transpose()?,
            null_slot: self.null_block_id,
            prefix_cache,
        })
    }

    fn checked_prefix_cache(&self, requests: usize) -> Result<Option<PrefixCache>> {
        if self.block_idx_first_scheduled_token.is_none() {
            return Ok(None);
        }
        let per_request = |tensor: Option<Tensor>, name| {
            tensor
                .ok_or_else(|| needed_by_prefix_cache(name))?
                .expect_index("requests", &[requests])
        };
        let chunks = match self.cu_chunk_seqlen {
            Some(offsets) => {
                offsets.sequence_count()?;
                Some([offsets, per_request(self.last_chunk_indices, "last_chunk_indices")?])
            }
            None => None,
        };
        let block_size = usize::try_from(self.block_size).ok().filter(|&size| size > 0);
        Ok(Some(PrefixCache {
            block_size: block_size
                .ok_or_else(|| Error::value("block_size", "be at least 1", self.block_size))?,
            initial: per_request(self.initial_state_idx, "initial_state_idx")?,
            first: per_request(self.block_idx_first_scheduled_token, "")?,
            last: per_request(
                self.block_idx_last_scheduled_token,
                "block_idx_last_scheduled_token",
            )?,
            chunks,
        }))
    }
}

fn needed_by_prefix_cache(name: &str) -> Error {
    Error::value(name, "be given with block_idx_first_scheduled_token", "None")
}
