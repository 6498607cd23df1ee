//! The inputs that the scan's operators share, and their checks.

use crate::error::{Error, Result};
use crate::tensor::{DType, Tensor};

const TOKENS: &str = "batch, dim, seqlen";

/// The steps from one checkpoint to the next.
pub const CHECKPOINT_STEPS: usize = 32;

/// `B`, `C` or the gradient of one. The last axis is (real) or (real, imaginary).
#[derive(Debug, Clone, Copy)]
pub enum Coefficients {
    /// (dim, dstate, parts).
    Constant(Tensor),
    /// (batch, ngroups, dstate, seqlen, parts). `ngroups` divides `dim`; `B` and `C` may differ in it.
    Varying(Tensor),
}

impl Coefficients {
    pub fn tensor(&self) -> &Tensor {
        let (Self::Constant(tensor) | Self::Varying(tensor)) = self;
        tensor
    }

    /// The number of groups of channels that share their values at each step; 1 for a constant.
    pub fn groups(&self) -> usize {
        match self {
            Self::Constant(_) => 1,
            Self::Varying(tensor) => tensor.shape()[1],
        }
    }
}

/// What both directions read. Every float tensor is real here, with a dtype of its own.
#[derive(Debug, Clone, Copy)]
pub struct Inputs {
    pub batch: usize,
    pub dim: usize,
    pub seqlen: usize,
    pub dstate: usize,
    /// The floats in one element of the state: 1, or 2 if `A` is complex.
    pub parts: usize,
    /// The number of sequences in `cu_seqlens`, or else `batch`.
    pub sequences: usize,
    /// (batch, dim, seqlen), like `delta` and `z`.
    pub u: Tensor,
    pub delta: Tensor,
    /// (dim, dstate, parts).
    pub a: Tensor,
    pub b: Coefficients,
    pub c: Coefficients,
    /// (dim), like `delta_bias`.
    pub d: Option<Tensor>,
    pub z: Option<Tensor>,
    pub delta_bias: Option<Tensor>,
    pub delta_softplus: bool,
    /// (batch, seqlen). Never present together with `cu_seqlens`, which overrides it.
    pub seq_idx: Option<Tensor>,
    /// (sequences + 1).
    pub cu_seqlens: Option<Tensor>,
}

/// The arguments that become [`Inputs`], as they arrived.
pub(super) struct Unchecked {
    pub tokens: [Tensor; 2],
    pub coefficients: [Tensor; 3],
    pub d: Option<Tensor>,
    pub z: Option<Tensor>,
    pub delta_bias: Option<Tensor>,
    pub delta_softplus: bool,
    pub seq_idx: Option<Tensor>,
    pub cu_seqlens: Option<Tensor>,
}

impl Unchecked {
    pub fn check(self) -> Result<Inputs> {
        let ([u, delta], [a, b, c]) = (self.tokens, self.coefficients);
        let [batch, dim, seqlen] = u.dims(TOKENS)?;
        let [_, dstate] = a.dims("dim, dstate")?;
        if let Some(seq_idx) = self.seq_idx {
            seq_idx.expect_index("batch, seqlen", &[batch, seqlen])?;
        }
        let mut inputs = Inputs {
            batch,
            dim,
            seqlen,
            dstate,
            parts: if a.dtype() == DType::C64 { 2 } else { 1 },
            sequences: self.cu_seqlens.map_or(Ok(batch), |offsets| offsets.sequence_count())?,
            u,
            delta,
            a,
            b: Coefficients::Constant(b),
            c: Coefficients::Constant(c),
            d: self.d,
            z: self.z,
            delta_bias: self.delta_bias,
            delta_softplus: self.delta_softplus,
            seq_idx: self.seq_idx.filter(|_| self.cu_seqlens.is_none()),
            cu_seqlens: self.cu_seqlens,
        };
        inputs.expect_tokens(&[Some(u), Some(delta), self.z])?;
        inputs.a = inputs.expect_like_a(a)?;
        inputs.b = inputs.expect_coefficients(b)?;
        inputs.c = inputs.expect_coefficients(c)?;
        inputs.expect_per_channel([self.d, self.delta_bias])?;
        Ok(inputs)
    }
}

impl Inputs {
    /// The shape of the float32 checkpoints. Entry `j` of a row is the state before its step
    /// `(j + 1) * CHECKPOINT_STEPS`, and is unset where a run or a sequence starts there.
    pub fn checkpoint_shape(&self) -> [usize; 4] {
        let count = self.seqlen.saturating_sub(1) / CHECKPOINT_STEPS;
        [self.batch, count, self.dim, self.dstate.next_multiple_of(4) * self.parts]
    }

