//! The plan for `kernels-common/skinny_linear`.

use super::Product;
use crate::error::Result;
use crate::gpu::{Device, Kernel, Launch, Unit, View, to_i32};
use crate::kernel_params;

const MAX_THREADS: usize = 256;
/// Rows of the weight to a block.
const FEATURES: usize = 8;
/// Columns to a lane.
const RUN: usize = 8;

kernel_params! {
    struct SkinnyLinearParams {
        x: View<2>,
        weight: View<2>,
        bias: View<1>,
        out: View<2>,
        rows: i32,
        depth: i32,
        outputs: i32,
        threads: i32,
        swiglu: bool,
    }
}

macro_rules! instance {
    ($rows:literal) => {
        &Kernel::new::<SkinnyLinearParams>(
            concat!("skinny_linear_r", $rows),
            concat!("skinny_linear::multiply<", $rows, ", 8>"),
            MAX_THREADS as u32,
            1,
        )
    };
}

pub static UNIT: Unit = Unit {
    name: "skinny_linear",
    header: "skinny_linear/skinny_linear.h",
    kernels: &[instance!(1), instance!(2), instance!(4)],
};

pub(super) fn plan(problem: &Product, device: &Device) -> Result<Launch> {
    let &Product { call, rows, depth, outputs } = problem;
    let wave = device.wave as usize;
    let threads = (depth / RUN).next_multiple_of(wave).clamp(wave, MAX_THREADS);
    let tile = rows.next_power_of_two();
    let kernel = UNIT.kernels[tile.ilog2() as usize];
    let total = to_i32("out_features", call.weight.shape()[0])? as usize;
    let params = SkinnyLinearParams {
        x: call.x.into(),
        weight: call.weight.into(),
        bias: call.bias.into(),
        out: call.out.into(),
        rows: rows as i32,
        depth: to_i32("in_features", depth)?,
        outputs: outputs as i32,
        threads: threads as i32,
        swiglu: call.swiglu,
    };
    let shared = threads / wave * tile * FEATURES * size_of::<f32>();
    Launch::new(&UNIT, kernel, total.div_ceil(FEATURES), threads, shared, &params)
}
