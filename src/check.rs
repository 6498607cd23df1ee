//! Checks of one argument. Each error names the argument, what was expected and what arrived.

use std::fmt::Display;

use crate::error::{Error, Result};
use crate::tensor::{DType, Tensor};

fn joined(items: &[impl Display], separator: &str) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(separator)
}

impl Tensor {
    /// An error saying that this tensor must have shape `expected`.
    #[cold]
    pub fn shape_error(&self, expected: impl Display) -> Error {
        let got = format!("({})", joined(self.shape(), ", "));
        Error::value(self.name, format!("have shape {expected}"), got)
    }

    /// The sizes of a tensor that must have `N` axes, named in `axes` as "batch, dim".
    pub fn dims<const N: usize>(&self, axes: &str) -> Result<[usize; N]> {
        self.shape().try_into().map_err(|_| self.shape_error(format!("({axes})")))
    }

    pub fn expect_shape(&self, axes: &str, shape: &[usize]) -> Result<Self> {
        if self.shape() == shape {
            return Ok(*self);
        }
        Err(self.shape_error(format!("({axes}) = ({})", joined(shape, ", "))))
    }

    pub fn expect_dtype(&self, allowed: &[DType]) -> Result<Self> {
        if allowed.contains(&self.dtype()) {
            return Ok(*self);
        }
        Err(Error::kind(self.name, format!("be {}", joined(allowed, " or ")), self.dtype()))
    }

    /// Requires float32, float16 or bfloat16, and the given shape.
    pub fn expect_float(&self, axes: &str, shape: &[usize]) -> Result<Self> {
        self.expect_dtype(&[DType::F32, DType::F16, DType::BF16])?.expect_shape(axes, shape)
    }

    /// Requires int32 or int64, and the given shape.
    pub fn expect_index(&self, axes: &str, shape: &[usize]) -> Result<Self> {
        self.expect_dtype(&[DType::I32, DType::I64])?.expect_shape(axes, shape)
    }

    /// Requires bool or an integer dtype, and the given shape.
    pub fn expect_flags(&self, axes: &str, shape: &[usize]) -> Result<Self> {
        self.expect_dtype(&[DType::Bool, DType::I32, DType::I64])?.expect_shape(axes, shape)
    }

    /// The number of sequences that a tensor of offsets, such as `cu_seqlens`, describes.
    pub fn sequence_count(&self) -> Result<usize> {
        match self.expect_dtype(&[DType::I32, DType::I64])?.shape() {
            &[offsets] if offsets > 0 => Ok(offsets - 1),
            _ => Err(self.shape_error("(sequences + 1)")),
        }
    }
}
