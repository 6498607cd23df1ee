//! The CPU path, a row at a time. In a buffer, each group of a row is padded to whole vectors.
//!
//! The padding of an input's buffer is never written, so it stays zero whatever a row holds.

use std::ops::Range;

use super::{Backward, Forward, Inputs, Side};
use crate::cpu::math::{silu, silu_with_slope};
use crate::cpu::simd::{LANES, Simd, SimdFloat, Vector, load, padded, splat, store, vectorized};
use crate::cpu::tiles::{read_tile, write_tile};
use crate::cpu::{Buffer, threads};
use crate::error::Result;
use crate::tensor::Tensor;

/// The least elements of a task.
const TASK: usize = 1 << 15;
/// The most partial sums of dweight. Their number does not depend on the threads, so neither does
/// the result.
const MOST_PARTS: usize = 128;

/// The layout of a row in a buffer, and the weights in that layout.
struct Rows<'a> {
    p: &'a Inputs,
    pitch: usize,
    weight: Buffer,
    bias: Buffer,
    /// One on a group's features and zero on its padding.
    mask: Buffer,
}

impl<'a> Rows<'a> {
    fn new(p: &'a Inputs) -> Result<Self> {
        let pitch = padded(p.width);
        let [mut weight, mut bias] = buffers(p)?;
        read_tile(&p.weight.unflatten(0, p.groups, p.width), &mut weight, pitch);
        if let Some(tensor) = p.bias {
            read_tile(&tensor.unflatten(0, p.groups, p.width), &mut bias, pitch);
        }
        let mut mask = Buffer::zeros(&[pitch])?;
        mask[..p.width].fill(1.0);
        Ok(Self { p, pitch, weight, bias, mask })
    }

    fn elements(&self) -> usize {
        self.p.rows * self.weight.len()
    }

    fn of_task(&self, task: usize, rows_per_task: usize) -> Range<usize> {
        task * rows_per_task..self.p.rows.min((task + 1) * rows_per_task)
    }

    fn view(&self, tensor: Tensor, row: usize) -> Tensor {
        let Inputs { seqlen, groups, width, .. } = *self.p;
        tensor.select(0, row / seqlen).select(0, row % seqlen).unflatten(0, groups, width)
    }

    fn read(&self, tensor: Option<Tensor>, row: usize, to: &mut [f32]) {
        if let Some(tensor) = tensor {
            read_tile(&self.view(tensor, row), to, self.pitch);
        }
    }

    fn write(&self, output: Option<Tensor>, row: usize, from: &[f32]) {
        if let Some(output) = output {
            // SAFETY: only outputs come here, and each row belongs to one task.
            unsafe { write_tile(&self.view(output, row), from, self.pitch) }
        }
    }

    /// The mean over a group of `term(at)`, where `at` runs over its vectors.
    #[inline(always)]
    fn mean<S: Simd>(&self, simd: S, mut term: impl FnMut(usize) -> Vector<S>) -> f32 {
        // Runs of 64 vectors keep the rounding of a very wide group small.
        const RUN: usize = 64 * LANES;
        let mut total = splat(simd, 0.0);
        for start in (0..self.pitch).step_by(RUN) {
            let mut sum = splat(simd, 0.0);
            for at in (start..self.pitch.min(start + RUN)).step_by(LANES) {
                sum += term(at);
            }
            total += sum;
        }
        total.iter().sum::<f32>() / self.p.width as f32
    }

    /// The mean of a group, or 0 for an RMS norm, and the inverse of its deviation.
    #[inline(always)]
    fn statistics<S: Simd>(&self, simd: S, v: &[f32]) -> (f32, f32) {
        let mut mean = 0.0;
        if !self.p.is_rms {
            mean = self.mean(
                simd,
                #[inline(always)]
                |at| load(simd, v, at),
            );
        }
        let variance = self.mean(
            simd,
            #[inline(always)]
            |at| {
                let centred = (load(simd, v, at) - mean) * load(simd, &self.mask, at);
                centred * centred
            },
        );
        (mean, 1.0 / (variance + self.p.eps).sqrt())
    }
}

/// `N` buffers of one row each.
fn buffers<const N: usize>(p: &Inputs) -> Result<[Buffer; N]> {
    let mut buffers = std::array::from_fn(|_| Buffer::default());
    for buffer in &mut buffers {
        *buffer = Buffer::zeros(&[p.groups, padded(p.width)])?;
    }
    Ok(buffers)
}

pub fn forward(problem: &Forward, threads: usize) -> Result<()> {
    let p = &problem.inputs;
    let rows = Rows::new(p)?;
    let rows_per_task = TASK.div_ceil(rows.weight.len());
    let tasks = p.rows.div_ceil(rows_per_task);
    let body = |[x, side, v, out]: &mut [Buffer; 4], task| {
        for row in rows.of_task(task, rows_per_task) {
            rows.read(Some(p.x), row, x);
            rows.read(p.side, row, side);
            vectorized!(simd => forward_row(simd, &rows, x, side, v, out));
            rows.write(problem.sum, row, v);
            rows.write(Some(problem.out), row, out);
        }
    };
    threads::for_each_apart(threads, rows.elements(), tasks, || buffers(p), body)
}

