//! Working memory for the CPU kernels.

use std::alloc::{Layout, alloc_zeroed};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::pages;
use super::simd::LANES;
use crate::error::{Error, Result};
use crate::tensor::{DType, Location, Tensor};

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
        let short = || {
            let bytes = len.saturating_mul(size_of::<f32>());
            Error::Memory(format!("could not allocate {bytes} bytes of working memory"))
        };
        let capacity = len.saturating_add(LANES);
        let layout = Layout::array::<f32>(capacity).map_err(|_| short())?;
        // Large blocks come zeroed from the system, so the threads that use them fault them in.
        // SAFETY: the layout is not empty.
        let memory = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(short)?.cast::<f32>();
        pages::expect_writes(memory.addr().get()..memory.addr().get() + layout.size());
        let start = memory.align_offset(LANES * size_of::<f32>()).min(LANES);
        // SAFETY: the global allocator made `capacity` floats, all of them 0.
        let values = unsafe { Vec::from_raw_parts(memory.as_ptr(), start + len, capacity) };
        Ok(Self { values, start })
    }

    /// [`Self::zeros`], and a row-major view of them.
    ///
    /// # Safety
    /// The view may be used only while the buffer lives.
    pub unsafe fn with_view(name: &'static str, shape: &[usize]) -> Result<(Self, Tensor)> {
        let mut memory = Self::zeros(shape)?;
        let address = memory.as_mut_ptr() as usize;
        // SAFETY: the floats have this shape and never move; the rest is the caller's promise.
        let view = unsafe { Tensor::contiguous(name, address, DType::F32, Location::Host, shape) }?;
        Ok((memory, view))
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
