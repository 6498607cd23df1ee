//! One element of the state in each lane, real or complex.

use std::f32::consts::{FRAC_1_PI, LOG2_E};

use super::STEPS;
use crate::cpu::math;
use crate::cpu::simd::{LANES, Simd, SimdFloat, Vector, load, splat, store};

/// With one part the number is real, and `im` is never computed or used.
#[derive(Clone, Copy)]
pub struct Number<S: Simd, const PARTS: usize> {
    re: Vector<S>,
    im: Vector<S>,
}

impl<S: Simd, const PARTS: usize> Number<S, PARTS> {
    /// Floats in a number whose parts are adjacent.
    pub const LEN: usize = PARTS * LANES;

    #[inline(always)]
    fn real(re: Vector<S>) -> Self {
        Self { re, im: re }
    }

    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self::real(splat(simd, 0.0))
    }

    #[inline(always)]
    pub fn load(simd: S, values: &[f32], at: usize) -> Self {
        let re = load(simd, values, at);
        Self { re, im: if PARTS == 1 { re } else { load(simd, values, at + LANES) } }
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32], at: usize) {
        store(self.re, values, at);
        if PARTS == 2 {
            store(self.im, values, at + LANES);
        }
    }

    #[inline(always)]
    pub fn conj(self) -> Self {
        if PARTS == 1 { self } else { Self { im: -self.im, ..self } }
    }

    #[inline(always)]
    pub fn scaled(self, factor: Vector<S>) -> Self {
        let re = self.re * factor;
        Self { re, im: if PARTS == 1 { re } else { self.im * factor } }
    }

    /// `self * factor + sum`.
    #[inline(always)]
    pub fn scaled_onto(self, factor: Vector<S>, sum: Self) -> Self {
        let re = self.re.mul_add(factor, sum.re);
        Self { re, im: if PARTS == 1 { re } else { self.im.mul_add(factor, sum.im) } }
    }

    #[inline(always)]
    pub fn times(self, other: Self) -> Self {
        self.with_cross_terms(other, self.scaled(other.re))
    }

    /// `self * other + sum`.
    #[inline(always)]
    pub fn times_onto(self, other: Self, sum: Self) -> Self {
        self.with_cross_terms(other, self.scaled_onto(other.re, sum))
    }

    #[inline(always)]
    fn with_cross_terms(self, other: Self, sum: Self) -> Self {
        if PARTS == 1 { sum } else { Self { re: -self.im, im: self.re }.scaled_onto(other.im, sum) }
    }

    /// `sum` plus the real part of `self * conj(other)`.
    #[inline(always)]
    pub fn dot_onto(self, other: Self, sum: Vector<S>) -> Vector<S> {
        let sum = self.re.mul_add(other.re, sum);
        if PARTS == 1 { sum } else { self.im.mul_add(other.im, sum) }
    }

    /// A complex state stands for itself and its conjugate, so what it outputs counts twice.
    #[inline(always)]
    pub fn doubled_if_complex(self) -> Self {
        if PARTS == 1 { self } else { self.scaled(splat(self.re.simd, 2.0)) }
    }

    /// `self` in the units that [`Self::decay`] takes.
    #[inline(always)]
    pub fn rate(self) -> Self {
        Self { re: self.re * LOG2_E, im: self.im * FRAC_1_PI }
    }

    /// The power of two by which a unit step scales a state, where `self` is a [`Self::rate`].
    #[inline(always)]
    pub fn growth(self) -> Vector<S> {
        self.re
    }

    /// `exp(A * step)`, where `self` is the [`Self::rate`] of `A`.
    #[inline(always)]
    pub fn decay<const MODERATE: bool>(self, step: Vector<S>) -> Self {
        let exponent = self.growth() * step;
        let size = if MODERATE { math::exp2_moderate(exponent) } else { math::exp2(exponent) };
        if PARTS == 1 {
            return Self::real(size);
        }
        let [re, im] = math::cos_sin_pi(self.im * step);
        Self { re, im }.scaled(size)
    }
}

/// `B` or `C` for one strip and piece.
#[derive(Clone, Copy)]
pub enum Coefficients<'a> {
    /// (dstate, parts, lanes).
    Constant(&'a [f32]),
    /// (dstate, parts, steps).
    Varying(&'a [f32]),
}

impl Coefficients<'_> {
    /// The values of element `n` of the state.
    #[inline(always)]
    pub fn of<const PARTS: usize>(self, n: usize) -> Self {
        match self {
            Self::Constant(values) => Self::Constant(&values[n * PARTS * LANES..][..PARTS * LANES]),
            Self::Varying(values) => Self::Varying(&values[n * PARTS * STEPS..][..PARTS * STEPS]),
        }
    }

    /// The first element's value at step `t`.
    #[inline(always)]
    pub fn at<S: Simd, const PARTS: usize>(self, simd: S, t: usize) -> Number<S, PARTS> {
        match self {
            Self::Constant(values) => Number::load(simd, values, 0),
            Self::Varying(values) => Number {
                re: splat(simd, values[t]),
                im: splat(simd, values[(PARTS - 1) * STEPS + t]),
            },
        }
    }
}
