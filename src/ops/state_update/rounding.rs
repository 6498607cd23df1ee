//! Stochastic rounding to float16. `kernels-common/state_update/rounding.h` is its twin.

/// A bijection in which every input bit reaches every output bit.
#[inline(always)]
fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}

/// One of the two float16 neighbours of `value`, with `value` as the mean over uniform `noise`.
#[inline(always)]
fn round(value: f32, noise: u32) -> f32 {
    const LEAST_NORMAL: f32 = 1.0 / 16384.0;
    const DROPPED: u32 = (1 << 13) - 1;
    let size = value.abs();
    // Subnormals are spaced like the first normal binade, so they are rounded there.
    let lift = if size < LEAST_NORMAL { LEAST_NORMAL } else { 0.0 };
    let cut = (size + lift).to_bits().wrapping_add(noise & DROPPED) & !DROPPED;
    if size < 65504.0 { (f32::from_bits(cut) - lift).copysign(value) } else { value }
}

/// Rounds row `row` of the state that follows `token`.
#[inline(always)]
pub fn round_row(from: &[f32], to: &mut [f32], seed: u32, token: usize, row: usize) {
    let key = scramble(scramble(seed).wrapping_add(token as u32)).wrapping_add(row as u32);
    let key = scramble(key);
    for (column, (to, &from)) in to.iter_mut().zip(from).enumerate() {
        *to = round(from, scramble(key.wrapping_add(column as u32)));
    }
}