    /// The checkpoints in a tensor shaped like `u`, each in the place of the steps that follow it.
    /// That tensor can then be `du`: whoever writes those steps has read their checkpoint before.
    fn checkpoints_among_tokens(&self, room: Tensor) -> Result<Tensor> {
        self.expect_tokens(&[Some(room)])?;
        let [_, count, _, floats] = self.checkpoint_shape();
        let fits = self.seq_idx.or(self.cu_seqlens).is_none()
            && self.seqlen == (count + 1) * CHECKPOINT_STEPS
            && CHECKPOINT_STEPS * room.dtype().size() == floats * DType::F32.size()
            && room.is_aligned_along(2, 16);
        if !fits {
            let got = format!("shape {:?} and strides {:?}", room.shape(), room.strides());
            return Err(Error::value(room.name, "have a state's room in every 32 steps", got));
        }
        let tiles = room.bytes_as_floats().unflatten(2, count + 1, floats);
        Ok(tiles.narrow(2, 1..count + 1).transpose(1, 2))
    }

    pub(super) fn expect_checkpoints(&self, tensor: Option<Tensor>) -> Result<Option<Tensor>> {
        let Some(mut tensor) = tensor else { return Ok(None) };
        if tensor.ndim() == 3 {
            tensor = self.checkpoints_among_tokens(tensor)?;
        }
        let shape = self.checkpoint_shape();
        tensor.expect_dtype(&[DType::F32])?.expect_shape("batch, count, dim, state", &shape)?;
        if tensor.is_empty() {
            return Ok(None);
        }
        if !tensor.is_aligned_along(3, 16) {
            let got = format!("strides {:?}", tensor.strides());
            return Err(Error::value(tensor.name, "be dense and aligned to 16 bytes", got));
        }
        Ok(Some(tensor))
    }

    pub(super) fn expect_tokens(&self, tensors: &[Option<Tensor>]) -> Result<()> {
        for tensor in tensors.iter().flatten() {
            tensor.expect_float(TOKENS, &[self.batch, self.dim, self.seqlen])?;
        }
        Ok(())
    }

    pub(super) fn expect_per_channel(&self, tensors: [Option<Tensor>; 2]) -> Result<()> {
        for tensor in tensors.iter().flatten() {
            tensor.expect_float("dim", &[self.dim])?;
        }
        Ok(())
    }

    /// Requires a tensor that is complex if `A` is, and gives it an axis of parts.
    fn expect_numbers(&self, tensor: Tensor, axes: &str, shape: &[usize]) -> Result<Tensor> {
        if self.parts == 1 {
            return Ok(tensor.expect_float(axes, shape)?.unsqueeze(shape.len()));
        }
        Ok(tensor.expect_dtype(&[DType::C64])?.expect_shape(axes, shape)?.view_as_real())
    }

    pub(super) fn expect_like_a(&self, tensor: Tensor) -> Result<Tensor> {
        self.expect_numbers(tensor, "dim, dstate", &[self.dim, self.dstate])
    }

    /// Requires `count` states, and returns them as (count, dim, dstate, parts).
    pub(super) fn expect_pool(&self, tensor: Tensor, axis: &str, count: usize) -> Result<Tensor> {
        let axes = format!("{axis}, dim, dstate");
        self.expect_numbers(tensor, &axes, &[count, self.dim, self.dstate])
    }

    /// Requires one state for each sequence.
    pub(super) fn expect_states(&self, tensor: Option<Tensor>) -> Result<Option<Tensor>> {
        let axis = if self.cu_seqlens.is_some() { "sequences" } else { "batch" };
        tensor.map(|tensor| self.expect_pool(tensor, axis, self.sequences)).transpose()
    }

    pub(super) fn expect_coefficients(&self, tensor: Tensor) -> Result<Coefficients> {
        let Self { batch, dim, seqlen, dstate, parts, .. } = *self;
        let time = if parts == 1 { "seqlen" } else { "2 * seqlen" };
        let grouped = match *tensor.shape() {
            [_, _] => return self.expect_like_a(tensor).map(Coefficients::Constant),
            [_, _, _] => {
                let shape = [batch, dstate, parts * seqlen];
                tensor.expect_float(&format!("batch, dstate, {time}"), &shape)?.unsqueeze(1)
            }
            [_, groups, _, _] if groups == 0 || !dim.is_multiple_of(groups) => {
                let expected = format!("have a number of groups that divides the {dim} channels");
                return Err(Error::value(tensor.name, expected, groups));
            }
            [_, groups, _, _] => {
                let shape = [batch, groups, dstate, parts * seqlen];
                tensor.expect_float(&format!("batch, ngroups, dstate, {time}"), &shape)?
            }
            _ => {
                return Err(tensor.shape_error(format!(
                    "(dim, dstate), (batch, dstate, {time}) or (batch, ngroups, dstate, {time})"
                )));
            }
        };
        Ok(Coefficients::Varying(grouped.unflatten(3, seqlen, parts)))
    }
}
