//! Decode steps of the selective recurrence; `kernels-common/state_update/update.h` has the maths.

mod cpu;
mod gpu;
mod rounding;

pub use gpu::UNIT;

use crate::arguments;
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::operator::{In, Operator, Out, Problem};
use crate::tensor::{DType, Tensor};

arguments! {
    /// Advances each sequence's state by its tokens: one each, or those of `cu_seqlens`.
    ///
    /// Mamba-1's form has no head axis. Beside a state that has one, an argument may merge its head
    /// axis with the next, and `dt`, `A`, `D` and `dt_bias` may hold one value for each head.
    pub struct StateUpdate {
        x: In,
        state: Out,
        dt: In,
        A: In,
        B: In,
        C: In,
        D: Option<In>,
        z: Option<In>,
        dt_bias: Option<In>,
        out: Out,
        dt_softplus: bool,
        dt_min: f64,
        dt_max: f64,
        /// Whether `A` holds `log(-A)`, as the modules store it.
        a_is_log: bool,
        state_batch_indices: Option<In>,
        dst_state_batch_indices: Option<In>,
        num_accepted_tokens: Option<In>,
        cu_seqlens: Option<In>,
        /// The slot that marks padding. Only a server has one, and its pool and its index tensors
        /// may have rows to spare.
        null_block_id: Option<i64>,
        /// One int64. With it, a float16 state is rounded stochastically.
        seed: Option<In>,
    }
}

/// A checked call. Every tensor has the axes that the kernel's header lists.
struct Update {
    tokens: usize,
    sequences: usize,
    slots: usize,
    nheads: usize,
    headdim: usize,
    ngroups: usize,
    dstate: usize,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Option<Tensor>,
    z: Option<Tensor>,
    dt_bias: Option<Tensor>,
    out: Tensor,
    dt_softplus: bool,
    dt_min: f32,
    dt_max: f32,
    a_is_log: bool,
    /// Both (sequences, columns). Without one, a sequence's slot is its own number.
    sources: Option<Tensor>,
    destinations: Option<Tensor>,
    accepted: Option<Tensor>,
    cu_seqlens: Option<Tensor>,
    null_slot: i64,
    seed: Option<Tensor>,
}

/// How the state's rows divide into heads.
struct Heads {
    nheads: usize,
    headdim: usize,
    /// Whether the caller's state has a head axis.
    explicit: bool,
}

impl Heads {
    /// `tensor` as (tokens, nheads, headdim, dstate), less the axes that are `None`.
    fn view(
        &self,
        tensor: Tensor,
        tokens: Option<usize>,
        dstate: Option<usize>,
        may_be_per_head: bool,
    ) -> Result<Tensor> {
        let Self { nheads, headdim, explicit } = *self;
        let axis = usize::from(tokens.is_some());
        let shape = |middle: &'_ [usize]| {
            let expected = tokens.iter().chain(middle).chain(&dstate);
            tensor.shape().iter().eq(expected)
        };
        tensor.expect_dtype(&[DType::F32, DType::F16, DType::BF16])?;
        if shape(&[nheads, headdim]) {
            return Ok(tensor);
        }
        if shape(&[nheads * headdim]) {
            return Ok(tensor.unflatten(axis, nheads, headdim));
        }
        if may_be_per_head && explicit && tensor.shape().iter().eq(tokens.iter().chain(&[nheads])) {
            let rows = tensor.broadcast(axis + 1, headdim);
            return Ok(dstate.map_or(rows, |dstate| rows.broadcast(axis + 2, dstate)));
        }
        let middle = match explicit {
            true => vec![("nheads", nheads), ("headdim", headdim)],
            false => vec![("dim", nheads * headdim)],
        };
        let axes = tokens.map(|size| ("batch", size)).into_iter().chain(middle);
        let (names, sizes): (Vec<_>, Vec<_>) =
            axes.chain(dstate.map(|size| ("dstate", size))).unzip();
        tensor.expect_shape(&names.join(", "), &sizes)
    }
}

/// `B` or `C` as (tokens, ngroups, dstate).
fn grouped(tensor: Tensor, tokens: usize, ngroups: usize, dstate: usize) -> Result<Tensor> {
    match (tensor.ndim(), ngroups) {
        (2, 1) => Ok(tensor.expect_float("batch, dstate", &[tokens, dstate])?.unsqueeze(1)),
        (2, _) => Ok(tensor
            .expect_float("batch, ngroups * dstate", &[tokens, ngroups * dstate])?
            .unflatten(1, ngroups, dstate)),
        _ => tensor.expect_float("batch, ngroups, dstate", &[tokens, ngroups, dstate]),
    }
}

impl StateUpdate {
    fn has_rows_for(&self, sequences: usize, rows: usize) -> bool {
        rows == sequences || rows > sequences && self.null_block_id.is_some()
    }

