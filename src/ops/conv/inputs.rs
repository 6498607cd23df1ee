//! The checked arguments that the convolution's operators share.

use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// The widest filter.
pub const MAX_WIDTH: usize = 64;

pub const TOKENS: &str = "batch, dim, seqlen";

#[derive(Debug, Clone, Copy)]
pub struct Filter {
    /// (dim, width), oldest tap first.
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub width: usize,
    pub silu: bool,
}

impl Filter {
    pub fn new(dim: usize, weight: Tensor, bias: Option<Tensor>, silu: bool) -> Result<Self> {
        let [_, width] = weight.dims("dim, width")?;
        weight.expect_float("dim, width", &[dim, width])?;
        if !(1..=MAX_WIDTH).contains(&width) {
            let expected = format!("have a width from 1 to {MAX_WIDTH}");
            return Err(Error::value(weight.name, expected, width));
        }
        let bias = bias.map(|bias| bias.expect_float("dim", &[dim])).transpose()?;
        Ok(Self { weight, bias, width, silu })
    }

    /// How many earlier tokens an output depends on.
    pub fn history(&self) -> usize {
        self.width - 1
    }
}

/// The tokens, and how they divide into sequences.
#[derive(Debug, Clone, Copy)]
pub struct Tokens {
    /// (batch, dim, seqlen).
    pub x: Tensor,
    pub batch: usize,
    pub dim: usize,
    pub seqlen: usize,
    /// At most one of these two is present.
    pub seq_idx: Option<Tensor>,
    pub cu_seqlens: Option<Tensor>,
    /// How many states there are: one for each sequence of `cu_seqlens`, or else for each row.
    pub sequences: usize,
}

impl Tokens {
    pub fn new(x: Tensor, seq_idx: Option<Tensor>, cu_seqlens: Option<Tensor>) -> Result<Self> {
        let [batch, dim, seqlen] = x.dims(TOKENS)?;
        x.expect_float(TOKENS, x.shape())?;
        if let Some(seq_idx) = seq_idx {
            seq_idx.expect_index("batch, seqlen", &[batch, seqlen])?;
        }
        let sequences = cu_seqlens.map_or(Ok(batch), |offsets| offsets.sequence_count())?;
        let seq_idx = seq_idx.filter(|_| cu_seqlens.is_none());
        Ok(Self { x, batch, dim, seqlen, seq_idx, cu_seqlens, sequences })
    }

    /// Whether channels are closer together in memory than tokens.
    pub fn is_channel_last(&self) -> bool {
        let [across, along] = [1, 2].map(|axis| self.x.strides()[axis].unsigned_abs());
        self.seqlen <= 1 || (self.dim > 1 && across < along)
    }

    /// Requires a state of `columns` columns for each sequence; `what` names that size.
    pub fn expect_states(&self, states: Tensor, what: &str, columns: usize) -> Result<Tensor> {
        let shape = [self.sequences, self.dim, columns];
        if states.shape() != shape {
            let rows = if self.cu_seqlens.is_some() { "sequences" } else { "batch" };
            states.expect_shape(&format!("{rows}, dim, {what}"), &shape)?;
        }
        states.expect_float("", &shape)
    }

    /// [`Self::expect_states`] with any number of columns.
    pub fn expect_tails(&self, states: Tensor) -> Result<Tensor> {
        let [_, _, columns] = states.dims("batch, dim, columns")?;
        self.expect_states(states, "columns", columns)
    }
}

/// Requires the shape and dtype of `x`.
pub fn expect_like(tensor: Tensor, x: &Tensor) -> Result<Tensor> {
    tensor.expect_dtype(&[x.dtype()])?.expect_shape("that of x", x.shape())
}

/// Which row of a tensor of states each sequence has.
#[derive(Debug, Clone, Copy)]
pub struct Slots {
    /// (sequences), unchecked. Without it, sequence `i` has row `i`.
    pub indices: Option<Tensor>,
    pub count: usize,
    /// Indices that mark padding, as any outside `0..count` does.
    pub padding: [i64; 2],
}

impl Slots {
    pub fn in_order(count: usize) -> Self {
        Self { indices: None, count, padding: [-1; 2] }
    }

    /// Checks a pool that holds the `filter`'s history for each of `sequences`.
    pub fn of_pool(
        pool: &Tensor,
        filter: &Filter,
        sequences: usize,
        indices: Option<Tensor>,
        padding: [Option<i64>; 2],
    ) -> Result<Self> {
        const POOL: &str = "slots, dim, state_len";
        let [count, _, state_len] = pool.dims(POOL)?;
        pool.expect_float(POOL, &[count, filter.weight.shape()[0], state_len])?;
        if state_len < filter.history() {
            let expected = format!("have at least width - 1 = {} columns", filter.history());
            return Err(Error::value(pool.name, expected, state_len));
        }
        match indices {
            Some(indices) => drop(indices.expect_index("sequences", &[sequences])?),
            None if count < sequences => {
                let expected = format!("have a row for each of the {sequences} sequences");
                return Err(Error::value(pool.name, expected, count));
            }
            None => {}
        }
        Ok(Self { indices, count, padding: padding.map(|index| index.unwrap_or(-1)) })
    }

    /// The row of `sequence`, unless it is padding. Host tensors only.
    pub fn get(&self, sequence: usize) -> Option<usize> {
        let Some(indices) = &self.indices else { return Some(sequence) };
        let index = indices.get_index(&[sequence]);
        let slot = usize::try_from(index).ok()?;
        (slot < self.count && !self.padding.contains(&index)).then_some(slot)
    }
}

/// The tokens, and what came before them.
#[derive(Debug, Clone, Copy)]
pub struct Stream {
    pub tokens: Tokens,
    /// (slots, dim, width - 1): the inputs before each sequence.
    pub initial: Option<Tensor>,
    /// (sequences): which sequences have them. Without it, all do.
    pub resumes: Option<Tensor>,
    pub slots: Slots,
}

impl Stream {
    pub fn new(tokens: Tokens, initial: Option<Tensor>, history: usize) -> Result<Self> {
        let checked = |states| tokens.expect_states(states, "width - 1", history);
        let initial = initial.map(checked).transpose()?;
        Ok(Self { tokens, initial, resumes: None, slots: Slots::in_order(tokens.sequences) })
    }
}
