//! How the forward pass walks its rows: by which kernel, and in how many segments where heads alone
//! cannot fill the GPU. Each kernel's time is counted in its own chunks.

use super::engine::{DuetKernels, Engine, RECORD, copies_in_background};
use super::instances::{DUET_UNIT, FORWARD_UNIT, RELAY_UNIT};
use crate::error::Result;
use crate::gpu::{Device, Field, Kernel, Launch, Unit};
use crate::ops::ssd::Inputs;

const MOST_SEGMENTS: usize = 64;
/// For one strip and for two: the shortest rows for which blocks of a relay are worth queueing, as
/// nothing hides their start, and the time of a chunk.
const RELAYS: [(usize, f64); 2] = [(32, 1.0), (4, 1.8)];
/// The share of a relay's time for a chunk that the state alone takes, and the same if it `hurries`.
const STATE_ALONE: [f64; 2] = [0.41, 0.35];
/// A duet's time for one tile of a chunk, in the units of `states_time`.
const DUET_TILE: f64 = 0.4;
/// The strips of a group from which a duet is quicker even where one team holds the whole state.
const DUET_STRIPS: usize = 8;

pub struct Walk {
    unit: &'static Unit,
    kernel: &'static Kernel,
    blocks: usize,
    threads: usize,
    shared: usize,
    pub duet: Option<&'static DuetKernels>,
    /// The tiles of the state that one pass takes.
    pub held: usize,
    pub stages: usize,
    pub segments: usize,
    /// For a relay whose segments find their own first states.
    pub taper: Option<f32>,
    time: f64,
}

/// What the choice depends on.
struct Rows<'a> {
    engine: &'static Engine,
    device: &'a Device,
    /// The blocks of one segment, and the tiles of the state that each has.
    walkers: usize,
    n_tiles: usize,
    /// The strips of a group.
    group_strips: usize,
    chunks: usize,
    /// The sequences in a row, if that is known.
    runs: Option<usize>,
}

impl Walk {
    pub fn choose(
        inputs: &Inputs,
        engine: &'static Engine,
        chunks: usize,
        copyable: bool,
        is_plain: bool,
        device: &Device,
    ) -> Self {
        let runs = if inputs.restart { inputs.sequences / inputs.batch.max(1) } else { 1 };
        let rows = Rows {
            engine,
            device,
            walkers: inputs.batch * inputs.nheads * engine.tiles(inputs.headdim),
            n_tiles: engine.tiles(inputs.dstate),
            group_strips: engine.group_strips(inputs),
            chunks,
            runs: (inputs.seq_idx.is_none() || runs > 1).then_some(runs.max(1)),
        };
        let overlaps = copyable && copies_in_background(device) && !engine.is_fine();
        let counts = 1..=chunks.min(MOST_SEGMENTS);
        let quickest = |a: &Self, b: &Self| a.time.total_cmp(&b.time);
        if let Some(kernels) = rows.duet_kernels(inputs.ngroups) {
            let duets = counts.map(|count| rows.duet(count, kernels));
            return duets.min_by(quickest).unwrap_or_else(|| rows.duet(1, kernels));
        }
        let strips = (1..=2).filter(|&strips| {
            overlaps && is_plain && (rows.depth(1) <= strips || chunks >= RELAYS[strips - 1].0)
        });
        let rows = &rows;
        let relays = strips
            .flat_map(|strips| counts.clone().filter_map(move |count| rows.relay(count, strips)));
        let single = || counts.clone().map(|count| rows.single(count, overlaps)).min_by(quickest);
        relays.min_by(quickest).or_else(single).unwrap_or_else(|| rows.single(1, overlaps))
    }

    pub fn launch(&self, params: &impl Field) -> Result<Launch> {
        let Self { unit, kernel, blocks, threads, shared, .. } = *self;
        let launch = Launch::new(unit, kernel, blocks, threads, shared, params)?;
        // With three stages or more, as with a duet's three sets, a unit holds one block, wherever
        // that is placed.
        Ok(if self.stages >= 3 { launch } else { launch.spread_evenly() })
    }
}

