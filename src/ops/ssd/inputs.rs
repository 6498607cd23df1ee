//! The inputs that the forward and backward operators share, and their checks.

use crate::error::{Error, Result};
use crate::tensor::Tensor;

pub(super) const TOKENS: &str = "batch, seqlen, nheads, headdim";
pub(super) const STEPS: &str = "batch, seqlen, nheads";
pub(super) const GROUPS: &str = "batch, seqlen, ngroups, dstate";

/// What both directions read. `x`, `b`, `c` and `z` have one dtype.
#[derive(Debug, Clone, Copy)]
pub struct Inputs {
    pub batch: usize,
    pub seqlen: usize,
    pub nheads: usize,
    pub headdim: usize,
    /// At least 1, and divides `nheads`.
    pub ngroups: usize,
    pub dstate: usize,
    /// The number of sequences in `cu_seqlens`, or 0 without it.
    pub sequences: usize,
    pub x: Tensor,
    pub dt: Tensor,
    pub a: Tensor,
    pub b: Tensor,
    pub c: Tensor,
    /// Always (nheads, headdim): one value a head is broadcast.
    pub d: Option<Tensor>,
    pub z: Option<Tensor>,
    pub dt_bias: Option<Tensor>,
    pub initial_states: Option<Tensor>,
    pub seq_idx: Option<Tensor>,
    pub cu_seqlens: Option<Tensor>,
    pub start_states: Option<Tensor>,
    pub dt_softplus: bool,
    pub dt_min: f32,
    pub dt_max: f32,
    pub restart: bool,
}

/// The [`Inputs`] among either operator's arguments, checked.
macro_rules! checked_inputs {
    ($arguments:expr) => {{
        let arguments = $arguments;
        let [batch, seqlen, nheads, headdim] = arguments.x.dims(TOKENS)?;
        let [_, _, ngroups, dstate] = arguments.B.dims(GROUPS)?;
        Inputs {
            batch,
            seqlen,
            nheads,
            headdim,
            ngroups,
            dstate,
            sequences: arguments.cu_seqlens.map_or(Ok(0), |offsets| offsets.sequence_count())?,
            x: arguments.x,
            dt: arguments.dt,
            a: arguments.A,
            b: arguments.B,
            c: arguments.C,
            d: arguments.D,
            z: arguments.z,
            dt_bias: arguments.dt_bias,
            initial_states: arguments.initial_states,
            seq_idx: arguments.seq_idx,
            cu_seqlens: arguments.cu_seqlens,
            start_states: arguments.start_states,
            dt_softplus: arguments.dt_softplus,
            dt_min: arguments.dt_min as f32,
            dt_max: arguments.dt_max as f32,
            restart: arguments.restart,
        }
        .checked()?
    }};
}
pub(super) use checked_inputs;

impl Inputs {
    /// The states that rows or sequences start from.
    pub fn given_states(&self) -> Option<Tensor> {
        self.start_states.or(self.initial_states)
    }

    pub(super) fn checked(mut self) -> Result<Self> {
        let Self { batch, seqlen, nheads, headdim, ngroups, .. } = self;
        if ngroups == 0 || !nheads.is_multiple_of(ngroups) {
            let expected = format!("have a number of groups that divides the {nheads} heads");
            return Err(Error::value(self.b.name, expected, ngroups));
        }
        self.expect_like_x([Some(self.x), self.z])?;
        self.dt.expect_float(STEPS, &[batch, seqlen, nheads])?;
        self.expect_per_head([Some(self.a), self.dt_bias])?;
        for tensor in [self.b, self.c] {
            self.expect_groups(tensor)?.expect_dtype(&[self.x.dtype()])?;
        }
        self.d = match self.d {
            Some(d) if d.ndim() == 1 => {
                Some(d.expect_float("nheads", &[nheads])?.broadcast(1, headdim))
            }
            Some(d) => Some(d.expect_float("nheads, headdim", &[nheads, headdim])?),
            None => None,
        };
        if self.dt_min.is_nan() || self.dt_max.is_nan() || self.dt_min > self.dt_max {
            let got = format!("({}, {})", self.dt_min, self.dt_max);
            return Err(Error::value("dt_limit", "be a lower and an upper bound", got));
        }
        self.check_packing()?;
        Ok(self)
    }

    fn check_packing(&self) -> Result<()> {
        if let Some(seq_idx) = self.seq_idx {
            seq_idx.expect_index("batch, seqlen", &[self.batch, self.seqlen])?;
        }
        if self.restart && self.cu_seqlens.is_none() {
            return Err(Error::value("cu_seqlens", "be given with per-sequence states", "None"));
        }
        self.expect_none_unused(self.initial_states, self.start_states)?;
        self.expect_states("batch", self.batch, [self.initial_states])?;
        self.expect_sequence_states([self.start_states])
    }

    pub(super) fn expect_none_unused(
        &self,
        rows: Option<Tensor>,
        sequences: Option<Tensor>,
    ) -> Result<()> {
        let Some(unused) = (if self.restart { rows } else { sequences }) else { return Ok(()) };
        let expected = "be None, as states start either per row or per sequence";
        Err(Error::value(unused.name, expected, "a tensor"))
    }

    pub(super) fn expect_like_x<const N: usize>(&self, tensors: [Option<Tensor>; N]) -> Result<()> {
        for tensor in tensors.iter().flatten() {
            tensor.expect_float(TOKENS, self.x.shape())?.expect_dtype(&[self.x.dtype()])?;
        }
        Ok(())
    }

    pub(super) fn expect_per_head(&self, tensors: [Option<Tensor>; 2]) -> Result<()> {
        for tensor in tensors.iter().flatten() {
            tensor.expect_float("nheads", &[self.nheads])?;
        }
        Ok(())
    }

    pub(super) fn expect_groups(&self, tensor: Tensor) -> Result<Tensor> {
        tensor.expect_float(GROUPS, &[self.batch, self.seqlen, self.ngroups, self.dstate])
    }

    pub(super) fn expect_states<const N: usize>(
        &self,
        axis: &str,
        count: usize,
        tensors: [Option<Tensor>; N],
    ) -> Result<()> {
        for tensor in tensors.iter().flatten() {
            let axes = format!("{axis}, nheads, headdim, dstate");
            tensor.expect_float(&axes, &[count, self.nheads, self.headdim, self.dstate])?;
        }
        Ok(())
    }

    pub(super) fn expect_sequence_states<const N: usize>(
        &self,
        tensors: [Option<Tensor>; N],
    ) -> Result<()> {
        match tensors.iter().flatten().next() {
            Some(states) if self.cu_seqlens.is_none() => Err(needs_offsets(states)),
            _ => self.expect_states("sequences", self.sequences, tensors),
        }
    }
}

pub(super) fn needs_offsets(states: &Tensor) -> Error {
    Error::value("cu_seqlens", format!("be given with {}", states.name), "None")
}
