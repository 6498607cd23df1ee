//! The causal depthwise convolution: over whole sequences here, and in decode steps in `update`.
//!
//! ```text
//! out[t] = act(bias + sum over k of weight[k] * x[t - (width - 1) + k])
//! ```
//!
//! A row divides into runs: the sequences of `cu_seqlens`, the stretches of one id in `seq_idx`,
//! or else the whole row. Taps before a run read its initial state, or zero. With `seq_idx` a row's
//! initial state belongs to its first run, and its final state to the last that is not padding.
//! Padding has output 0, and neither its inputs nor its gradients are used.

mod cpu;
mod gpu;
mod inputs;
mod update;

pub use gpu::UNIT;
use inputs::{Filter, Slots, Stream, Tokens, expect_like};
pub use update::{ConvServeDecode, ConvUpdate};

use crate::arguments;
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::operator::{In, Operator, Out, Problem};
use crate::tensor::Tensor;

arguments! {
    pub struct ConvForward {
        x: In,
        weight: In,
        bias: Option<In>,
        seq_idx: Option<In>,
        cu_seqlens: Option<In>,
        initial_states: Option<In>,
        silu: bool,
        out: Out,
        /// As many of each sequence's last inputs as it has columns.
        final_states_out: Option<Out>,
    }
}

arguments! {
    /// The forward pass over packed requests, whose states are read from and written to a pool.
    pub struct ConvServePrefill {
        x: In,
        weight: In,
        bias: Option<In>,
        conv_states: Out,
        query_start_loc: In,
        cache_indices: Option<In>,
        has_initial_state: Option<In>,
        silu: bool,
        pad_slot_id: Option<i64>,
        null_block_id: Option<i64>,
        out: Out,
    }
}

arguments! {
    /// Final states alone.
    pub struct ConvVarlenStates { x: In, cu_seqlens: In, states: Out }
}

arguments! {
    pub struct ConvBackward {
        x: In,
        weight: In,
        bias: Option<In>,
        seq_idx: Option<In>,
        cu_seqlens: Option<In>,
        initial_states: Option<In>,
        silu: bool,
        dout: In,
        dfinal_states: Option<In>,
        dx: Out,
        dweight: Out,
        dbias: Option<Out>,
        dinitial_states: Option<Out>,
    }
}

#[derive(Debug, Clone, Copy)]
struct Forward {
    stream: Stream,
    /// The filter and its output, unless only states are wanted.
    output: Option<(Filter, Tensor)>,
    /// (slots, dim, columns). It may be the very view that holds the initial states.
    tails: Option<Tensor>,
}

impl Operator for ConvForward {
    const NAME: &str = "conv_forward";

    fn check(self) -> Result<impl Problem + 'static> {
        let tokens = Tokens::new(self.x, self.seq_idx, self.cu_seqlens)?;
        let filter = Filter::new(tokens.dim, self.weight, self.bias, self.silu)?;
        Ok(Forward {
            stream: Stream::new(tokens, self.initial_states, filter.history())?,
            output: Some((filter, expect_like(self.out, &self.x)?)),
            tails: self.final_states_out.map(|states| tokens.expect_tails(states)).transpose()?,
        })
    }
}

impl Operator for ConvServePrefill {
    const NAME: &str = "conv_serve_prefill";

    fn check(self) -> Result<impl Problem + 'static> {
        self.x.dims::<2>("dim, tokens")?;
        let tokens = Tokens::new(self.x.unsqueeze(0), None, Some(self.query_start_loc))?;
        let filter = Filter::new(tokens.dim, self.weight, self.bias, self.silu)?;
        let padding = [self.pad_slot_id, self.null_block_id];
        let pool = self.conv_states;
        // vLLM's own tests pass tables with rows to spare.
        let [indices, resumes] = [self.cache_indices, self.has_initial_state].map(|table| {
            table.map(|table| match table.shape() {
                [rows] if *rows > tokens.sequences => table.narrow(0, 0..tokens.sequences),
                _ => table,
            })
        });
        let slots = Slots::of_pool(&pool, &filter, tokens.sequences, indices, padding)?;
        let flags = |flags: Tensor| flags.expect_flags("sequences", &[tokens.sequences]);
        let resumes = resumes.map(flags).transpose()?;
        let history = pool.narrow(2, 0..filter.history());
        Ok(Forward {
            stream: Stream { tokens, initial: resumes.and(Some(history)), resumes, slots },
            output: Some((filter, expect_like(self.out, &self.x)?.unsqueeze(0))),
            tails: Some(history),
        })
    }
}

impl Operator for ConvVarlenStates {
    const NAME: &str = "conv_varlen_states";

    fn check(self) -> Result<impl Problem + 'static> {
        self.x.dims::<2>("tokens, dim")?;
        let x = self.x.transpose(0, 1).unsqueeze(0);
        let tokens = Tokens::new(x, None, Some(self.cu_seqlens))?;
        let tails = Some(tokens.expect_tails(self.states)?);
        Ok(Forward { stream: Stream::new(tokens, None, 0)?, output: None, tails })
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

/// Each gradient has its input's shape. `dout` and `dx` have the dtype of `x`.
#[derive(Debug, Clone, Copy)]
struct Backward {
    stream: Stream,
    filter: Filter,
    dout: Tensor,
    dtails: Option<Tensor>,
    dx: Tensor,
    dweight: Tensor,
    dbias: Option<Tensor>,
    dinitial: Option<Tensor>,
}

impl Operator for ConvBackward {
    const NAME: &str = "conv_backward";

    fn check(self) -> Result<impl Problem + 'static> {
        let tokens = Tokens::new(self.x, self.seq_idx, self.cu_seqlens)?;
        let filter = Filter::new(tokens.dim, self.weight, self.bias, self.silu)?;
        if self.dinitial_states.is_some() && self.initial_states.is_none() {
            return Err(Error::value("dinitial_states", "come with initial_states", "none"));
        }
        let like_initial = |states| tokens.expect_states(states, "width - 1", filter.history());
        Ok(Backward {
            stream: Stream::new(tokens, self.initial_states, filter.history())?,
            filter,
            dout: expect_like(self.dout, &self.x)?,
            dtails: self.dfinal_states.map(|states| tokens.expect_tails(states)).transpose()?,
            dx: expect_like(self.dx, &self.x)?,
            dweight: self.dweight.expect_float("dim, width", self.weight.shape())?,
            dbias: self.dbias.map(|dbias| dbias.expect_float("dim", &[tokens.dim])).transpose()?,
            dinitial: self.dinitial_states.map(like_initial).transpose()?,
        })
    }
}

impl Problem for Backward {
    fn cpu(&self, threads: usize) -> Result<()> {
        cpu::backward(self, threads)
    }

    fn plan(&self, device: &Device, scratch: &mut dyn Scratch) -> Result<Vec<Launch>> {
        gpu::backward(self, device, scratch)
    }
}
