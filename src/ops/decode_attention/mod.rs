//! Attention of one new token to a cache, with its rotary embedding and its store.

mod cpu;
pub mod gpu;

use crate::arguments;
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::operator::{In, Operator, Out, Problem};

/// The largest head: a team of the narrowest wave holds eight features a lane.
const MAX_HEADDIM: usize = 256;

arguments! {
    /// A row whose position is outside the cache stores nothing, and gives NaN.
    pub struct DecodeAttention {
        /// (batch, nheads + 2 * kv_heads, headdim): the queries, then the key, then the value.
        qkv: In,
        /// (batch, capacity, 2, kv_heads, headdim). Keys are kept turned.
        kv_cache: Out,
        /// (batch, nheads, headdim)
        out: Out,
        /// Each row's position. Without it, all are at `position`.
        lengths_per_sample: Option<In>,
        position: i64,
        softmax_scale: f64,
        rotary_emb_dim: i64,
        rotary_emb_base: f64,
        rotary_emb_interleaved: bool,
    }
}

struct Attention {
    call: DecodeAttention,
    batch: usize,
    capacity: usize,
    kv_heads: usize,
    /// Query heads to a key head.
    group: usize,
    headdim: usize,
    /// Pair `j` of these turns by `position * ratio^j`.
    pairs: usize,
    ratio: f64,
}

impl Operator for DecodeAttention {
    const NAME: &str = "decode_attention";

    fn check(self) -> Result<impl Problem + 'static> {
        const CACHE_AXES: &str = "batch, max_seqlen, 2, num_heads_kv, head_dim";
        let [batch, nheads, headdim] = self.out.dims("batch, num_heads, head_dim")?;
        let [_, capacity, _, kv_heads, _] = self.kv_cache.dims(CACHE_AXES)?;
        self.out.expect_float("batch, num_heads, head_dim", &[batch, nheads, headdim])?;
        self.kv_cache.expect_float(CACHE_AXES, &[batch, capacity, 2, kv_heads, headdim])?;
        if kv_heads == 0 || nheads == 0 || nheads % kv_heads != 0 {
            let expected = format!("have a number of heads that divides the {nheads} of the query");
            return Err(Error::value("kv_cache", expected, kv_heads));
        }
        let axes = "batch, num_heads + 2 * num_heads_kv, head_dim";
        self.qkv.expect_float(axes, &[batch, nheads + 2 * kv_heads, headdim])?;
        if let Some(lengths) = self.lengths_per_sample {
            lengths.expect_index("batch", &[batch])?;
        }
        if !(1..=MAX_HEADDIM).contains(&headdim) {
            return Err(Error::value("head_dim", format!("be from 1 to {MAX_HEADDIM}"), headdim));
        }
        let turned = self.rotary_emb_dim;
        if turned % 2 != 0 || !(0..=headdim as i64).contains(&turned) {
            let expected = format!("be even and at most {headdim}");
            return Err(Error::value("rotary_emb_dim", expected, turned));
        }
        let pairs = turned as usize / 2;
        if pairs > 0 && !(1.0..).contains(&self.rotary_emb_base) {
            return Err(Error::value("rotary_emb_base", "be at least 1", self.rotary_emb_base));
        }
        let ratio = self.rotary_emb_base.powf(-1.0 / pairs.max(1) as f64);
        let group = nheads / kv_heads;
        Ok(Attention { call: self, batch, capacity, kv_heads, group, headdim, pairs, ratio })
    }
}

impl Problem for Attention {
    fn cpu(&self, threads: usize) -> Result<()> {
        cpu::attend(self, threads)
    }

    fn plan(&self, device: &Device, scratch: &mut dyn Scratch) -> Result<Vec<Launch>> {
        gpu::plan(self, device, scratch)
    }
}
