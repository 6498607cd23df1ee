//! Exponentials and activations on vectors, within three units in the last place.
//!
//! NaN goes through every function, and infinities give the limit that torch gives. The
//! polynomials of the exponentials and the logarithm are minimax fits of the relative error.

use std::f32::consts::LOG2_E;

use super::simd::{
    LANES, Select, Simd, SimdBase, SimdFloat, SimdMask, Vector, load, splat, store, vectorized,
};

/// Adding it rounds a small float to an integer, which then stands in the low bits of the sum.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: Vector<S>, highest_first: [f32; N]) -> Vector<S> {
    let mut sum = splat(x.simd, highest_first[0]);
    for &coefficient in &highest_first[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// `x` limited to `low..=high`. NaN stays.
#[inline(always)]
pub fn clamp<S: Simd>(x: Vector<S>, low: f32, high: f32) -> Vector<S> {
    let (low, high) = (splat(x.simd, low), splat(x.simd, high));
    if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        // Given a NaN, x86 returns the second operand and NEON the NaN.
        high.min(low.max(x))
    } else {
        let x = x.simd_lt(low).select(low, x);
        x.simd_gt(high).select(high, x)
    }
}

/// `e^x`. Results may flush to 0 below `2^-125`.
#[inline(always)]
pub fn exp<S: Simd>(x: Vector<S>) -> Vector<S> {
    // ln 2 in two parts; the first is short, so that its product with `n` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    // `2^128` is no float, so the result is `2 e^r` times `2^(n - 1)`.
    const TWICE: [f32; 7] =
        [2.762_922_6e-3, 1.673_742e-2, 8.333_678e-2, 0.333_330_42, 0.999_999_9, 2.0, 2.0];
    let x = clamp(x, -87.5, 89.0);
    let rounded = x.mul_add(LOG2_E, ROUNDER + 126.0);
    let n = rounded - (ROUNDER + 126.0);
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    polynomial(r, TWICE) * Vector::from_bits(rounded.to_bits() << 23)
}

const EXP2_TERMS: [f32; 6] =
    [1.340_043_6e-3, 9.666_373e-3, 5.550_333e-2, 0.240_223_48, std::f32::consts::LN_2, 1.0];

/// `2^x`, cheaper than [`exp`], for decay factors.
///
/// The error vanishes with `x`, so it does not build up over a slow decay. Results may flush to 0
/// below `2^-126` and overflow from `2^127.5`.
#[inline(always)]
pub fn exp2<S: Simd>(x: Vector<S>) -> Vector<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = x.simd.level().as_avx512() {
        let fraction = Vector::load_array(x.simd, avx512::fraction(avx512, *x));
        let power = avx512::scale(avx512, *polynomial(fraction, EXP2_TERMS), *(x - fraction));
        return Vector::load_array(x.simd, power);
    }
    let x = clamp(x, -127.0, 128.0);
    let rounded = x + ROUNDER;
    let power = Vector::from_bits((rounded.to_bits() + 127) << 23);
    polynomial(x - (rounded - ROUNDER), EXP2_TERMS) * power
}

/// Whether [`exp2_moderate`] is right for every value up to the size of `x`, and faster.
#[inline(always)]
pub fn is_moderate<S: Simd>(x: Vector<S>) -> bool {
    // AVX-512 scales by a power of two in one instruction, whatever its size.
    S::f32s::LEN < LANES && x.abs().simd_le(125.0).all_true()
}

/// The bits of [`exp2`] where [`is_moderate`] holds, and nonsense elsewhere.
#[inline(always)]
pub fn exp2_moderate<S: Simd>(x: Vector<S>) -> Vector<S> {
    let rounded = x + ROUNDER;
    let mantissa = polynomial(x - (rounded - ROUNDER), EXP2_TERMS);
    Vector::from_bits(mantissa.to_bits() + (rounded.to_bits() << 23))
}

/// The larger of `|x|` and `size`, which is not negative. NaN is the largest.
#[inline(always)]
pub fn larger_size<S: Simd>(size: Vector<S>, x: Vector<S>) -> Vector<S> {
    Vector::from_bits(size.to_bits().max(x.abs().to_bits()))
}

