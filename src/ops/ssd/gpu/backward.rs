//! The backward plan: for a slab of heads at a time, the states beside each chunk, then the chunks.

use super::engine::{Engine, RECORD, copies_in_background, is_in_runs};
use super::forward::{forward, states, walks, working_tokens};
use super::instances::{BACKWARD_UNIT, FORWARD_UNIT};
use super::params::{SsdBackwardParams, SsdKept, SsdStatesParams};
use super::steps::{Fill, Steps};
use crate::error::Result;
use crate::gpu::{Array, Device, Divisor, Launch, Scratch, View, to_i32};
use crate::ops::reduce::{Partials, reduce};
use crate::ops::ssd::{Backward, Forward, Inputs};
use crate::tensor::{DType, Tensor};

/// Kept states may take this much memory, or if that is more, two bytes for each value of `x`: twice
/// that if a state has over 64 columns, and half if it has 32 or fewer.
const KEPT_BYTES: usize = 32 << 20;

pub fn backward(
    problem: &Backward,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let inputs = &problem.inputs;
    let Inputs { batch, seqlen, nheads, headdim, ngroups, dstate, .. } = *inputs;
    let engine = Engine::backward(inputs, device);
    let fills = [
        Fill { from: problem.dfinal_states, to: problem.dinitial_states, ..Fill::default() },
        Fill {
            from: problem.dend_states,
            to: problem.dstart_states,
            per_range: true,
            ..Fill::default()
        },
    ];
    let ends = inputs.cu_seqlens.filter(|_| inputs.restart || problem.dend_states.is_some());
    let mut launches = Vec::new();
    let steps = Steps::plan(inputs, engine, ends, fills, scratch, &mut launches)?;
    let (dy, remainder) = through_gate(problem, engine, &steps, device, scratch, &mut launches)?;

    let (n_tiles, p_tiles) = (engine.tiles(dstate), engine.tiles(headdim));
    let kept = Kept::new(problem, engine, ends);
    let block = Block::new(engine, n_tiles, remainder.is_some(), device);
    let [slice_heads, slab_heads] = kept.slices(inputs, engine, &steps, &block, device);
    let shape = [kept.slots, slab_heads * p_tiles, n_tiles, 2, engine.tile_bytes / 4];
    let tiles = scratch.tensor("kept states", DType::I32, &shape)?;
    let kept = SsdKept { tiles: tiles.into(), ..kept.flags };
    let shape = [p_tiles, batch, nheads, seqlen * RECORD / 4];
    // A token's findings replace its step, if only one strip reads that.
    let findings = if p_tiles == 1 && n_tiles <= block.n_tiles {
        steps.records.unsqueeze(0)
    } else {
        scratch.tensor("findings", DType::F32, &shape)?
    };
    let carry = (n_tiles > block.n_tiles)
        .then(|| working_tokens(inputs, DType::F32, scratch))
        .transpose()?;

    let mut partials = Partials::new(scratch);
    let parts = (nheads / ngroups).min(slab_heads) / slice_heads;
    let by_slice = [parts * batch, seqlen, ngroups, dstate];
    let mut of_group = |gradient| -> Result<View<4>> {
        Ok(partials.of(Some(gradient), &by_slice)?.map(|sums| sums.transpose(1, 2)).into())
    };
    let (db, dc) = (of_group(problem.db)?, of_group(problem.dc)?);
    let by_turn = [batch * steps.turns, nheads];
    let by_feature = [by_turn[0], 8, nheads, headdim];
    let dd = partials.of(problem.dd.filter(|dd| dd.ndim() == 2), &by_feature)?;
    let sums = [
        partials.of(Some(problem.da), &by_turn)?,
        partials.of(problem.ddt_bias, &by_turn)?,
        partials.of(problem.dd.filter(|dd| dd.ndim() == 1), &by_turn)?,
    ];

    let mut walk = SsdStatesParams {
        remainder: remainder.into(),
        dends: problem.dend_states.into(),
        dfinal: problem.dfinal_states.into(),
        out: problem.dstart_states.or(problem.dinitial_states).into(),
        kept,
        parts: Divisor::new("directions", 2)?,
        keeps_all: true,
        ..states(inputs, engine, &steps, dy)?
    };
    let mut params = SsdBackwardParams {
        layout: walk.layout,
        tokens: Array([inputs.x, dy, inputs.b, inputs.c].map(View::from)),
        remainder: remainder.into(),
        dx: problem.dx.into(),
        carry: carry.map(|carry| carry.transpose(1, 2)).into(),
        d: inputs.d.map(|d| d.unsqueeze(1).unsqueeze(0)).into(),
        kept,
        findings: findings.into(),
        db,
        dc,
        dd: dd.into(),
        p_tiles: walk.p_tiles,
        slices: walk.heads,
        turns: Divisor::new("seqlen", steps.turns)?,
        batch: to_i32("batch", batch)?,
        first_head: 0,
        slice_heads: slice_heads as i32,
        parts: parts as i32,
        first_n_tile: 0,
        n_tiles: 0,
        stages: block.stages as i32,
        is_first: true,
        is_last: true,
        is_plain: is_in_runs(&problem.dx),
    };
    let threads = engine.threads(device);
    let [states_kernel, kernel] = engine.backward_for(remainder.is_some(), device);
    for first in (0..nheads).step_by(slab_heads) {
        let heads = slab_heads.min(nheads - first);
        (walk.first_head, walk.heads) = (first as i32, Divisor::new("nheads", heads)?);
        if !tiles.is_empty() {
            let blocks = batch * 2 * heads * p_tiles * n_tiles;
            let bytes = engine.states_bytes(remainder.is_some(), device);
            launches.push(
                Launch::new(&FORWARD_UNIT, states_kernel, blocks, threads, bytes, &walk)?
                    .spread_evenly(),
            );
        }
        (params.first_head, params.slices) =
            (first as i32, Divisor::new("nheads", heads / slice_heads)?);
        for first_tile in (0..n_tiles).step_by(block.n_tiles) {
            let taken = block.n_tiles.min(n_tiles - first_tile);
            (params.first_n_tile, params.n_tiles) = (first_tile as i32, taken as i32);
            (params.is_first, params.is_last) = (first_tile == 0, first_tile + taken == n_tiles);
            let blocks = by_turn[0] * (heads / slice_heads);
            launches.push(Launch::new(
                &BACKWARD_UNIT,
                kernel,
                blocks,
                2 * threads,
                block.shared,
                &params,
            )?);
        }
    }
    launches.push(steps.finish(findings, problem.ddt, sums)?);
    launches.push(reduce(device, &partials.pairs)?);
    Ok(launches)
}

