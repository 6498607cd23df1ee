//! The residual and gated norms; `kernels-common/norm` has the maths.

mod cpu;
mod gpu;

pub use gpu::UNIT;

use crate::arguments;
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::operator::{In, Operator, Out, Problem};
use crate::tensor::Tensor;

arguments! {
    /// Activations are (dim), (rows, dim) or (batch, seqlen, dim), each in any float dtype.
    /// A call has `residual` or `z`, not both.
    pub struct NormForward {
        x: In,
        weight: In,
        bias: Option<In>,
        residual: Option<In>,
        z: Option<In>,
        out: Out,
        /// Receives `x + residual`.
        residual_out: Option<Out>,
        eps: f64,
        group_size: Option<i64>,
        norm_before_gate: bool,
        is_rms_norm: bool,
    }
}

arguments! {
    /// For a residual norm, `x` is the sum that the forward pass normalised.
    pub struct NormBackward {
        x: In,
        weight: In,
        bias: Option<In>,
        dresidual_out: Option<In>,
        z: Option<In>,
        dout: In,
        dx: Out,
        /// The gradient of `z`; or without `z`, a copy of `dx` in the residual's dtype.
        dz: Option<Out>,
        dweight: Out,
        dbias: Option<Out>,
        /// Receives the forward result again.
        out: Option<Out>,
        eps: f64,
        group_size: Option<i64>,
        norm_before_gate: bool,
        is_rms_norm: bool,
    }
}

/// What the second activation of a call is for. The numbers are shared with `team.h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Side {
    None = 0,
    Residual = 1,
    GateFirst = 2,
    GateLast = 3,
}

/// What both directions read. Activations are (batch, seqlen, dim).
struct Inputs {
    rows: usize,
    seqlen: usize,
    groups: usize,
    /// The features of a group.
    width: usize,
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    side: Option<Tensor>,
    role: Side,
    eps: f32,
    is_rms: bool,
}

struct Forward {
    inputs: Inputs,
    out: Tensor,
    sum: Option<Tensor>,
}

struct Backward {
    inputs: Inputs,
    dout: Tensor,
    dx: Tensor,
    dside: Option<Tensor>,
    dweight: Tensor,
    dbias: Option<Tensor>,
    out: Option<Tensor>,
}

/// `tensor`, which must have the shape of `x`, as (batch, seqlen, dim).
fn like(x: &Tensor, tensor: Tensor) -> Result<Tensor> {
    let tensor = tensor.expect_float("the axes of x", x.shape())?;
    Ok((x.ndim()..3).fold(tensor, |view, _| view.unsqueeze(0)))
}

fn optional_like(x: &Tensor, tensor: Option<Tensor>) -> Result<Option<Tensor>> {
    tensor.map(|tensor| like(x, tensor)).transpose()
}

impl NormForward {
    fn inputs(&self) -> Result<Inputs> {
        if !(1..=3).contains(&self.x.ndim()) {
            return Err(self.x.shape_error("(..., dim)"));
        }
        let x = like(&self.x, self.x)?;
        let [batch, seqlen, dim] = x.dims("batch, seqlen, dim")?;
        let width = match self.group_size {
            None => dim.max(1),
            Some(size @ 1..) if dim.is_multiple_of(size as usize) => size as usize,
            Some(size) => return Err(Error::value("group_size", format!("divide {dim}"), size)),
        };
        if self.eps.is_nan() || self.eps < 0.0 {
            return Err(Error::value("eps", "be at least 0", self.eps));
        }
        let role = match (self.residual, self.z) {
            (None, None) => Side::None,
            (Some(_), None) => Side::Residual,
            (None, Some(_)) if self.norm_before_gate => Side::GateLast,
            (None, Some(_)) => Side::GateFirst,
            (Some(residual), Some(_)) => {
                return Err(Error::value(residual.name, "be None when z is given", "a tensor"));
            }
        };
        Ok(Inputs {
            rows: batch * seqlen,
            seqlen,
            groups: dim / width,
            width,
            x,
            weight: self.weight.expect_float("dim", &[dim])?,
            bias: self.bias.map(|bias| bias.expect_float("dim", &[dim])).transpose()?,
            side: optional_like(&self.x, self.residual.or(self.z))?,
            role,
            eps: self.eps as f32,
            is_rms: self.is_rms_norm,
        })
    }
}

impl Operator for NormForward {
    const NAME: &str = "norm_forward";

    fn check(self) -> Result<impl Problem + 'static> {
        Ok(Forward {
            inputs: self.inputs()?,
            out: like(&self.x, self.out)?,
            sum: optional_like(&self.x, self.residual_out)?,
        })
    }
}

impl Operator for NormBackward {
    const NAME: &str = "norm_backward";

    fn check(self) -> Result<impl Problem + 'static> {
        let Self { x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm, .. } = self;
        let forward = NormForward {
            x,
            weight,
            bias,
            residual: self.dresidual_out,
            z,
            out: self.dx,
            residual_out: None,
            eps,
            group_size,
            norm_before_gate,
            is_rms_norm,
        };
        let inputs = forward.inputs()?;
        if self.dbias.is_some() != bias.is_some() {
            return Err(Error::value("dbias", "be given exactly when bias is", "only one of them"));
        }
        Ok(Backward {
            inputs,
            dout: like(&x, self.dout)?,
            dx: like(&x, self.dx)?,
            dside: optional_like(&x, self.dz)?,
            dweight: self.dweight.expect_float("dim", weight.shape())?,
            dbias: self.dbias.map(|dbias| dbias.expect_float("dim", weight.shape())).transpose()?,
            out: optional_like(&x, self.out)?,
        })
    }
}

impl Problem for Forward {
    fn cpu(&self, threads: usize) -> Result<()> {
        if self.out.is_empty() { Ok(()) } else { cpu::forward(self, threads) }
    }

    fn plan(&self, device: &Device, _: &mut dyn Scratch) -> Result<Vec<Launch>> {
        if self.out.is_empty() { Ok(Vec::new()) } else { Ok(vec![gpu::forward(self, device)?]) }
    }
}

impl Problem for Backward {
    fn cpu(&self, threads: usize) -> Result<()> {
        if self.dweight.is_empty() { Ok(()) } else { cpu::backward(self, threads) }
    }

    fn plan(&self, device: &Device, scratch: &mut dyn Scratch) -> Result<Vec<Launch>> {
        if self.dweight.is_empty() { Ok(Vec::new()) } else { gpu::backward(self, device, scratch) }
    }
}