/// `e^-|x|`, from which [`softplus_given`] and [`sigmoid_given`] follow.
#[inline(always)]
pub fn tail<S: Simd>(x: Vector<S>) -> Vector<S> {
    exp(-x.abs())
}

/// `log(1 + e^x)`, which rounds to `x` above 20. Its derivative is [`sigmoid`].
#[inline(always)]
pub fn softplus<S: Simd>(x: Vector<S>) -> Vector<S> {
    softplus_given(x, tail(x))
}

/// [`softplus`] of `x`, given its [`tail`].
#[inline(always)]
pub fn softplus_given<S: Simd>(x: Vector<S>, tail: Vector<S>) -> Vector<S> {
    // log(1 + e) = 2 atanh(e / (2 + e)), with the argument in 0..=1/3.
    let s = tail / (tail + 2.0);
    let terms = [0.280_244_6, 0.279_991_42, 0.400_217, 0.666_664_1, 2.0];
    s.mul_add(polynomial(s * s, terms), x.max(0.0))
}

/// [`sigmoid`] of `x`, given its [`tail`].
#[inline(always)]
pub fn sigmoid_given<S: Simd>(x: Vector<S>, tail: Vector<S>) -> Vector<S> {
    x.simd_lt(0.0).select(tail, splat(x.simd, 1.0)) / (tail + 1.0)
}

