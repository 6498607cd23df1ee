//! A linear layer on the few rows of a decode step, whose time is that of reading the weight.

mod cpu;
pub mod gpu;

use crate::arguments;
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::operator::{In, Operator, Out, Problem};
use crate::tensor::DType;

/// With more rows, matrix units win.
const MAX_ROWS: usize = 4;

arguments! {
    /// `out = x @ weight.T + bias`. Callers send torch whatever this refuses.
    pub struct SkinnyLinear {
        /// (rows, in_features)
        x: In,
        /// (out_features, in_features)
        weight: In,
        bias: Option<In>,
        out: Out,
        /// Gives the first half of the features times the silu of the second.
        swiglu: bool,
    }
}

struct Product {
    call: SkinnyLinear,
    rows: usize,
    depth: usize,
    outputs: usize,
}

impl Operator for SkinnyLinear {
    const NAME: &str = "skinny_linear";

    fn check(self) -> Result<impl Problem + 'static> {
        let [rows, depth] = self.x.dims("rows, in_features")?;
        let [_, outputs] = self.out.dims("rows, out_features")?;
        let features = outputs << u8::from(self.swiglu);
        self.x.expect_dtype(&[DType::F16, DType::BF16])?;
        self.weight.expect_dtype(&[self.x.dtype()])?;
        self.weight.expect_shape("out_features, in_features", &[features, depth])?;
        self.out.expect_float("rows, out_features", &[rows, outputs])?;
        if let Some(bias) = self.bias {
            bias.expect_float("out_features", &[features])?;
        }
        if !(1..=MAX_ROWS).contains(&rows) {
            return Err(Error::value("x", format!("have 1 to {MAX_ROWS} rows"), rows));
        }
        for tensor in [self.x, self.weight] {
            if depth % 8 != 0 || !tensor.is_aligned_along(1, 16) {
                let got = format!("shape {:?} and strides {:?}", tensor.shape(), tensor.strides());
                return Err(Error::value(tensor.name, "have rows of aligned 16-byte pieces", got));
            }
        }
        Ok(Product { call: self, rows, depth, outputs })
    }
}

impl Problem for Product {
    fn cpu(&self, threads: usize) -> Result<()> {
        cpu::multiply(self, threads)
    }

    fn plan(&self, device: &Device, _: &mut dyn Scratch) -> Result<Vec<Launch>> {
        Ok(vec![gpu::plan(self, device)?])
    }
}
