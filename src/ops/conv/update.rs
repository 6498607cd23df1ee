//! Decode steps: a few new tokens for each request, whose history is a state that they update.

use super::inputs::{Filter, Slots, TOKENS, expect_like};
use super::{cpu, gpu};
use crate::arguments;
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::operator::{In, Operator, Out, Problem};
use crate::tensor::Tensor;

arguments! {
    pub struct ConvUpdate {
        x: In,
        conv_state: Out,
        weight: In,
        bias: Option<In>,
        silu: bool,
        cache_seqlens: Option<In>,
        conv_state_indices: Option<In>,
        out: Out,
    }
}

arguments! {
    pub struct ConvServeDecode {
        out: Out,
        /// Without it, `out` holds the tokens.
        x: Option<In>,
        conv_state: Out,
        weight: In,
        bias: Option<In>,
        silu: bool,
        conv_state_indices: Option<In>,
        num_accepted_tokens: Option<In>,
        query_start_loc: Option<In>,
        null_block_id: Option<i64>,
    }
}

/// Where a state holds its history, and where new tokens go.
#[derive(Debug, Clone, Copy)]
pub(super) enum Layout {
    /// History is the last columns, and new tokens push the oldest out.
    Queue,
    /// History ends before this position of each request, modulo the number of columns.
    Ring(Tensor),
    /// History starts at this count less one. It moves to column 0, without its oldest entry,
    /// and all new tokens follow it.
    Speculative(Tensor),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Update {
    pub filter: Filter,
    /// (requests, dim, seqlen), or (1, dim, tokens) with `offsets`. `out` may be the same view.
    pub x: Tensor,
    pub out: Tensor,
    /// (requests + 1), unchecked.
    pub offsets: Option<Tensor>,
    pub requests: usize,
    /// (slots, dim, columns).
    pub state: Tensor,
    pub slots: Slots,
    pub layout: Layout,
}

/// `x` and `out` as (batch, dim, seqlen).
fn batched(x: Tensor, out: Tensor) -> Result<[Tensor; 2]> {
    x.expect_float(TOKENS, x.shape())?;
    let both = [x, expect_like(out, &x)?];
    match x.ndim() {
        2 => Ok(both.map(|tensor| tensor.unsqueeze(2))),
        3 => Ok(both),
        _ => Err(x.shape_error("(batch, dim) or (batch, dim, seqlen)")),
    }
}

impl Operator for ConvUpdate {
    const NAME: &str = "conv_update";
    const IN_PLACE: &[(&str, &str)] = &[("out", "x")];

    fn check(self) -> Result<impl Problem + 'static> {
        let [x, out] = batched(self.x, self.out)?;
        let [requests, dim, _] = x.dims(TOKENS)?;
        let filter = Filter::new(dim, self.weight, self.bias, self.silu)?;
        let (state, indices) = (self.conv_state, self.conv_state_indices);
        if indices.is_none() {
            let [_, _, columns] = state.dims("batch, dim, state_len")?;
            state.expect_shape("batch, dim, state_len", &[requests, dim, columns])?;
        }
        let slots = Slots::of_pool(&state, &filter, requests, indices, [None; 2])?;
        let layout = match self.cache_seqlens {
            Some(positions) => Layout::Ring(positions.expect_index("batch", &[requests])?),
            None => Layout::Queue,
        };
        Ok(Update { filter, x, out, offsets: None, requests, state, slots, layout })
    }
}

impl Operator for ConvServeDecode {
    const NAME: &str = "conv_serve_decode";
    const IN_PLACE: &[(&str, &str)] = &[("out", "x")];

    fn check(self) -> Result<impl Problem + 'static> {
        let mut tokens = self.x.unwrap_or(self.out);
        tokens.name = "x";
        let [mut x, mut out] = batched(tokens, self.out)?;
        let [mut requests, dim, seqlen] = x.dims(TOKENS)?;
        let offsets = self.query_start_loc;
        if let Some(offsets) = offsets {
            tokens.dims::<2>("tokens, dim")?;
            requests = offsets.sequence_count()?;
            [x, out] = [x, out].map(|tensor| tensor.transpose(0, 2));
        }
        let filter = Filter::new(dim, self.weight, self.bias, self.silu)?;
        let indices = self.conv_state_indices.map(|indices| match indices.shape() {
            [_, columns] if *columns > 0 => indices.select(1, 0),
            _ => indices,
        });
        let (pool, padding) = (self.conv_state, [self.null_block_id; 2]);
        let slots = Slots::of_pool(&pool, &filter, requests, indices, padding)?;
        let (state, layout) = match self.num_accepted_tokens {
            None => (pool.narrow(2, 0..filter.history()), Layout::Queue),
            Some(counts) => {
                let needed = (filter.history() + seqlen).saturating_sub(1);
                if pool.shape()[2] < needed {
                    let expected = format!("have at least width - 2 + seqlen = {needed} columns");
                    return Err(Error::value(pool.name, expected, pool.shape()[2]));
                }
                (pool, Layout::Speculative(counts.expect_index("sequences", &[requests])?))
            }
        };
        Ok(Update { filter, x, out, offsets, requests, state, slots, layout })
    }
}

impl Problem for Update {
    fn cpu(&self, threads: usize) -> Result<()> {
        cpu::update(self, threads)
    }

    fn plan(&self, device: &Device, _: &mut dyn Scratch) -> Result<Vec<Launch>> {
        gpu::update(self, device)
    }
}
