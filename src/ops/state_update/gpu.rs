//! The instances of `kernels-common/state_update`, and the choice among them.

use super::Update;
use crate::error::{Error, Result};
use crate::gpu::{Device, Divisor, Kernel, Launch, Unit, View, to_i32};
use crate::kernel_params;
use crate::tensor::Tensor;

const THREADS: usize = 128;
/// What the last instance holds in a wave of 32.
const MOST_STATES: usize = 512;

kernel_params! {
    struct StateUpdateParams {
        waves: u32,
        waves_per_block: u32,
        /// The waves that prefetch their inputs while the launch before them ends.
        early_waves: u32,
        tiles: Divisor,
        nheads: Divisor,
        heads_per_group: Divisor,
        log2_lanes: u32,
        headdim: u32,
        dstate: u32,
        tokens: u32,
        slots: u64,
        null_slot: i64,
        source_columns: u32,
        destination_columns: u32,
        dt_min: f32,
        dt_max: f32,
        dt_softplus: bool,
        a_is_log: bool,
        state: View<4>,
        x: View<3>,
        dt: View<3>,
        a: View<3>,
        b: View<3>,
        c: View<3>,
        d: View<2>,
        z: View<3>,
        dt_bias: View<2>,
        out: View<3>,
        sources: View<2>,
        destinations: View<2>,
        accepted: View<1>,
        cu_seqlens: View<1>,
        seed: View<1>,
    }
}

/// A kernel and its template arguments.
struct Instance {
    kernel: Kernel,
    piece: usize,
    pieces: usize,
    rows: usize,
    /// The bytes of a state element, or 0 for any.
    bytes: usize,
    tied: bool,
    /// Whether it is of `dense.h`.
    dense: bool,
}

macro_rules! instances {
    (@bytes k16) => { 2 };
    (@bytes k32) => { 4 };
    (@bytes kAny) => { 0 };
    (@dense dense) => { true };
    (@dense update) => { false };
    ($($name:ident: $kind:ident $piece:literal, $pieces:literal, $rows:literal, $bits:ident, $tied:literal, $blocks:literal;)*) => {
        $(static $name: Instance = Instance {
            kernel: Kernel::new::<StateUpdateParams>(
                concat!("state_", stringify!($kind), "_", $piece, "x", $pieces, "x", $rows, "_", stringify!($bits), "_", $tied),
                concat!(
                    "state_update::", stringify!($kind), "<", $piece, ", ", $pieces, ", ", $rows,
                    ", Bits::", stringify!($bits), ", ", $tied, ">"
                ),
                THREADS as u32,
                $blocks,
            ),
            piece: $piece,
            pieces: $pieces,
            rows: $rows,
            bytes: instances!(@bytes $bits),
            tied: $tied,
            dense: instances!(@dense $kind),
        };)*
        static INSTANCES: &[&Instance] = &[$(&$name),*];
        pub static UNIT: Unit = Unit {
            name: "state_update",
            header: "state_update/dense.h",
            kernels: &[$(&$name.kernel),*],
        };
    };
}

// In order of preference: kernel, piece, pieces, rows, state, tied, blocks on a multiprocessor.
instances! {
    DENSE_HALF: dense 8, 1, 8, k16, true, 5;
    DENSE_FLOAT: dense 4, 1, 8, k32, true, 5;
    DENSE_UNTIED: dense 4, 1, 4, k32, false, 6;
    TIED_HALF: update 8, 1, 4, k16, true, 5;
    TIED_FLOAT: update 4, 1, 4, k32, true, 8;
    TIED_LONG: update 4, 2, 2, k32, true, 7;
    TALL_FLOAT: update 4, 1, 4, k32, false, 5;
    TALL: update 4, 1, 2, kAny, false, 8;
    SHORT: update 4, 1, 1, kAny, false, 8;
    LONG: update 4, 4, 1, kAny, false, 4;
    SINGLE: update 1, 1, 1, kAny, false, 8;
    STRIDED: update 1, 4, 1, kAny, false, 8;
    STRIDED_LONG: update 1, 16, 1, kAny, false, 2;
}

