// The numbers that a state is made of: float, or Complex when A is.
#pragma once

#include "math.h"
#include "view.h"

namespace am::scan {

struct alignas(8) Complex {
  float re, im;
};

template <class Number>
constexpr int kParts = sizeof(Number) / sizeof(float);

AM_DEVICE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
AM_DEVICE Complex operator*(Complex a, float b) { return {a.re * b, a.im * b}; }
AM_DEVICE Complex operator*(Complex a, Complex b) {
  return {fma(a.re, b.re, -a.im * b.im), fma(a.re, b.im, a.im * b.re)};
}

// a * b + c.
AM_DEVICE float mad(float a, float b, float c) { return fma(a, b, c); }
AM_DEVICE Complex mad(Complex a, float b, Complex c) {
  return {fma(a.re, b, c.re), fma(a.im, b, c.im)};
}
AM_DEVICE Complex mad(Complex a, Complex b, Complex c) {
  return {fma(a.re, b.re, fma(-a.im, b.im, c.re)), fma(a.re, b.im, fma(a.im, b.re, c.im))};
}

// The real part of a * b, plus c.
AM_DEVICE float real_mad(float a, float b, float c) { return fma(a, b, c); }
AM_DEVICE float real_mad(Complex a, Complex b, float c) {
  return fma(a.re, b.re, fma(-a.im, b.im, c));
}

AM_DEVICE float conjugate(float a) { return a; }
AM_DEVICE Complex conjugate(Complex a) { return {a.re, -a.im}; }

AM_DEVICE float choose(bool first, float a, float b) { return first ? a : b; }
AM_DEVICE Complex choose(bool first, Complex a, Complex b) {
  return {first ? a.re : b.re, first ? a.im : b.im};
}

// Applies `move`, a shuffle, to each part.
template <class Move>
AM_DEVICE float each_part(float a, Move move) {
  return move(a);
}
template <class Move>
AM_DEVICE Complex each_part(Complex a, Move move) {
  return {move(a.re), move(a.im)};
}

// A as `decay` takes it: the real part in base 2.
AM_DEVICE float to_rate(float a) { return a * kLog2e; }
AM_DEVICE Complex to_rate(Complex a) { return {a.re * kLog2e, a.im}; }
// The rate with every part in base 2, so that kLn2 times it is A.
AM_DEVICE float in_base_two(float rate) { return rate; }
AM_DEVICE Complex in_base_two(Complex rate) { return {rate.re, rate.im * kLog2e}; }

// exp(A * step).
AM_DEVICE float decay(float rate, float step) { return exp2_fast(rate * step); }

// The hardware's sine is too coarse for a rotation that is applied thousands of times.
AM_DEVICE Complex decay(Complex rate, float step) {
  constexpr float kRounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves the nearest integer.
  const float angle = rate.im * step;
  const float shifted = fma(angle, 0.636619772f, kRounder);
  const float quarters = shifted - kRounder;
  const float x = fma(quarters, 4.37113883e-8f, fma(quarters, -1.57079637f, angle));
  const float s = x * x;
  // Taylor series, which are within 2e-9 for |x| <= pi / 4.
  float sine = fma(fma(fma(s, 1.0f / 362880, -1.0f / 5040), s, 1.0f / 120), s, -1.0f / 6);
  sine = fma(sine * s, x, x);
  float cosine = fma(fma(fma(s, -1.0f / 3628800, 1.0f / 40320), s, -1.0f / 720), s, 1.0f / 24);
  cosine = fma(fma(cosine, s, -0.5f), s, 1.0f);
  const u32 quadrant = bit_cast<u32>(shifted);
  const float size = exp2_fast(rate.re * step);
  return choose(quadrant & 1, Complex{-sine, cosine}, Complex{cosine, sine}) *
         (quadrant & 2 ? -size : size);
}

// One number of a tensor whose last axis is the parts.
template <class Number, int N>
AM_DEVICE Number load_number(const View<N>& view, i64 offset) {
  if constexpr (kParts<Number> == 1) {
    return load(view, offset);
  } else {
    return {view.template as<float>()[offset], view.template as<float>()[offset + 1]};
  }
}

template <int N>
AM_DEVICE void store_number(const View<N>& view, i64 offset, float value) {
  store(view, offset, value);
}

template <int N>
AM_DEVICE void store_number(const View<N>& view, i64 offset, Complex value) {
  view.template as<float>()[offset] = value.re;
  view.template as<float>()[offset + 1] = value.im;
}

// A constant B or C. It multiplies the varying one, and whichever is absent counts as 1.
template <class Number>
AM_DEVICE Number load_factor(const View<3>& view, i32 channel, i32 n) {
  return view.present() ? load_number<Number>(view, view.offset(channel, n)) : Number{1.0f};
}

}  // namespace am::scan
