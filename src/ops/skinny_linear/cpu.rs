//! A task is a run of output features. Each row of the weight is converted once, for all rows of x.

use super::{MAX_ROWS, Product};
use crate::cpu::Buffer;
use crate::cpu::simd::{LANES, SimdBase, SimdFloat, load, padded, splat, vectorized};
use crate::cpu::threads::for_each_with;
use crate::cpu::tiles::{read_row, read_tile};
use crate::error::Result;

const OUTPUTS_PER_TASK: usize = 32;

pub(super) fn multiply(problem: &Product, threads: usize) -> Result<()> {
    let &Product { call, rows, depth, outputs } = problem;
    let pitch = padded(depth);
    let mut x = Buffer::zeros(&[rows, pitch])?;
    read_tile(&call.x, &mut x, pitch);

    let project = |weight: &mut Buffer, feature: usize| {
        read_row(&call.weight.select(0, feature), weight);
        let mut sums = [call.bias.map_or(0.0, |bias| bias.get(&[feature])); MAX_ROWS];
        for (row, sum) in sums[..rows].iter_mut().enumerate() {
            *sum += dot(weight, &x[row * pitch..]);
        }
        sums
    };
    let tasks = (0..outputs).step_by(OUTPUTS_PER_TASK);
    let workspace = || Buffer::zeros(&[pitch]);
    for_each_with(threads, outputs * depth, tasks, workspace, |weight, first| {
        for output in first..outputs.min(first + OUTPUTS_PER_TASK) {
            let mut sums = project(weight, output);
            if call.swiglu {
                for (sum, gate) in sums.iter_mut().zip(project(weight, outputs + output)) {
                    *sum *= gate / (1.0 + (-gate).exp());
                }
            }
            for (row, &sum) in sums[..rows].iter().enumerate() {
                // SAFETY: `out` is an output, and this feature is this task's alone.
                unsafe { call.out.set(&[row, output], sum) };
            }
        }
    })
}

/// The dot product over the length of `a`, which is whole vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    vectorized!(simd => {
        let mut sum = splat(simd, 0.0);
        for at in (0..a.len()).step_by(LANES) {
            sum = load(simd, a, at).mul_add(load(simd, b, at), sum);
        }
        sum.reduce_sum()
    })
}
