//! Working memory for the CPU kernels.

use std::ops::{Deref, DerefMut};

use super::simd::LANES;
use crate::error::{Error, Result};

/// Floats that start on a cache line, so that no vector straddles two.
#[derive(Default)]
pub struct Buffer {
    values: Vec<f32>,
    start: usize,
}

impl Buffer {
    /// As many zeros as `shape` has elements, or an error if memory is short.
    pub fn zeros(shape: &[usize]) -> Result<Self> {
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        let mut values = Vec::<f32>::new();
        if values.try_reserve_exact(len.saturating_add(LANES)).is_err() {
            let bytes = len.saturating_mul(size_of::<f32>());
            return Err(Error::Memory(format!(
                "could not allocate {bytes} bytes of working memory"
            )));
        }
        let start = values.as_ptr().align_offset(LANES * size_of::<f32>()).min(LANES);
        values.resize(start + len, 0.0);
        Ok(Self { values, start })
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..]
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..]
    }
}