#[inline(always)]
fn forward_row<S: Simd>(
    simd: S,
    rows: &Rows,
    x: &[f32],
    side: &[f32],
    v: &mut [f32],
    out: &mut [f32],
) {
    let (role, weight, bias) = (rows.p.role, &*rows.weight, &*rows.bias);
    for start in (0..x.len()).step_by(rows.pitch) {
        let group = start..start + rows.pitch;
        for at in group.clone().step_by(LANES) {
            let value = match role {
                Side::Residual => load(simd, x, at) + load(simd, side, at),
                Side::GateFirst => load(simd, x, at) * silu(load(simd, side, at)),
                Side::None | Side::GateLast => load(simd, x, at),
            };
            store(value, v, at);
        }
        let (mean, scale) = rows.statistics(simd, &v[group.clone()]);
        for at in group.step_by(LANES) {
            let normalised = (load(simd, v, at) - mean) * scale;
            let mut y = normalised.mul_add(load(simd, weight, at), load(simd, bias, at));
            if role == Side::GateLast {
                y *= silu(load(simd, side, at));
            }
            store(y, out, at);
        }
    }
}

pub fn backward(problem: &Backward, threads: usize) -> Result<()> {
    let p = &problem.inputs;
    let rows = Rows::new(p)?;
    let len = rows.weight.len();
    let rows_per_part = TASK.div_ceil(len).max(p.rows.div_ceil(MOST_PARTS)).max(8);
    let mut partial = Buffer::zeros(&[p.rows.div_ceil(rows_per_part).max(1), 2, len])?;
    let body = |row_buffers: &mut [Buffer; 8], (part, sums): (usize, &mut [f32])| {
        for row in rows.of_task(part, rows_per_part) {
            let [x, side, dout, ..] = row_buffers;
            rows.read(Some(p.x), row, x);
            rows.read(p.side, row, side);
            rows.read(Some(problem.dout), row, dout);
            vectorized!(simd => backward_row(simd, &rows, row_buffers, sums));
            let [.., dx, dside, out] = row_buffers;
            rows.write(Some(problem.dx), row, dx);
            rows.write(problem.dside, row, dside);
            rows.write(problem.out, row, out);
        }
    };
    let parts = partial.chunks_mut(2 * len).enumerate();
    threads::for_each_with(threads, rows.elements(), parts, || buffers(p), body)?;

    let (totals, rest) = partial.split_at_mut(2 * len);
    for sums in rest.chunks(2 * len) {
        totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
    }
    for (output, total) in [Some(problem.dweight), problem.dbias].iter().zip(totals.chunks(len)) {
        if let Some(output) = output {
            // SAFETY: an output, and the other threads are done.
            unsafe { write_tile(&output.unflatten(0, p.groups, p.width), total, rows.pitch) };
        }
    }
    Ok(())
}

/// `v` and `g` are those of `backward.h`. `sums` holds this part's dweight, then its dbias.
#[inline(always)]
fn backward_row<S: Simd>(simd: S, rows: &Rows, buffers: &mut [Buffer; 8], sums: &mut [f32]) {
    let [x, side, dout, v, g, dx, dside, out] = buffers.each_mut().map(|buffer| &mut **buffer);
    let (role, weight, bias) = (rows.p.role, &*rows.weight, &*rows.bias);
    let (dweight, dbias) = sums.split_at_mut(x.len());
    for start in (0..x.len()).step_by(rows.pitch) {
        let group = start..start + rows.pitch;
        for at in group.clone().step_by(LANES) {
            let (mut value, mut gradient) = (load(simd, x, at), load(simd, dout, at));
            match role {
                Side::GateFirst => value *= silu(load(simd, side, at)),
                Side::GateLast => gradient *= silu(load(simd, side, at)),
                Side::None | Side::Residual => {}
            }
            store(value, v, at);
            store(gradient, g, at);
        }
        let (mean, scale) = rows.statistics(simd, &v[group.clone()]);
        let mut weighted_sum = splat(simd, 0.0);
        let slope = scale
            * rows.mean(
                simd,
                #[inline(always)]
                |at| {
                    let weighted = load(simd, g, start + at) * load(simd, weight, start + at);
                    weighted_sum += weighted;
                    weighted * (load(simd, v, start + at) - mean)
                },
            );
        let shift = if rows.p.is_rms {
            0.0
        } else {
            weighted_sum.iter().sum::<f32>() / rows.p.width as f32
        };
        for at in group.step_by(LANES) {
            let (gradient, weight) = (load(simd, g, at), load(simd, weight, at));
            let n = (load(simd, v, at) - mean) * scale;
            store(gradient.mul_add(n, load(simd, dweight, at)), dweight, at);
            store(gradient + load(simd, dbias, at), dbias, at);
            let dv = (gradient * weight - shift - n * slope) * scale;
            let (y, other) = (n.mul_add(weight, load(simd, bias, at)), load(simd, side, at));
            let (of_x, of_side, y) = match role {
                Side::None | Side::Residual => (dv + other, dv + other, y),
                Side::GateFirst => {
                    let (gate, gate_slope) = silu_with_slope(other);
                    (dv * gate, dv * load(simd, x, at) * gate_slope, y)
                }
                Side::GateLast => {
                    let (gate, gate_slope) = silu_with_slope(other);
                    (dv, load(simd, dout, at) * y * gate_slope, y * gate)
                }
            };
            store(of_x, dx, at);
            store(of_side, dside, at);
            store(y, out, at);
        }
    }
}