impl Instance {
    /// The lanes that share a row, if this instance can solve `p`.
    fn lanes(&self, p: &Update, wave: usize) -> Option<usize> {
        let whole_pieces = |tensor: &Tensor| {
            let bytes = (self.piece * tensor.dtype().size()).min(16);
            tensor.is_aligned_along(tensor.ndim() - 1, bytes)
        };
        let lanes = p.dstate.div_ceil(self.piece * self.pieces).next_power_of_two();
        let is_dense = || {
            p.cu_seqlens.or(p.accepted).or(p.seed).is_none()
                && p.dstate == lanes * self.piece
                && p.state.strides()[2] == p.dstate as isize
                && p.headdim.is_multiple_of(self.rows * wave / lanes)
        };
        let fits = (self.rows..=wave).contains(&lanes)
            && (!self.dense || is_dense())
            && [0, p.state.dtype().size()].contains(&self.bytes)
            && (p.is_tied() || !self.tied)
            && p.dstate.is_multiple_of(self.piece)
            && (self.piece == 1
                || [&p.state, &p.b, &p.c].into_iter().all(whole_pieces)
                    && (self.tied || whole_pieces(&p.a)));
        fits.then_some(lanes)
    }
}

pub fn plan(p: &Update, device: &Device) -> Result<Launch> {
    let wave = device.wave as usize;
    let chosen = INSTANCES.iter().find_map(|&instance| Some((instance, instance.lanes(p, wave)?)));
    let Some((instance, lanes)) = chosen.filter(|_| p.dstate <= MOST_STATES) else {
        return Err(Error::value("dstate", format!("be at most {MOST_STATES} on a GPU"), p.dstate));
    };
    let tiles = p.headdim.div_ceil(instance.rows * wave / lanes);
    let waves = to_i32("the number of state tiles", p.sequences * p.nheads * tiles)? as usize;
    to_i32("the size of a head's state", p.headdim * lanes)?;
    let columns = |table: Option<Tensor>| table.map_or(0, |t| t.shape()[1].min(1 << 30) as u32);
    let resident = (device.compute_units * instance.kernel.min_blocks) as usize * THREADS / wave;
    let params = StateUpdateParams {
        waves: waves as u32,
        early_waves: resident as u32,
        waves_per_block: (THREADS / wave) as u32,
        tiles: Divisor::new("headdim", tiles)?,
        nheads: Divisor::new("nheads", p.nheads)?,
        heads_per_group: Divisor::new("nheads", p.nheads / p.ngroups)?,
        log2_lanes: lanes.ilog2(),
        headdim: p.headdim as u32,
        dstate: p.dstate as u32,
        tokens: to_i32("the number of tokens", p.tokens)? as u32,
        slots: p.slots as u64,
        null_slot: p.null_slot,
        source_columns: columns(p.sources),
        destination_columns: columns(p.destinations),
        dt_min: p.dt_min,
        dt_max: p.dt_max,
        dt_softplus: p.dt_softplus,
        a_is_log: p.a_is_log,
        state: p.state.into(),
        x: p.x.into(),
        dt: p.dt.into(),
        a: p.a.into(),
        b: p.b.into(),
        c: p.c.into(),
        d: p.d.into(),
        z: p.z.into(),
        dt_bias: p.dt_bias.into(),
        out: p.out.into(),
        sources: p.sources.into(),
        destinations: p.destinations.into(),
        accepted: p.accepted.into(),
        cu_seqlens: p.cu_seqlens.into(),
        seed: p.seed.into(),
    };
    Launch::new(&UNIT, &instance.kernel, waves.div_ceil(THREADS / wave), THREADS, 0, &params)
}