/// The gradient of the output before any gate, and the remainder of it that 16 bits do not hold.
fn through_gate(
    problem: &Backward,
    engine: &Engine,
    steps: &Steps,
    device: &Device,
    scratch: &mut dyn Scratch,
    launches: &mut Vec<Launch>,
) -> Result<(Tensor, Option<Tensor>)> {
    let (Some(z), Some(dz)) = (problem.inputs.z, problem.dz) else {
        return Ok((problem.dout, None));
    };
    let inputs = Inputs { z: None, ..problem.inputs };
    let dtype = if engine.is_fine() { DType::F32 } else { inputs.x.dtype() };
    let out = working_tokens(&inputs, dtype, scratch)?;
    let rounded =
        (!engine.is_fine()).then(|| working_tokens(&inputs, dtype, scratch)).transpose()?;
    let ungated = Forward { inputs, out, final_states: None, ends: None };
    let walker = Engine::forward(inputs.x.dtype(), device);
    launches.extend(if walker.shares_steps(engine) {
        walks(&ungated, walker, steps, device, scratch)?
    } else {
        forward(&ungated, device, scratch)?
    });
    launches.push(steps.gate([z, problem.dout, out, dz], rounded)?);
    Ok(rounded.map_or((out, None), |rounded| (rounded, Some(out))))
}

