//! Vector loads and stores of adjacent elements in any float dtype.

use std::ptr::copy_nonoverlapping;

use fearless_simd::{u16x16, u32x16};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::simd::{LANES, Select, Simd, SimdBase, SimdFloat, Vector};
use crate::tensor::{DType, Location, Tensor};

/// How a float is stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    F32,
    F16,
    Bf16,
}

impl Format {
    /// The format of a host tensor that was checked to be real.
    #[inline]
    pub fn of(tensor: &Tensor) -> Self {
        assert!(tensor.location() == Location::Host);
        match tensor.dtype() {
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::BF16 => Self::Bf16,
            other => unreachable!("{} was checked to be real, not {other}", tensor.name),
        }
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// # Safety
    /// `from` must be an aligned, readable element.
    #[inline(always)]
    pub unsafe fn get(self, from: *const u8) -> f32 {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => *from.cast::<f32>(),
                Self::F16 => (*from.cast::<f16>()).to_f32(),
                Self::Bf16 => (*from.cast::<bf16>()).to_f32(),
            }
        }
    }

    /// # Safety
    /// `to` must be an aligned, writable element.
    #[inline(always)]
    pub unsafe fn set(self, to: *mut u8, value: f32) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => *to.cast() = value,
                Self::F16 => *to.cast() = f16::from_f32(value),
                Self::Bf16 => *to.cast() = bf16::from_f32(value),
            }
        }
    }

    /// Reads `count <= LANES` elements; the other lanes are 0.
    ///
    /// # Safety
    /// `from` must be readable for `count` elements.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, simd: S, from: *const u8, count: usize) -> Vector<S> {
        let mut staged;
        let mut from = from;
        if count < LANES {
            staged = [0u8; 4 * LANES];
            // SAFETY: the caller vouches for `from`, and `staged` holds a whole vector.
            unsafe { copy_nonoverlapping(from, staged.as_mut_ptr(), count * self.bytes()) };
            from = staged.as_ptr();
        }
        if self == Self::F32 {
            // SAFETY: `from` now points at `LANES` elements.
            return Vector::load_array(simd, unsafe {
                from.cast::<[f32; LANES]>().read_unaligned()
            });
        }
        // SAFETY: as above.
        let bits = unsafe { from.cast::<[u16; LANES]>().read_unaligned() };
        if self == Self::F16 {
            return Vector::load_array(simd, widen_f16(simd, bits));
        }
        let (low, high) = simd.widen_u16x16(u16x16::load_array(simd, bits));
        Vector::from_bits(simd.combine_u32x8(low, high) << 16)
    }

    /// Writes the first `count <= LANES` lanes, rounded to nearest even.
    ///
    /// # Safety
    /// `to` must be writable for `count` elements.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(self, vector: Vector<S>, to: *mut u8, count: usize) {
        let mut staged = std::mem::MaybeUninit::<[f32; LANES]>::uninit();
        let whole = if count < LANES { staged.as_mut_ptr().cast() } else { to };
        if self == Self::F32 {
            // SAFETY: `whole` has room for `LANES` elements.
            unsafe { whole.cast::<[f32; LANES]>().write_unaligned(*vector) };
        } else {
            let bits = if self == Self::F16 { narrow_f16(vector) } else { narrow_bf16(vector) };
            // SAFETY: as above.
            unsafe { whole.cast::<[u16; LANES]>().write_unaligned(bits) };
        }
        if count < LANES {
            // SAFETY: `whole` was just filled, and the caller vouches for `to`.
            unsafe { copy_nonoverlapping(whole, to, count * self.bytes()) };
        }
    }

    /// [`Self::load`] into memory, whose other lanes may keep their values.
    ///
    /// # Safety
    /// As for [`Self::load`], and `to` must be writable and apart from `from`.
    #[inline(always)]
    pub unsafe fn widen<S: Simd>(
        self,
        simd: S,
        from: *const u8,
        to: *mut [f32; LANES],
        count: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self, count) {
                // The usual width of a filter and of its state.
                (Self::F32, 4) => copy_nonoverlapping(from, to.cast(), size_of::<[f32; 4]>()),
                _ => *to = *self.load(simd, from, count),
            }
        }
    }
}

#[inline(always)]
fn narrow_bf16<S: Simd>(vector: Vector<S>) -> [u16; LANES] {
    let (simd, bits) = (vector.simd, vector.to_bits());
    let rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    let (low, high) =
        simd.split_u32x16(vector.is_nan().select(u32x16::splat(simd, 0x7fc0), rounded));
    *simd.narrow_u32x8(low, high)
}

#[inline(always)]
fn widen_f16<S: Simd>(_simd: S, bits: [u16; LANES]) -> [f32; LANES] {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = _simd.level().as_avx2() {
        return f16c::widen(avx2, bits);
    }
    let mut values = [0.0; LANES];
    bits.map(f16::from_bits).convert_to_f32_slice(&mut values);
    values
}

#[inline(always)]
fn narrow_f16<S: Simd>(vector: Vector<S>) -> [u16; LANES] {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = vector.simd.level().as_avx2() {
        return f16c::narrow(avx2, *vector);
    }
    let mut halves = [f16::ZERO; LANES];
    halves.convert_from_f32_slice(vector.as_slice());
    halves.map(f16::to_bits)
}

/// `half` makes a call for every eight elements; these inline.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use fearless_simd::{Simd, SimdBase, SimdInto, f32x16, kernel, u16x16};

    kernel!(
        #[inline(always)]
        pub fn widen(simd: Avx2, bits: [u16; 16]) -> [f32; 16] {
            let (low, high) = simd.split_u16x16(u16x16::load_array(simd, bits));
            let (low, high) = (_mm256_cvtph_ps(low.into()), _mm256_cvtph_ps(high.into()));
            *simd.combine_f32x8(low.simd_into(simd), high.simd_into(simd))
        }
    );

    kernel!(
        #[inline(always)]
        pub fn narrow(simd: Avx2, values: [f32; 16]) -> [u16; 16] {
            let (low, high) = simd.split_f32x16(f32x16::load_array(simd, values));
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low.into());
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high.into());
            *simd.combine_u16x8(low.simd_into(simd), high.simd_into(simd))
        }
    );
}
