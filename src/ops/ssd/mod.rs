//! Mamba-2's chunk scan, forward and backward.
//!
//! ```text
//! step  = clamp(softplus(dt + dt_bias), dt_min, dt_max)
//! state = exp(step * A) * state + step * outer(x, B)
//! out   = (state . C + D * x) * silu(z)
//! ```
//!
//! A token's position is `row * seqlen + t`, and offsets are clamped to the positions that exist.
//! The state before a token is, by the first rule that applies:
//!
//! 1. with `restart`, `start_states[i]` (or zero) at the first token of sequence `i` of `cu_seqlens`;
//! 2. at the start of a row, `initial_states[row]` if the row's first `seq_idx` is 0 or absent,
//!    and otherwise zero;
//! 3. zero where `seq_idx` changes;
//! 4. the state after the previous token.
//!
//! A token is padding if its `seq_idx` is negative or, with `restart`, if no sequence holds it.
//! Its inputs are not used, and its output, its gradients and the state after it are zero.

mod cpu;
mod gpu;
mod inputs;

pub use gpu::{BACKWARD_UNIT, DUET_UNIT, FORWARD_UNIT, RELAY_UNIT, STEPS_UNIT};
pub use inputs::Inputs;
use inputs::{GROUPS, STEPS, TOKENS, checked_inputs, needs_offsets};

use crate::arguments;
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::operator::{In, Operator, Out, Problem};
use crate::tensor::Tensor;

arguments! {
    pub struct SsdForward {
        x: In,
        dt: In,
        A: In,
        B: In,
        C: In,
        D: Option<In>,
        z: Option<In>,
        dt_bias: Option<In>,
        initial_states: Option<In>,
        seq_idx: Option<In>,
        cu_seqlens: Option<In>,
        start_states: Option<In>,
        /// Offsets of the ranges that `end_states` follows, in place of `cu_seqlens`.
        cuts: Option<In>,
        /// The row of `end_states` for each range. One outside the pool is skipped.
        end_slots: Option<In>,
        out: Out,
        /// The state after each row's last token.
        final_states: Option<Out>,
        /// The state after each range's last token. An empty sequence gets its start state, and
        /// an empty range of `cuts` gets zero.
        end_states: Option<Out>,
        dt_softplus: bool,
        dt_min: f64,
        dt_max: f64,
        /// Whether `cu_seqlens` restarts the state, rather than only locating `end_states`.
        restart: bool,
    }
}

arguments! {
    pub struct SsdBackward {
        x: In,
        dt: In,
        A: In,
        B: In,
        C: In,
        D: Option<In>,
        z: Option<In>,
        dt_bias: Option<In>,
        initial_states: Option<In>,
        seq_idx: Option<In>,
        cu_seqlens: Option<In>,
        start_states: Option<In>,
        dout: In,
        dfinal_states: Option<In>,
        dend_states: Option<In>,
        dx: Out,
        ddt: Out,
        dA: Out,
        dB: Out,
        dC: Out,
        dD: Option<Out>,
        dz: Option<Out>,
        ddt_bias: Option<Out>,
        dinitial_states: Option<Out>,
        dstart_states: Option<Out>,
        dt_softplus: bool,
        dt_min: f64,
        dt_max: f64,
        restart: bool,
    }
}

/// Where the states at the ends of ranges of tokens go.
#[derive(Debug, Clone, Copy)]
pub struct Ends {
    /// `cuts`, or else `cu_seqlens`: (ranges + 1).
    pub offsets: Tensor,
    pub ranges: usize,
    /// Whether the ranges are the sequences, so that an empty one gets its start state.
    pub are_sequences: bool,
    /// (ranges), unchecked rows of `states`. Without it, range `j` has row `j`.
    pub slots: Option<Tensor>,
    /// (slots, nheads, headdim, dstate).
    pub states: Tensor,
}

#[derive(Debug, Clone, Copy)]
pub struct Forward {
    pub inputs: Inputs,
    pub out: Tensor,
    pub final_states: Option<Tensor>,
    pub ends: Option<Ends>,
}

