//! The filters of a block of channels, and the arithmetic on tiles of `pitch` floats a token.

use std::array;
use std::ops::Range;

use super::pieces;
use super::runs::Span;
use crate::cpu::Buffer;
use crate::cpu::math::{silu, silu_with_slope};
use crate::cpu::prefetch::Upcoming;
use crate::cpu::simd::{LANES, SimdFloat, load, splat, store, vectorized};
use crate::cpu::tiles::{read_row, read_tile};
use crate::error::Result;
use crate::ops::conv::inputs::Filter;
use crate::tensor::Tensor;

/// Floats of an activation between two turns of the prefetcher.
const TURN: usize = 16 * LANES;

/// Runs `body` with the size of one of [`Taps::groups`] as a constant.
macro_rules! with_count {
    ($name:ident = $count:expr => $body:expr) => {
        with_count!($name = $count => $body, 1 2 3 4)
    };
    ($name:ident = $count:expr => $body:expr, $($each:literal)*) => {
        match $count {
            $($each => {
                const $name: usize = $each;
                $body
            })*
            _ => unreachable!("a group has one to four taps"),
        }
    };
}

pub struct Taps {
    filter: Filter,
    pitch: usize,
    /// A row for each tap, then one for the bias.
    rows: Buffer,
    channels: Range<usize>,
    /// Fetched during the activation, which leaves memory idle.
    upcoming: Upcoming,
}

impl Taps {
    pub fn new(filter: Filter, pitch: usize) -> Result<Self> {
        let rows = Buffer::zeros(&[filter.width + 1, pitch])?;
        Ok(Self { filter, pitch, rows, channels: 0..0, upcoming: Upcoming::default() })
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

    /// Has the `next` span of `tensors` fetched while this one is worked on.
    pub fn expect(&mut self, next: Option<&Span>, tensors: &[&Tensor]) {
        let Some((run, times)) = next.filter(|_| self.filter.silu) else { return };
        let tiles = tensors.iter().map(|tensor| run.view(tensor, &self.channels, times.clone()));
        self.upcoming.set(tiles, times.len() * self.pitch / TURN);
    }

    /// Fills `out` from `x`, which starts `width - 1` tokens earlier.
    pub fn convolve(&mut self, x: &[f32], out: &mut [f32]) {
        self.sum(x, out);
        if self.filter.silu {
            vectorized!(simd => for turn in out.chunks_mut(TURN) {
                self.upcoming.advance();
                for sums in turn.as_chunks_mut::<LANES>().0 {
                    store(silu(load(simd, sums, 0)), sums, 0);
                }
            });
        }
    }

    /// Turns the gradients of outputs into those of their sums; `x` is as for `convolve`.
    pub fn undo_activation(&mut self, x: &[f32], gradients: &mut [f32], scratch: &mut [f32]) {
        if !self.filter.silu {
            return;
        }
        let sums = &mut scratch[..gradients.len()];
        self.sum(x, sums);
        vectorized!(simd => for (turn, sums) in gradients.chunks_mut(TURN).zip(sums.chunks(TURN)) {
            self.upcoming.advance();
            for at in (0..turn.len()).step_by(LANES) {
                store(load(simd, turn, at) * silu_with_slope(load(simd, sums, at)).1, turn, at);
            }
        });
    }

    /// The outputs before the activation.
    fn sum(&self, x: &[f32], sums: &mut [f32]) {
        let mut bias = Some(&self.rows[self.filter.width * self.pitch..]);
        for taps in self.groups() {
            with_count!(N = taps.len() => {
                self.add_products::<N>(taps.start, bias.take(), |k| &x[k * self.pitch..], sums)
            });
        }
    }

    /// Adds to `dx` what it owes to the `gradients` of sums, which go on `width - 1` tokens longer.
    pub fn add_input_gradients(&self, gradients: &[f32], dx: &mut [f32]) {
        let later = |k| &gradients[(self.filter.width - 1 - k) * self.pitch..];
        for taps in self.groups() {
            with_count!(N = taps.len() => self.add_products::<N>(taps.start, None, later, dx));
        }
    }

    /// Adds to `sums`, a row for each tap and one for the bias; `x` is as for `convolve`.
    pub fn add_filter_gradients(&self, x: &[f32], gradients: &[f32], sums: &mut [f32]) {
        let (of_taps, of_bias) = sums.split_at_mut(self.filter.width * self.pitch);
        let mut of_bias = Some(of_bias);
        for taps in self.groups() {
            let (x, sums) =
                (&x[taps.start * self.pitch..], &mut of_taps[taps.start * self.pitch..]);
            with_count!(N = taps.len() => self.correlate::<N>(x, gradients, sums, of_bias.take()));
        }
    }

    /// The taps, as many at a time as registers hold.
    fn groups(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(0..self.filter.width, 4)
    }

    /// Adds `N` taps from `first` on, each times its `input`, to `out`, or to the row `start`.
    fn add_products<'a, const N: usize>(
        &self,
        first: usize,
        start: Option<&[f32]>,
        input: impl Fn(usize) -> &'a [f32],
        out: &mut [f32],
    ) {
        let (rows, out) = (&*self.rows, out.as_chunks_mut::<LANES>().0);
        let inputs: [_; N] = array::from_fn(|k| input(first + k).as_chunks::<LANES>().0);
        vectorized!(simd => {
            let (pitch, mut inputs) = (self.pitch, inputs);
            for input in &mut inputs {
                *input = &input[..out.len()];
            }
            for lane in (0..pitch).step_by(LANES) {
                let mut taps = [splat(simd, 0.0); N];
                for (k, tap) in (first..).zip(&mut taps) {
                    *tap = load(simd, rows, k * pitch + lane);
                }
                let mut at = lane / LANES;
                while at < out.len() {
                    let mut sum = load(simd, start.map_or(&out[at], |row| &row[lane..]), 0);
                    for k in 0..N {
                        sum = taps[k].mul_add(load(simd, &inputs[k][at], 0), sum);
                    }
                    store(sum, &mut out[at], 0);
                    at += pitch / LANES;
                }
            }
        });
    }

    /// Adds to row `k < N` of `sums` the sum of `gradients[t] * x[t + k]`, and to `plain` that of
    /// the gradients alone.
    fn correlate<const N: usize>(
        &self,
        x: &[f32],
        gradients: &[f32],
        sums: &mut [f32],
        mut plain: Option<&mut [f32]>,
    ) {
        let pitch = self.pitch;
        vectorized!(simd => for lane in (0..pitch).step_by(LANES) {
            let (mut products, mut total) = ([splat(simd, 0.0); N], splat(simd, 0.0));
            for at in (lane..gradients.len()).step_by(pitch) {
                let gradient = load(simd, gradients, at);
                total += gradient;
                for (k, product) in products.iter_mut().enumerate() {
                    *product = gradient.mul_add(load(simd, x, at + k * pitch), *product);
                }
            }
            for (at, product) in (lane..).step_by(pitch).zip(products) {
                store(load(simd, sums, at) + product, sums, at);
            }
            if let Some(plain) = &mut plain {
                store(load(simd, plain, lane) + total, plain, lane);
            }
        });
    }
}
