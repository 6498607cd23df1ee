//! The vector type of the CPU kernels, and the choice of instruction set at run time.
//!
//! A kernel is an `#[inline(always)]` function generic over `S: Simd`, entered through
//! [`vectorized!`]. Whatever it calls with vectors must be `#[inline(always)]` too, closures
//! included: a function that is not inlined is compiled for the baseline instruction set.

use std::sync::atomic::{AtomicU8, Ordering};

use fearless_simd::Level;
pub use fearless_simd::prelude::*;

/// Floats in a [`Vector`]. It is the same everywhere, so that sums keep one order.
pub const LANES: usize = 16;

/// One AVX-512 register, two of AVX2 or four of NEON.
pub type Vector<S> = fearless_simd::f32x16<S>;

/// The best instruction set of this processor, within the cap that torch's
/// `ATEN_CPU_CAPABILITY` (`default` or `avx2`) sets.
pub fn level() -> Level {
    const UNREAD: u8 = 0;
    const BASELINE: u8 = 1;
    const AVX2: u8 = 2;
    const AVX512: u8 = 3;
    const DETECTED: u8 = 4;
    // Not a `OnceLock`, which a child forked during its first use would wait on for ever.
    static CHOICE: AtomicU8 = AtomicU8::new(UNREAD);

    let mut choice = CHOICE.load(Ordering::Relaxed);
    if choice == UNREAD {
        choice = match std::env::var("ATEN_CPU_CAPABILITY").as_deref() {
            Ok("default") => BASELINE,
            Ok("avx2") => AVX2,
            _ if has_avx512() => AVX512,
            _ => DETECTED,
        };
        CHOICE.store(choice, Ordering::Relaxed);
    }
    match choice {
        BASELINE => Level::baseline(),
        #[cfg(target_arch = "x86_64")]
        AVX2 => Level::new().as_avx2().map_or(Level::baseline(), Level::Avx2),
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `has_avx512` left out only the token's features for AES, SHA, random numbers and
        // saving registers. Only their intrinsics emit those, and neither we nor the library call one.
        AVX512 => Level::Avx512(unsafe { fearless_simd::Avx512::assume_supported() }),
        _ => Level::new(),
    }
}

/// Whether the processor has Ice Lake's vector instructions. `Level::new` also asks for `xsaves`,
/// which only a kernel can run and some hypervisors hide.
#[cfg(target_arch = "x86_64")]
fn has_avx512() -> bool {
    macro_rules! has {
        ($($feature:tt)*) => { $(is_x86_feature_detected!($feature))&&* };
    }
    Level::new().as_avx2().is_some()
        && has!("avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl" "avx512bitalg")
        && has!("avx512ifma" "avx512vbmi" "avx512vbmi2" "avx512vnni" "avx512vpopcntdq")
        && has!("adx" "gfni" "pclmulqdq" "vpclmulqdq")
}

#[cfg(not(target_arch = "x86_64"))]
fn has_avx512() -> bool {
    false
}

/// The instruction sets that this processor can run our kernels with.
#[cfg(test)]
pub fn levels() -> Vec<Level> {
    #[cfg(target_arch = "x86_64")]
    let capped = Level::new().as_avx2().map(Level::Avx2);
    #[cfg(not(target_arch = "x86_64"))]
    let capped = None;
    [Level::baseline(), level()].into_iter().chain(capped).collect()
}

/// The name of the instruction set in use, for reports.
pub fn level_name() -> &'static str {
    match level() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(_) => "AVX-512",
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(_) => "AVX2",
        _ if cfg!(target_arch = "x86_64") => "SSE2",
        _ if cfg!(target_arch = "aarch64") => "NEON",
        _ => "scalar",
    }
}

/// `vectorized!(simd => kernel(simd, ...))` runs the kernel with the best instruction set.
///
/// Unlike `fearless_simd::dispatch!` it makes no SSE4.2 copy, which few machines would run.
#[cfg(target_arch = "x86_64")]
macro_rules! vectorized {
    ($simd:ident => $body:expr) => {
        match $crate::cpu::simd::level() {
            ::fearless_simd::Level::Avx512($simd) => $crate::cpu::simd::vectorized!(@ $simd, $body),
            ::fearless_simd::Level::Avx2($simd) => $crate::cpu::simd::vectorized!(@ $simd, $body),
            other => {
                let $simd = other.as_sse2().expect("x86-64 includes SSE2");
                $crate::cpu::simd::vectorized!(@ $simd, $body)
            }
        }
    };
    (@ $simd:ident, $body:expr) => {
        ::fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
    };
}

/// `vectorized!(simd => kernel(simd, ...))` runs the kernel with the best instruction set.
#[cfg(not(target_arch = "x86_64"))]
macro_rules! vectorized {
    ($simd:ident => $body:expr) => {
        ::fearless_simd::dispatch!($crate::cpu::simd::level(), $simd => $body)
    };
}
pub(crate) use vectorized;

/// `value` in every lane.
#[inline(always)]
pub fn splat<S: Simd>(simd: S, value: f32) -> Vector<S> {
    simd.splat_f32x16(value)
}

/// `values[at..at + LANES]`.
#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32], at: usize) -> Vector<S> {
    Vector::from_slice(simd, &values[at..at + LANES])
}

/// Writes `values[at..at + LANES]`.
#[inline(always)]
pub fn store<S: Simd>(vector: Vector<S>, values: &mut [f32], at: usize) {
    vector.store_slice(&mut values[at..at + LANES]);
}

/// `len` rounded up to whole vectors.
pub const fn padded(len: usize) -> usize {
    len.next_multiple_of(LANES)
}

/// Lane `i` of the result is the sum of the lanes of `rows[i]`.
#[inline(always)]
pub fn sum_each<S: Simd>(mut rows: [Vector<S>; LANES]) -> Vector<S> {
    for count in [8, 4, 2, 1] {
        for i in 0..count {
            let (even, odd) = rows[2 * i].deinterleave(rows[2 * i + 1]);
            rows[i] = even + odd;
        }
    }
    rows[0]
}