impl SsdForward {
    fn checked_ends(&self, inputs: &Inputs, states: Tensor) -> Result<Ends> {
        let offsets = self.cuts.or(self.cu_seqlens).ok_or_else(|| needs_offsets(&states))?;
        let ranges = offsets.sequence_count()?;
        if let Some(slots) = self.end_slots {
            slots.expect_index("sequences", &[ranges])?;
            let [pool, ..] = states.dims::<4>("slots, nheads, headdim, dstate")?;
            inputs.expect_states("slots", pool, [Some(states)])?;
        } else {
            inputs.expect_states("sequences", ranges, [Some(states)])?;
        }
        let are_sequences = self.cuts.is_none();
        Ok(Ends { offsets, ranges, are_sequences, slots: self.end_slots, states })
    }
}

impl Operator for SsdForward {
    const NAME: &str = "ssd_forward";

    fn check(self) -> Result<impl Problem + 'static> {
        let inputs = checked_inputs!(&self);
        inputs.expect_like_x([Some(self.out)])?;
        inputs.expect_states("batch", inputs.batch, [self.final_states])?;
        let ends = self.end_states.map(|states| self.checked_ends(&inputs, states)).transpose()?;
        Ok(Forward { inputs, out: self.out, final_states: self.final_states, ends })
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

/// Each gradient has its input's shape. `dout`, `dx` and `dz` have the dtype of `x`.
#[derive(Debug, Clone, Copy)]
pub struct Backward {
    pub inputs: Inputs,
    pub dout: Tensor,
    pub dfinal_states: Option<Tensor>,
    /// One for each sequence of `cu_seqlens`.
    pub dend_states: Option<Tensor>,
    pub dx: Tensor,
    pub ddt: Tensor,
    pub da: Tensor,
    pub db: Tensor,
    pub dc: Tensor,
    /// (nheads) or (nheads, headdim), as the caller's `D` is.
    pub dd: Option<Tensor>,
    pub dz: Option<Tensor>,
    pub ddt_bias: Option<Tensor>,
    pub dinitial_states: Option<Tensor>,
    pub dstart_states: Option<Tensor>,
}

impl Operator for SsdBackward {
    const NAME: &str = "ssd_backward";

    fn check(self) -> Result<impl Problem + 'static> {
        let inputs = checked_inputs!(&self);
        let optional = [
            ("dD", self.dd_fits()),
            ("dz", self.dz.is_some() == self.z.is_some()),
            ("ddt_bias", self.ddt_bias.is_some() == self.dt_bias.is_some()),
        ];
        if let Some((name, _)) = optional.iter().find(|(_, fits)| !fits) {
            return Err(Error::value(name, "match the input it is the gradient of", "a mismatch"));
        }
        if let Some(dd) = self.dD {
            dd.expect_float("that of D", dd.shape())?;
        }
        inputs.expect_like_x([Some(self.dout), Some(self.dx), self.dz])?;
        self.ddt.expect_float(STEPS, inputs.dt.shape())?;
        inputs.expect_per_head([Some(self.dA), self.ddt_bias])?;
        inputs.expect_states("batch", inputs.batch, [self.dfinal_states, self.dinitial_states])?;
        inputs.expect_sequence_states([self.dend_states, self.dstart_states])?;
        inputs.expect_none_unused(self.dinitial_states, self.dstart_states)?;
        Ok(Backward {
            inputs,
            dout: self.dout,
            dfinal_states: self.dfinal_states,
            dend_states: self.dend_states,
            dx: self.dx,
            ddt: self.ddt,
            da: self.dA,
            db: inputs.expect_groups(self.dB)?,
            dc: inputs.expect_groups(self.dC)?,
            dd: self.dD,
            dz: self.dz,
            ddt_bias: self.ddt_bias,
            dinitial_states: self.dinitial_states,
            dstart_states: self.dstart_states,
        })
    }
}

impl SsdBackward {
    fn dd_fits(&self) -> bool {
        self.dD.as_ref().map(Tensor::shape) == self.D.as_ref().map(Tensor::shape)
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
