//! The backward operator.

use super::inputs::Unchecked;
use super::{Coefficients, Inputs, cpu, gpu};
use crate::arguments;
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::operator::{In, Operator, Out, Problem};
use crate::tensor::Tensor;

/// Each gradient is present with its input, and has the shape that [`Inputs`] gives that.
/// A complex gradient is torch's: the derivatives by the real and by the imaginary part.
#[derive(Debug, Clone, Copy)]
pub struct Backward {
    pub inputs: Inputs,
    /// (sequences, dim, dstate, parts), like the two gradients of states.
    pub start_states: Option<Tensor>,
    /// As the forward pass left them. Without them, they are computed again.
    pub checkpoints: Option<Tensor>,
    pub dout: Tensor,
    pub dend_states: Option<Tensor>,
    pub du: Tensor,
    pub ddelta: Tensor,
    pub da: Tensor,
    pub db: Coefficients,
    pub dc: Coefficients,
    pub dd: Option<Tensor>,
    pub dz: Option<Tensor>,
    pub ddelta_bias: Option<Tensor>,
    pub dstart_states: Option<Tensor>,
    /// Receives the forward pass's output again, for a caller that did not keep it.
    pub out: Option<Tensor>,
}

impl Problem for Backward {
    fn cpu(&self, threads: usize) -> Result<()> {
        cpu::backward(self, threads)
    }

    fn plan(&self, device: &Device, scratch: &mut dyn Scratch) -> Result<Vec<Launch>> {
        gpu::backward(self, device, scratch)
    }
}

arguments! {
    pub struct ScanBackward {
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
        checkpoints: Option<In>,
        dout: In,
        dlast_state: Option<In>,
        du: Out,
        ddelta: Out,
        dA: Out,
        dB: Out,
        dC: Out,
        dD: Option<Out>,
        dz: Option<Out>,
        ddelta_bias: Option<Out>,
        dinitial_state: Option<Out>,
        out: Option<Out>,
    }
}

impl Operator for ScanBackward {
    const NAME: &str = "scan_backward";
    const IN_PLACE: &[(&str, &str)] = &[("du", "checkpoints")];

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
        self.check_pairs()?;
        inputs.expect_tokens(&[Some(self.dout), Some(self.du), Some(self.ddelta)])?;
        inputs.expect_tokens(&[self.dz, self.out])?;
        inputs.expect_per_channel([self.dD, self.ddelta_bias])?;
        Ok(Backward {
            inputs,
            start_states: inputs.expect_states(self.initial_state)?,
            checkpoints: inputs.expect_checkpoints(self.checkpoints)?,
            dout: self.dout,
            dend_states: inputs.expect_states(self.dlast_state)?,
            du: self.du,
            ddelta: self.ddelta,
            da: inputs.expect_like_a(self.dA)?,
            db: inputs.expect_coefficients(self.dB)?,
            dc: inputs.expect_coefficients(self.dC)?,
            dd: self.dD,
            dz: self.dz,
            ddelta_bias: self.ddelta_bias,
            dstart_states: inputs.expect_states(self.dinitial_state)?,
            out: self.out,
        })
    }
}

impl ScanBackward {
    fn check_pairs(&self) -> Result<()> {
        let pairs = [
            ("dB", Some(self.B), Some(self.dB)),
            ("dC", Some(self.C), Some(self.dC)),
            ("dD", self.D, self.dD),
            ("dz", self.z, self.dz),
            ("ddelta_bias", self.delta_bias, self.ddelta_bias),
        ];
        for (name, input, gradient) in &pairs {
            let [expected, got] =
                [input, gradient].map(|tensor| tensor.as_ref().map(Tensor::shape));
            if expected != got {
                let [expected, got] = [expected, got]
                    .map(|shape| shape.map_or("None".into(), |shape| format!("{shape:?}")));
                return Err(Error::value(name, format!("match its input, {expected}"), got));
            }
        }
        Ok(())
    }
}