    /// A tensor of slots as (sequences, columns).
    fn slot_table(&self, slots: Tensor, sequences: usize) -> Result<Tensor> {
        slots.expect_dtype(&[DType::I32, DType::I64])?;
        let serving = self.null_block_id.is_some();
        match *slots.shape() {
            [rows] if self.has_rows_for(sequences, rows) => Ok(slots.unsqueeze(1)),
            [rows, (1..)] if serving && self.has_rows_for(sequences, rows) => Ok(slots),
            _ if serving => Err(slots.shape_error(format!("({sequences}) or ({sequences}, k)"))),
            _ => Err(slots.shape_error(format!("(batch) = ({sequences})"))),
        }
    }

    fn ngroups(&self, dstate: usize, explicit_heads: bool) -> usize {
        match *self.B.shape() {
            [_, ngroups, _] => ngroups,
            [_, merged] if explicit_heads => (merged / dstate).max(1),
            _ => 1,
        }
    }
}

impl Operator for StateUpdate {
    const NAME: &str = "state_update";
    const IN_PLACE: &[(&str, &str)] = &[("out", "x"), ("out", "z")];

    fn check(self) -> Result<impl Problem + 'static> {
        let state = self.state.expect_dtype(&[DType::F32, DType::F16, DType::BF16])?;
        let (slots, divided, dstate) = match *state.shape() {
            [slots, divided, dstate @ (1..)] | [slots, divided, _, dstate @ (1..)] => {
                (slots, divided, dstate)
            }
            _ => {
                let forms = "(batch, dim, dstate) or (batch, nheads, headdim, dstate)";
                return Err(state.shape_error(format!("{forms} with dstate >= 1")));
            }
        };
        let explicit = state.ndim() == 4;
        let ngroups = self.ngroups(dstate, explicit);
        if ngroups == 0 || !divided.is_multiple_of(ngroups) {
            let expected = format!("have a number of groups that divides {divided}");
            return Err(Error::value("B", expected, ngroups));
        }
        let state = if explicit { state } else { state.unflatten(1, ngroups, divided / ngroups) };
        let (nheads, headdim) = (state.shape()[1], state.shape()[2]);
        let heads = Heads { nheads, headdim, explicit };

        let tokens = self.x.shape().first().copied().unwrap_or(0);
        let x = heads.view(self.x, Some(tokens), None, false)?;
        let sequences = self.cu_seqlens.map_or(Ok(tokens), |offsets| offsets.sequence_count())?;
        let table =
            |slots: Option<Tensor>| slots.map(|s| self.slot_table(s, sequences)).transpose();
        let sources = table(self.state_batch_indices)?;
        if sources.is_none() && !self.has_rows_for(sequences, slots) {
            let expected = format!("have one row for each of the {sequences} sequences");
            return Err(Error::value("state", expected, slots));
        }
        if let Some(accepted) = self.num_accepted_tokens {
            accepted.expect_index("sequences", &[sequences])?;
            if sources.is_none() {
                return Err(Error::value(accepted.name, "come with state_batch_indices", "None"));
            }
        }
        let per_row = |tensor: Option<Tensor>| tensor.map(|t| heads.view(t, None, None, true));
        let seed = self.seed.map(|seed| seed.expect_dtype(&[DType::I64])?.expect_shape("1", &[1]));
        Ok(Update {
            tokens,
            sequences,
            slots,
            nheads,
            headdim,
            ngroups,
            dstate,
            state,
            x,
            dt: heads.view(self.dt, Some(tokens), None, true)?,
            a: heads.view(self.A, None, Some(dstate), true)?,
            b: grouped(self.B, tokens, ngroups, dstate)?,
            c: grouped(self.C, tokens, ngroups, dstate)?,
            d: per_row(self.D).transpose()?,
            z: self.z.map(|z| heads.view(z, Some(tokens), None, false)).transpose()?,
            dt_bias: per_row(self.dt_bias).transpose()?,
            out: heads.view(self.out, Some(tokens), None, false)?,
            dt_softplus: self.dt_softplus,
            dt_min: self.dt_min as f32,
            dt_max: self.dt_max as f32,
            a_is_log: self.a_is_log,
            sources,
            destinations: table(self.dst_state_batch_indices)?.or(sources),
            accepted: self.num_accepted_tokens,
            cu_seqlens: self.cu_seqlens,
            null_slot: self.null_block_id.unwrap_or(-1),
            seed: seed.transpose()?.filter(|_| state.dtype() == DType::F16),
        })
    }
}

impl Update {
    /// Whether `A` is the same along dstate, as Mamba-2's is, so that a row needs one exp.
    fn is_tied(&self) -> bool {
        self.a.strides()[2] == 0
    }
}

impl Problem for Update {
    fn cpu(&self, threads: usize) -> Result<()> {
        if self.out.is_empty() { Ok(()) } else { cpu::update(self, threads) }
    }

    fn plan(&self, device: &Device, _: &mut dyn Scratch) -> Result<Vec<Launch>> {
        if self.out.is_empty() { Ok(Vec::new()) } else { Ok(vec![gpu::plan(self, device)?]) }
    }
}
