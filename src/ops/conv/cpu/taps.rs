//! The filters of a block of channels, and the arithmetic on tiles of `pitch` floats a token.

use std::ops::Range;

use crate::cpu::Buffer;
use crate::cpu::math::{silu, silu_with_slope};
use crate::cpu::simd::{LANES, Simd, SimdFloat, Vector, load, splat, store, vectorized};
use crate::cpu::tiles::{read_row, read_tile};
use crate::error::Result;
use crate::ops::conv::inputs::Filter;

pub struct Taps {
    filter: Filter,
    pitch: usize,
    /// A row for each tap, then one for the bias.
    rows: Buffer,
    channels: Range<usize>,
}

impl Taps {
    pub fn new(filter: Filter, pitch: usize) -> Result<Self> {
        let rows = Buffer::zeros(&[filter.width + 1, pitch])?;
        Ok(Self { filter, pitch, rows, channels: 0..0 })
    }

    pub fn load(&mut self, channels: &Range<usize>) {
        if self.channels == *channels {
            return;
        }
        self.channels = channels.clone();
        let weight = self.filter.weight.narrow(0, channels.clone());
        read_tile(&weight.transpose(0, 1), &mut self.rows, self.pitch);
        if let Some(bias) = self.filter.bias {
            let row = &mut self.rows[self.filter.width * self.pitch..];
            read_row(&bias.narrow(0, channels.clone()), row);
        }
    }

    /// The sum before the activation, at the vector `at` of the oldest input.
    #[inline(always)]
    fn sum<S: Simd>(&self, simd: S, x: &[f32], at: usize, lane: usize) -> Vector<S> {
        let (rows, pitch) = (&*self.rows, self.pitch);
        let mut sum = load(simd, rows, self.filter.width * pitch + lane);
        for k in 0..self.filter.width {
            sum = load(simd, rows, k * pitch + lane).mul_add(load(simd, x, at + k * pitch), sum);
        }
        sum
    }

    /// Fills `out` from `x`, which starts `width - 1` tokens earlier.
    pub fn convolve(&self, x: &[f32], out: &mut [f32]) {
        vectorized!(simd => {
            for (t, row) in out.chunks_exact_mut(self.pitch).enumerate() {
                for lane in (0..self.pitch).step_by(LANES) {
                    let sum = self.sum(simd, x, t * self.pitch + lane, lane);
                    store(if self.filter.silu { silu(sum) } else { sum }, row, lane);
                }
            }
        })
    }

    /// Turns the gradients of outputs into those of their sums; `x` is as for `convolve`.
    pub fn undo_activation(&self, x: &[f32], gradients: &mut [f32]) {
        if !self.filter.silu {
            return;
        }
        vectorized!(simd => {
            for (t, row) in gradients.chunks_exact_mut(self.pitch).enumerate() {
                for lane in (0..self.pitch).step_by(LANES) {
                    let (_, slope) = silu_with_slope(self.sum(simd, x, t * self.pitch + lane, lane));
                    store(load(simd, row, lane) * slope, row, lane);
                }
            }
        })
    }

    /// Adds to `dx` what it owes to the `gradients` of sums, which go on `width - 1` tokens longer.
    pub fn add_input_gradients(&self, gradients: &[f32], dx: &mut [f32]) {
        let (rows, pitch, width) = (&*self.rows, self.pitch, self.filter.width);
        vectorized!(simd => {
            for (t, row) in dx.chunks_exact_mut(pitch).enumerate() {
                for lane in (0..pitch).step_by(LANES) {
                    let mut sum = load(simd, row, lane);
                    for k in 0..width {
                        let later = load(simd, gradients, (t + width - 1 - k) * pitch + lane);
                        sum = load(simd, rows, k * pitch + lane).mul_add(later, sum);
                    }
                    store(sum, row, lane);
                }
            }
        })
    }

    /// Adds to `sums`, a row for each tap and one for the bias; `x` is as for `convolve`.
    pub fn add_filter_gradients(&self, x: &[f32], gradients: &[f32], sums: &mut [f32]) {
        let (pitch, width) = (self.pitch, self.filter.width);
        vectorized!(simd => {
            for k in 0..=width {
                for lane in (0..pitch).step_by(LANES) {
                    let mut sum = splat(simd, 0.0);
                    for at in (lane..gradients.len()).step_by(pitch) {
                        let input =
                            if k < width { load(simd, x, at + k * pitch) } else { splat(simd, 1.0) };
                        sum = load(simd, gradients, at).mul_add(input, sum);
                    }
                    store(load(simd, sums, k * pitch + lane) + sum, sums, k * pitch + lane);
                }
            }
        })
    }
}