/// The cosine and the sine of `pi * x`, to an absolute error of 2e-7. Needs `|x| < 2^22`.
#[inline(always)]
pub fn cos_sin_pi<S: Simd>(x: Vector<S>) -> [Vector<S>; 2] {
    const COS: [f32; 7] = [
        1.0 / 479_001_600.0,
        -1.0 / 3_628_800.0,
        1.0 / 40320.0,
        -1.0 / 720.0,
        1.0 / 24.0,
        -0.5,
        1.0,
    ];
    const SIN: [f32; 6] =
        [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    let rounded = x + ROUNDER;
    let angle = (x - (rounded - ROUNDER)) * std::f32::consts::PI;
    let (square, odd) = (angle * angle, rounded.to_bits() << 31);
    let (cos, sin) = (polynomial(square, COS), polynomial(square, SIN) * angle);
    [Vector::from_bits(cos.to_bits() ^ odd), Vector::from_bits(sin.to_bits() ^ odd)]
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub fn sigmoid<S: Simd>(x: Vector<S>) -> Vector<S> {
    splat(x.simd, 1.0) / (exp(-x) + 1.0)
}

/// `x * sigmoid(x)`.
#[inline(always)]
pub fn silu<S: Simd>(x: Vector<S>) -> Vector<S> {
    x / (exp(-x) + 1.0)
}

/// [`silu`] and its derivative.
#[inline(always)]
pub fn silu_with_slope<S: Simd>(x: Vector<S>) -> (Vector<S>, Vector<S>) {
    let sigmoid = sigmoid(x);
    let silu = x * sigmoid;
    (silu, silu.mul_add(splat(x.simd, 1.0) - sigmoid, sigmoid))
}

/// `values *= silu(z)`, for whole vectors.
pub fn gate(values: &mut [f32], z: &[f32]) {
    vectorized!(simd => for at in (0..values.len()).step_by(LANES) {
        store(load(simd, values, at) * silu(load(simd, z, at)), values, at);
    });
}

#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::{_MM_FROUND_NO_EXC, _mm512_reduce_ps, _mm512_scalef_ps};

    use fearless_simd::{SimdBase, SimdInto, f32x16, kernel};

    kernel!(
        /// `x` less the nearest integer; 0 for an infinity.
        #[inline(always)]
        pub fn fraction(simd: Avx512, x: [f32; 16]) -> [f32; 16] {
            let x = f32x16::load_array(simd, x).into();
            let fraction: f32x16<_> = _mm512_reduce_ps::<_MM_FROUND_NO_EXC>(x).simd_into(simd);
            *fraction
        }
    );

    kernel!(
        /// `x * 2^n`.
        #[inline(always)]
        pub fn scale(simd: Avx512, x: [f32; 16], n: [f32; 16]) -> [f32; 16] {
            let (x, n) = (f32x16::load_array(simd, x), f32x16::load_array(simd, n));
            let scaled: f32x16<_> = _mm512_scalef_ps(x.into(), n.into()).simd_into(simd);
            *scaled
        }
    );
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch};

    use super::*;
    use crate::cpu::simd::levels;

    #[inline(always)]
    fn evaluate<S: Simd>(simd: S, x: f32) -> [f32; 6] {
        let x = splat(simd, x);
        [
            exp(x)[0],
            exp2(x)[0],
            softplus(x)[0],
            sigmoid(x)[0],
            silu(x)[0],
            sigmoid_given(x, tail(x))[0],
        ]
    }

    #[test]
    fn cosine_and_sine_match_float64() {
        for x in (-20_000..20_000).map(|i| i as f32 * 0.004_217) {
            let (sin, cos) = (f64::from(x) * std::f64::consts::PI).sin_cos();
            let got = dispatch!(Level::new(), simd => cos_sin_pi(splat(simd, x)).map(|v| v[0]));
            assert!(
                (f64::from(got[0]) - cos).abs().max((f64::from(got[1]) - sin).abs()) < 2e-7,
                "{x}"
            );
        }
    }

    #[test]
    fn exp_overflows_where_float32_does() {
        for level in levels() {
            let exp = |x| dispatch!(level, simd => exp(splat(simd, x))[0]);
            assert!((exp(88.72) / 88.72f32.exp() - 1.0).abs() < 1e-6, "{level:?}");
            assert_eq!(exp(88.73), f32::INFINITY, "{level:?}");
        }
    }

    fn native_lanes<S: Simd>(_: S) -> usize {
        S::f32s::LEN
    }

    #[test]
    fn the_short_cut_changes_no_bit_wherever_it_is_allowed() {
        let ends = [f32::NAN, f32::from_bits(0xffc0_01ff), f32::INFINITY, f32::NEG_INFINITY, 1e30];
        for level in levels() {
            let mut allowed = 0;
            // Steps of a power of two include the ties of the rounding.
            for x in (-130 * 64..=130 * 64).map(|i| i as f32 / 64.0).chain(ends) {
                dispatch!(level, simd => {
                    let mut lanes = splat(simd, 1.0);
                    lanes[11] = x;
                    if is_moderate(larger_size(splat(simd, 2.0), lanes)) {
                        assert_eq!(*exp2_moderate(lanes), *exp2(lanes), "{x} on {level:?}");
                        allowed += 1;
                    }
                });
            }
            let is_avx512 = dispatch!(level, simd => native_lanes(simd)) == LANES;
            assert_eq!(allowed, if is_avx512 { 0 } else { 250 * 64 + 1 }, "{level:?}");
        }
    }

    #[test]
    fn functions_match_float64_on_every_instruction_set() {
        let sweep = (-20_000..20_000).map(|i| i as f32 * 0.004_217);
        let tiny = (1..60).flat_map(|i| [0.7f32.powi(i), -(0.7f32.powi(i))]);
        let ends = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30, -1e30, 200.0, -200.0];
        for x in sweep.chain(tiny).chain(ends) {
            let v = f64::from(x);
            let softplus = if v > 20.0 { v } else { v.exp().ln_1p() };
            let sigmoid = 1.0 / (1.0 + (-v).exp());
            let exact = [v.exp(), v.exp2(), softplus, sigmoid, v * sigmoid, sigmoid];
            for level in levels() {
                let got = dispatch!(level, simd => evaluate(simd, x));
                for (i, (got, exact)) in got.into_iter().zip(exact).enumerate() {
                    let bound = 3.0 * f64::from(f32::EPSILON) * exact.abs();
                    let close = got == exact as f32
                        || (got.is_nan() && exact.is_nan())
                        || (f64::from(got) - exact).abs() <= bound && exact.is_finite();
                    assert!(close, "function {i} at {x} on {level:?}: {got}, not {exact}");
                }
            }
        }
    }
}