/// A block of backward.h.
struct Block {
    n_tiles: usize,
    stages: usize,
    shared: usize,
}

impl Block {
    fn new(engine: &Engine, n_tiles: usize, has_remainder: bool, device: &Device) -> Self {
        let with = |n_tiles: usize, stages: usize| {
            let tiles = 1 + 2 * n_tiles + stages * (2 + 2 * n_tiles + usize::from(has_remainder));
            let notes = engine.size * (RECORD + 8 + engine.size / 4) + 16;
            let shared = tiles * engine.tile_bytes + stages * engine.size * RECORD + 2 * notes;
            Self { n_tiles, stages, shared }
        };
        let most = if copies_in_background(device) || engine.is_fine() { 2 } else { 1 };
        let stages = if copies_in_background(device) && !engine.is_fine() { 2 } else { 1 };
        let choices = [with(n_tiles.min(most), stages), with(n_tiles.min(most), 1)];
        choices
            .into_iter()
            .find(|block| block.shared <= device.shared_per_block)
            .unwrap_or(with(1, 1))
    }
}

/// Which states are kept.
struct Kept {
    slots: usize,
    flags: SsdKept,
}

impl Kept {
    fn new(problem: &Backward, engine: &Engine, ends: Option<Tensor>) -> Self {
        let inputs = &problem.inputs;
        let flags = SsdKept {
            tiles: None.into(),
            starts_given: inputs.given_states().is_some(),
            ends_given: problem.dend_states.is_some(),
            final_given: problem.dfinal_states.is_some(),
        };
        let chunks = inputs.seqlen.div_ceil(engine.size);
        let needed = chunks > 1 || flags.starts_given || flags.ends_given || flags.final_given;
        let slots = inputs.batch * chunks + ends.map_or(0, |offsets| offsets.shape()[0]);
        Self { slots: if needed { slots } else { 0 }, flags }
    }

    /// The heads that a block takes, which divide a group, and those whose states are kept at once.
    fn slices(
        &self,
        inputs: &Inputs,
        engine: &Engine,
        steps: &Steps,
        block: &Block,
        device: &Device,
    ) -> [usize; 2] {
        let (nheads, group_heads) = (inputs.nheads.max(1), (inputs.nheads / inputs.ngroups).max(1));
        let p_tiles = engine.tiles(inputs.headdim);
        let head_bytes = self.slots * p_tiles * engine.tiles(inputs.dstate) * 2 * engine.tile_bytes;
        let each = inputs.dstate.div_ceil(32).next_power_of_two().min(4);
        let room = KEPT_BYTES.max(each * inputs.x.shape().iter().product::<usize>());
        // Each tile of a state is walked in order, so a slab must have enough to fill the GPU.
        let walkers = inputs.batch.max(1) * 2 * p_tiles * engine.tiles(inputs.dstate);
        let filling = (device.compute_units as usize * 3 / 4).div_ceil(walkers);
        let most = (room / head_bytes.max(1)).max(filling).clamp(1, nheads);
        let slab = |slice: usize| {
            let slabs = nheads.div_ceil(most / slice * slice);
            (nheads / slice).div_ceil(slabs) * slice
        };
        let places =
            device.compute_units as usize * (device.shared_per_unit / block.shared).clamp(1, 4);
        // Starting a block, and storing and adding its sums, costs as much as three strips.
        let cost = |&slice: &usize| {
            let blocks = inputs.batch * steps.turns * (slab(slice) / slice);
            nheads.div_ceil(slab(slice)) * blocks.div_ceil(places) * (slice * p_tiles + 3)
        };
        let divisors =
            (1..=most.min(group_heads)).rev().filter(|&slice| group_heads.is_multiple_of(slice));
        let slice = divisors.min_by_key(cost).unwrap_or(1);
        [slice, slab(slice)]
    }
}
