//! The plan of chain.h.

use super::{UNIT, is_built_for};
use crate::error::Result;
use crate::gpu::{Divisor, Kernel, Launch, View};
use crate::kernel_params;
use crate::ops::scan::Inputs;
use crate::tensor::Tensor;

const THREADS: usize = 128;

kernel_params! {
    struct DenseChainParams {
        a: View<3>,
        /// (batch, pieces, dim, states), and (batch, pieces, dim).
        adjoints: View<4>,
        step_sums: View<3>,
        row_blocks: Divisor,
        states: Divisor,
        dim: i32,
        pieces: i32,
    }
}

pub static KERNEL: Kernel =
    Kernel::new::<DenseChainParams>("scan_dense_chain", "dense::chain", THREADS as u32, 8)
        .only(is_built_for);

/// The launch that adds to each piece's adjoints what reaches them from the later pieces.
pub fn chain(inputs: &Inputs, adjoints: Tensor, step_sums: Tensor) -> Result<Launch> {
    let row_blocks = (inputs.dim * inputs.dstate).div_ceil(THREADS);
    let params = DenseChainParams {
        a: inputs.a.into(),
        adjoints: adjoints.into(),
        step_sums: step_sums.into(),
        row_blocks: Divisor::new("dim", row_blocks)?,
        states: Divisor::new("dstate", inputs.dstate)?,
        dim: inputs.dim as i32,
        pieces: adjoints.shape()[1] as i32,
    };
    Launch::new(&UNIT, &KERNEL, inputs.batch * row_blocks, THREADS, 0, &params)
}
