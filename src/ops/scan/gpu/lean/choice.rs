//! Which lean plan is the fastest, and whether the other kernels are faster still.
//!
//! Times are microseconds, fitted to an H100's over 45 shapes, 1 to 64 states and both widths of
//! element. The plans they choose are 1% slower than the best on average, and 25% at worst.

use std::sync::atomic::{AtomicU8, Ordering};

use super::{LANES, Lean, MOST_THREADS, Rows};
use crate::gpu::Device;
use crate::ops::scan::Inputs;
use crate::tensor::DType;

static PREFERENCE: AtomicU8 = AtomicU8::new(BY_TIME);
const NEVER: u8 = 0;
const ALWAYS: u8 = 1;
const BY_TIME: u8 = 2;

/// Makes every problem that fits these kernels take them, or none, so that tests reach each family
/// with small cases. `None` goes back to the fastest.
pub fn prefer(lean: Option<bool>) {
    PREFERENCE.store(lean.map_or(BY_TIME, u8::from), Ordering::Relaxed);
}

/// `factor` if the condition holds, and otherwise one.
fn times(factor: f64, condition: bool) -> f64 {
    if condition { factor } else { 1.0 }
}

impl Lean {
    pub(super) fn fastest(self, is_dense: bool, device: &Device) -> Option<Self> {
        let lanes: &[usize] = if self.is_backward { &[LANES] } else { &[LANES, 2 * LANES] };
        let teams = || (1..=8).chain([10, 12, 14]);
        let plans = lanes.iter().flat_map(|&lanes| teams().map(move |teams| (lanes, teams)));
        let (time, plan) = plans
            .map(|(lanes, teams)| Self { lanes, teams, ..self })
            .filter(|plan| plan.fits(device) && plan.is_frugal())
            .map(|plan| (plan.time(device), plan))
            .min_by(|a, b| a.0.total_cmp(&b.0))?;
        let wins = match PREFERENCE.load(Ordering::Relaxed) {
            NEVER => false,
            ALWAYS => true,
            _ if self.is_backward => time < self.other_backward_time(is_dense, device),
            _ => time < self.other_forward_time(is_dense, device),
        };
        wins.then_some(plan)
    }

    /// Whether the microsecond that an early start saves outweighs an uneven spread of the blocks.
    pub(super) fn is_brief(&self, device: &Device) -> bool {
        self.time(device) < 11.0
    }

    fn fits(&self, device: &Device) -> bool {
        // Forward, other counts of teams spare a row an all but empty tile.
        (self.teams.is_power_of_two() || !self.is_backward)
            && self.threads() <= MOST_THREADS
            && self.threads().is_multiple_of(device.wave as usize)
            && self.shared() <= device.shared_per_block
    }

    /// Partial sums of `dB` and `dC` grow with the teams and the states. They may take as much as `u`
    /// would in float32, or 16 MiB.
    fn is_frugal(&self) -> bool {
        let Inputs { batch, dim, seqlen, dstate, .. } = self.inputs;
        let floats = 2.0 * self.blocks() as f64 * dstate as f64 * seqlen as f64;
        let tokens = batch as f64 * dim as f64 * seqlen as f64;
        !self.is_backward || floats <= tokens.max(f64::from(4 << 20))
    }

    fn time(&self, device: &Device) -> f64 {
        let Inputs { dstate, u, .. } = self.inputs;
        let (states, teams) = (dstate as f64, self.teams as f64);
        // Waves of 32 lanes on the busiest unit, which holds 16 at a time.
        let blocks = self.blocks().div_ceil(device.compute_units as usize);
        let waves = blocks as f64 * (self.threads() / 32) as f64;
        let is_ragged = self.rows == Rows::Ragged;
        // A tile's work counts in passes of one state. Teams add a barrier, and a step each.
        if self.is_backward {
            let tokens = if dstate == 1 { 0.75 } else { 1.8 };
            let tile = tokens + states * (times(1.14, teams > 1.0) + 0.075 * teams);
            let work = self.tiles() as f64 * tile * times(1.15, is_ragged) + 0.6;
            4.5 + work * 0.115 * waves
        } else {
            let tokens = if dstate == 1 { 2.05 } else { 2.6 };
            let tile = tokens + states * (times(1.06, teams > 1.0) + 0.033 * teams);
            let moves = times(1.2, is_ragged) * times(1.06, u.dtype() == DType::F32);
            // Other numbers of waves load a unit's schedulers unevenly.
            let tile = tile * times(1.12, !self.teams.is_power_of_two());
            // One state is bound by memory, which rewards the longer accesses of more lanes.
            let is_narrow = dstate == 1 && self.lanes == LANES && self.tiles() > 1;
            let work = self.tiles() as f64 * tile * moves * times(1.06, is_narrow) + 1.06;
            3.2 + work * (0.226 * (waves / 16.0).ceil() + 0.02 * waves)
        }
    }

    /// The channels of all rows that fall to one compute unit.
    fn channels_each(&self, device: &Device) -> f64 {
        self.inputs.batch as f64 * self.inputs.dim as f64 / f64::from(device.compute_units)
    }

    fn other_forward_time(&self, is_dense: bool, device: &Device) -> f64 {
        let Inputs { seqlen, dstate, .. } = self.inputs;
        let (steps, states, each) = (seqlen as f64, dstate as f64, self.channels_each(device));
        if is_dense {
            let moves = times(1.39, self.rows != Rows::Runs);
            let step = (states.max(8.0) + 39.0) * (0.48 + 0.0117 * each) * moves;
            4.0 + (steps + 22.0) * step / 1000.0
        } else {
            let moves = self.general_moves(0.98, 0.46);
            let step = (states + 8.0) * f64::hypot(0.56, 0.048 * each) * moves;
            // Beyond one tile of 16 lanes, a part of another costs as much as the whole.
            let tiled = if seqlen > 256 { seqlen.next_multiple_of(256) } else { 0 };
            5.2 + (steps + 88.0).max(tiled as f64) * step / 1000.0
        }
    }

    /// Those kernels take tiles of 64 channels and 32 steps, and cut few rows into chunks.
    fn other_backward_time(&self, is_dense: bool, device: &Device) -> f64 {
        let Inputs { batch, seqlen, dstate, .. } = self.inputs;
        let blocks = batch as f64 * self.inputs.channel_blocks(64) as f64;
        let (blocks, tiles) =
            (blocks / f64::from(device.compute_units), seqlen.div_ceil(32) as f64);
        if is_dense {
            let cuts = times(1.38, self.channels_each(device) < 32.0);
            let tile = (dstate as f64 + 18.7) * 0.147 * times(1.38, self.rows != Rows::Runs) * cuts;
            18.3 + 0.5 * dstate as f64 + blocks * tiles * tile
        } else {
            let states = dstate.next_multiple_of(4) as f64;
            let tile = (states + 7.6) * 0.413 * self.general_moves(1.16, 0.2);
            let chunks = (2.0 / blocks).clamp(1.0, 64.0).min(tiles);
            19.5 + 0.86 * states + 0.2 * chunks + blocks * tiles * tile
        }
    }

    /// How much longer the general kernels take than on aligned rows of 16 bits.
    fn general_moves(&self, if_unaligned: f64, if_float32: f64) -> f64 {
        let is_float32 = self.inputs.u.dtype() == DType::F32;
        let is_aligned = self.rows == Rows::Runs || self.rows == Rows::Fours && is_float32;
        1.0 + if_unaligned * f64::from(!is_aligned) + if_float32 * f64::from(is_float32)
    }
}