impl Rows<'_> {
    fn stage_bytes(&self, n_tiles: usize) -> usize {
        (1 + 2 * n_tiles) * self.engine.tile_bytes + self.engine.size * RECORD
    }

    /// The most blocks that one unit gets.
    fn depth(&self, segments: usize) -> usize {
        (self.walkers * segments).div_ceil(self.device.compute_units as usize)
    }

    /// The time of `states.h`, which walks only the runs that a cut divides. `start` is what
    /// launching it costs.
    fn states_time(&self, segments: usize, start: f64) -> f64 {
        let Self { device, walkers, n_tiles, chunks, .. } = *self;
        let runs = self.runs.unwrap_or(1);
        let divided = (chunks - chunks / segments).min(chunks.div_ceil(2 * runs) * segments);
        let in_turn = divided.min(chunks.div_ceil(runs)) as f64 * 0.27;
        let shared_out = (divided * walkers * n_tiles) as f64 * 0.2 / device.compute_units as f64;
        if segments > 1 { in_turn.max(shared_out) + start } else { 0.0 }
    }

    /// By `forward.h`, after `states.h`.
    fn single(&self, segments: usize, overlaps: bool) -> Walk {
        let Self { engine, device, walkers, n_tiles, chunks, .. } = *self;
        let (kernel, held) = engine.forward_for(n_tiles, device);
        let bytes = |stages: usize| engine.wide_bytes + stages * self.stage_bytes(held);
        let depth = self.depth(segments);
        let most = if !overlaps { 1 } else { 2 + usize::from(depth <= 1) };
        let stages =
            (2..=most).rfind(|&count| bytes(count) <= device.shared_per_block).unwrap_or(1);
        let resident = (device.shared_per_unit / bytes(stages)).clamp(1, 8);

        // A block that has a unit to itself waits for its own products.
        let rounds = depth as f64 + 0.3 * depth.div_ceil(resident) as f64;
        let walk = rounds * (chunks.div_ceil(segments) + 1) as f64 * n_tiles as f64 / 2.0;
        Walk {
            unit: &FORWARD_UNIT,
            kernel,
            blocks: walkers * segments,
            threads: engine.threads(device),
            shared: bytes(stages),
            duet: None,
            held,
            stages,
            segments,
            taper: None,
            time: walk + self.states_time(segments, 4.0),
        }
    }

    /// A duet sums a wide state in fewer passes than the other walks, and so to other bits. No
    /// length, batch or layout therefore enters this choice, and a lone head takes it too.
    fn duet_kernels(&self, ngroups: usize) -> Option<&'static DuetKernels> {
        let Self { engine, device, n_tiles, group_strips, .. } = *self;
        let kernels = engine.duets.iter().find(|kernels| kernels.held >= n_tiles);
        let kernels = kernels.or(engine.duets.last()).filter(|each| each.walk.is_on(device))?;
        let pays = if n_tiles > engine.forward_for(n_tiles, device).1 {
            group_strips > 1 || group_strips * ngroups == 1
        } else {
            kernels.held == n_tiles && group_strips >= DUET_STRIPS
        };
        pays.then_some(kernels)
    }

    /// By `duet.h`, after `states.h`.
    fn duet(&self, segments: usize, kernels: &'static DuetKernels) -> Walk {
        let Self { engine, device, walkers, n_tiles, group_strips, chunks, .. } = *self;
        let held = kernels.held;
        // `Shared` there, and the tiles of `x` that follow it.
        let x_tiles = if engine.is_fine() { 0 } else { 2 };
        let own = engine.wide_bytes + 2 * engine.size * RECORD + x_tiles * engine.tile_bytes;
        let blocks = walkers / group_strips * group_strips.div_ceil(2) * segments;
        let rounds =
            blocks.div_ceil(device.compute_units as usize) * n_tiles.next_multiple_of(held);
        let walk = rounds as f64 * DUET_TILE * (chunks.div_ceil(segments) + 1) as f64;
        Walk {
            unit: &DUET_UNIT,
            kernel: &kernels.walk,
            blocks,
            threads: 2 * engine.threads(device),
            shared: 3 * held * engine.tile_bytes + 2 * own,
            duet: Some(kernels),
            held,
            stages: 3,
            segments,
            taper: None,
            time: walk + self.states_time(segments, if engine.is_fine() { 0.6 } else { 2.0 }),
        }
    }

    /// By `relay.h`, if the card has room for it.
    fn relay(&self, segments: usize, strips: usize) -> Option<Walk> {
        let Self { engine, device, walkers, n_tiles, chunks, .. } = *self;
        let held = n_tiles.min(2);
        let kernel = &engine.relays.as_ref()?[strips - 1][held - 1];
        // `kStages` and `Shared` there.
        let stages = if strips * held > 2 { 3 } else { 4 };
        let stage = (strips + 2 * held) * engine.tile_bytes + strips * engine.size * RECORD;
        let shared = 2 * strips * engine.wide_bytes + stages * stage;
        let blocks = walkers / strips * segments;
        let applies = kernel.is_on(device)
            && shared <= device.shared_per_block
            && self.group_strips.is_multiple_of(strips);
        // Rows with a `seq_idx` mostly hold several sequences.
        let runs = self.runs.unwrap_or(4) as f64;
        // The blocks of one long run end together if each segment is this part of the one before.
        let alone = STATE_ALONE[usize::from(strips == 1 && chunks >= 16)];
        let ratio = 1.0 - (alone / runs).max(0.01);
        let longest = chunks as f64 * (1.0 - ratio) / (1.0 - ratio.powi(segments as i32));
        let lead =
            if segments > 1 { alone * chunks as f64 * (runs - 1.0) / runs.powi(2) } else { 0.0 };
        let passes = n_tiles.div_ceil(held) as f64;
        let each =
            blocks.div_ceil(device.compute_units as usize) as f64 * RELAYS[strips - 1].1 * passes;
        let tapered = (longest + lead + 1.5) * each;
        let resumed =
            (chunks.div_ceil(segments) as f64 + 1.5) * each + self.states_time(segments, 4.0);
        applies.then_some(Walk {
            unit: &RELAY_UNIT,
            kernel,
            blocks,
            threads: (1 + strips) * engine.threads(device),
            shared,
            duet: None,
            held,
            stages,
            segments,
            taper: (tapered <= resumed).then(|| ratio.log2() as f32),
            time: tapered.min(resumed),
        })
    }
}
