//! The plan for `kernels-common/decode_attention`.

use super::Attention;
use crate::error::Result;
use crate::gpu::{Device, Kernel, Launch, Scratch, Unit, View, to_i32};
use crate::kernel_params;
use crate::tensor::DType;

const THREADS: usize = 256;
/// Features to a lane.
const RUN: usize = 8;
/// Keys that a team of lanes has in flight.
const KEYS_AT_ONCE: usize = 4;

kernel_params! {
    struct DecodeAttentionParams {
        qkv: View<3>,
        cache: View<5>,
        out: View<3>,
        partials: View<4>,
        lengths: View<1>,
        position: i64,
        /// The bits of a float64.
        ratio: u64,
        scale: f32,
        capacity: i32,
        kv_heads: i32,
        group: i32,
        headdim: i32,
        pairs: i32,
        splits: i32,
        interleaved: bool,
    }
}

macro_rules! instance {
    ($heads:literal, $lanes:literal) => {
        &Kernel::new::<DecodeAttentionParams>(
            concat!("decode_attention_h", $heads, "_l", $lanes),
            concat!("decode_attention::attend<", $heads, ", ", $lanes, ">"),
            THREADS as u32,
            2,
        )
    };
}

/// By query heads to a block (1 or 4), then by lanes to a key (8, 16 or 32).
static ATTEND: [[&Kernel; 3]; 2] = [
    [instance!(1, 8), instance!(1, 16), instance!(1, 32)],
    [instance!(4, 8), instance!(4, 16), instance!(4, 32)],
];

static MERGE: Kernel = Kernel::new::<DecodeAttentionParams>(
    "decode_attention_merge",
    "decode_attention::merge",
    THREADS as u32,
    1,
);

pub static UNIT: Unit = Unit {
    name: "decode_attention",
    header: "decode_attention/decode_attention.h",
    kernels: &[
        ATTEND[0][0],
        ATTEND[0][1],
        ATTEND[0][2],
        ATTEND[1][0],
        ATTEND[1][1],
        ATTEND[1][2],
        &MERGE,
    ],
};

pub(super) fn plan(
    problem: &Attention,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let &Attention { call, batch, capacity, kv_heads, group, headdim, pairs, ratio } = problem;
    let heads = if group == 1 { 1 } else { 4 };
    let lanes = headdim.div_ceil(RUN).next_power_of_two().max(8);
    let kernel = ATTEND[usize::from(heads > 1)][lanes.ilog2() as usize - 3];
    let (teams, width) = (THREADS / lanes, lanes * RUN);

    // The length is known only on the device, so the capacity stands for it. Splitting stops at one
    // pass of the teams over a block's keys, or when every compute unit has its two blocks.
    let shares = batch * kv_heads * group.div_ceil(heads);
    let passes = capacity.div_ceil(teams * KEYS_AT_ONCE);
    let splits = (2 * device.compute_units as usize / shares.max(1)).min(passes).max(1);
    let nheads = group * kv_heads;
    let shape = [batch, nheads, splits, 2 + headdim];
    let partials = (splits > 1).then(|| scratch.tensor("partials", DType::F32, &shape));

    let params = DecodeAttentionParams {
        qkv: call.qkv.into(),
        cache: call.kv_cache.into(),
        out: call.out.into(),
        partials: partials.transpose()?.into(),
        lengths: call.lengths_per_sample.into(),
        position: call.position,
        ratio: ratio.to_bits(),
        scale: call.softmax_scale as f32,
        capacity: to_i32("max_seqlen", capacity)?,
        kv_heads: to_i32("num_heads_kv", kv_heads)?,
        group: to_i32("num_heads", nheads)? / kv_heads as i32,
        headdim: headdim as i32,
        pairs: pairs as i32,
        splits: splits as i32,
        interleaved: call.rotary_emb_interleaved,
    };
    let shared = ((heads + 2) * width + teams * heads * (width + 2)) * size_of::<f32>();
    let mut launches = vec![Launch::new(&UNIT, kernel, shares * splits, THREADS, shared, &params)?];
    if splits > 1 {
        let threads = headdim.next_multiple_of(device.wave as usize);
        launches.push(Launch::new(&UNIT, &MERGE, batch * nheads, threads, 0, &params)?);
    }
    Ok(launches)
}
