//! The instances of `kernels-common/conv/update.h`, and the choice among them.

use super::UNIT;
use super::params::{ConvFilter, ConvOffsets, ConvSlots, moves_in_pieces};
use crate::error::Result;
use crate::gpu::{Device, Divisor, Kernel, Launch, View, to_i32};
use crate::kernel_params;
use crate::ops::conv::update::{Layout, Update};

const THREADS: usize = 128;
/// `kWidth` in the kernel, and the most channels of all its requests that a lane takes.
const WIDTH: usize = 4;
const LANE_LOAD: usize = 8;
const BLOCKS_PER_UNIT: u32 = 5;

kernel_params! {
    struct ConvUpdateParams {
        tiles: Divisor,
        /// The blocks that can start before the launch ahead of them has ended.
        first_blocks: u32,
        waves: i32,
        requests_per_wave: i32,
        requests: i32,
        dim: i32,
        columns: i32,
        layout: i32,
        slots: ConvSlots,
        x: View<3>,
        state: View<3>,
        filter: ConvFilter,
        out: View<3>,
        /// A ring's positions, or the counts of accepted tokens.
        cursors: View<1>,
        offsets: ConvOffsets,
    }
}

const fn one_token(name: &'static str, function: &'static str) -> Kernel {
    Kernel::new::<ConvUpdateParams>(name, function, THREADS as u32, BLOCKS_PER_UNIT)
}

/// For states of three and of four columns.
pub static CHANNEL_LAST: [Kernel; 2] = [
    one_token("conv_update_channel_last_3", "conv::update::one_token<4, 3, true>"),
    one_token("conv_update_channel_last_4", "conv::update::one_token<4, 4, true>"),
];
pub static TIME_LAST: [Kernel; 2] = [
    one_token("conv_update_time_last_3", "conv::update::one_token<4, 3, false>"),
    one_token("conv_update_time_last_4", "conv::update::one_token<2, 4, false>"),
];
pub static ANY: Kernel =
    Kernel::new::<ConvUpdateParams>("conv_update_any", "conv::update::any", 64, 16);

/// The tuned instance for `p` and the channels of its lanes, if there is one.
fn one_token_kernel(p: &Update) -> Option<(&'static Kernel, usize)> {
    let (state, columns) = (&p.state, p.state.shape()[2]);
    let is_usual = matches!(p.layout, Layout::Queue)
        && p.offsets.is_none()
        && p.x.shape()[2] == 1
        && p.filter.width <= WIDTH
        && [&p.x, &p.out].into_iter().all(|tokens| moves_in_pieces(tokens, 1, 4));
    let is_dense_in = |piece: usize| {
        state.strides()[1..] == [columns as isize, 1]
            && state.strides()[0].unsigned_abs().is_multiple_of(piece)
            && state.address().is_multiple_of((piece * state.dtype().size()).min(16))
    };
    match columns {
        _ if !is_usual => None,
        3 | 4 if moves_in_pieces(state, 1, 4) => Some((&CHANNEL_LAST[columns - 3], 4)),
        3 if is_dense_in(4) => Some((&TIME_LAST[0], 4)),
        4 if is_dense_in(8) => Some((&TIME_LAST[1], 2)),
        _ => None,
    }
}

pub fn update(p: &Update, device: &Device) -> Result<Vec<Launch>> {
    if p.x.is_empty() {
        return Ok(Vec::new());
    }
    let [_, dim, seqlen] = p.x.dims("")?;
    let wave = device.wave as usize;
    let tuned = one_token_kernel(p);
    let (kernel, channels) = tuned.unwrap_or((&ANY, 1));
    let waves = if tuned.is_some() { THREADS / wave } else { 1 };
    let tiles = dim.div_ceil(wave * channels);
    let resident = (device.compute_units * BLOCKS_PER_UNIT) as usize * waves;
    let most_requests = if tuned.is_some() { LANE_LOAD / channels } else { 1 };
    let requests_per_wave = (tiles * p.requests).div_ceil(resident).clamp(1, most_requests);
    let (layout, cursors) = match p.layout {
        Layout::Queue => (0, None),
        Layout::Ring(positions) => (1, Some(positions)),
        Layout::Speculative(counts) => (2, Some(counts)),
    };
    let params = ConvUpdateParams {
        tiles: Divisor::new("dim", tiles)?,
        first_blocks: device.compute_units * BLOCKS_PER_UNIT,
        waves: waves as i32,
        requests_per_wave: requests_per_wave as i32,
        requests: to_i32("batch", p.requests)?,
        dim: to_i32("dim", dim)?,
        columns: to_i32("state_len", p.state.shape()[2])?,
        layout,
        slots: p.slots.into(),
        x: p.x.into(),
        state: p.state.into(),
        filter: ConvFilter::new(Some(&p.filter)),
        out: p.out.into(),
        cursors: cursors.into(),
        offsets: ConvOffsets::new(p.offsets, p.requests, to_i32("seqlen", seqlen)? as usize)?,
    };
    let blocks = tiles * p.requests.div_ceil(waves * requests_per_wave);
    let shared = if tuned.is_some() { 0 } else { 2 * p.filter.width * wave * size_of::<f32>() };
    Ok(vec![Launch::new(&UNIT, kernel, blocks, waves * wave, shared, &params)?])
}
