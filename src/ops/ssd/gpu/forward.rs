//! The forward plan: rows are cut into segments where heads alone cannot fill the GPU.

use super::engine::{Engine, FORWARD_UNIT, RECORD, copies_in_background, is_in_runs};
use super::params::{SsdEmit, SsdForwardParams, SsdKept, SsdStatesParams};
use super::steps::{Fill, Steps};
use crate::error::Result;
use crate::gpu::{Array, Device, Divisor, Launch, Scratch, View};
use crate::ops::ssd::{Forward, Inputs};
use crate::tensor::{DType, Tensor};

pub fn forward(
    problem: &Forward,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let Forward { inputs, ends, .. } = problem;
    let engine = Engine::for_dtype(inputs.x.dtype(), device);
    let unless_walked = Fill { only_empty: true, ..Fill::default() };
    let rows = Fill { from: inputs.initial_states, to: problem.final_states, ..unless_walked };
    let ranges = ends.map_or(unless_walked, |ends| Fill {
        from: inputs.start_states.filter(|_| ends.are_sequences),
        to: Some(ends.states),
        per_range: true,
        slots: ends.slots,
        only_empty: true,
    });
    let mut launches = Vec::new();
    let offsets = ends.map(|ends| ends.offsets);
    let steps = Steps::plan(inputs, engine, offsets, [rows, ranges], scratch, &mut launches)?;
    launches.extend(walks(problem, None, engine, &steps, device, scratch)?);
    Ok(launches)
}

/// Float32 working memory of `x`'s shape, whose features are padded to whole runs of eight.
pub fn float_tokens(inputs: &Inputs, scratch: &mut dyn Scratch) -> Result<Tensor> {
    let Inputs { batch, seqlen, nheads, headdim, .. } = *inputs;
    let shape = [batch, seqlen, nheads, headdim.next_multiple_of(8)];
    Ok(scratch.tensor("float32 tokens", DType::F32, &shape)?.narrow(3, 0..headdim))
}

/// The parameters of a walk for the states alone, with no outputs yet.
pub fn states(
    inputs: &Inputs,
    engine: &Engine,
    steps: &Steps,
    dy: Tensor,
) -> Result<SsdStatesParams> {
    let tokens = [inputs.x, inputs.b, dy, inputs.c];
    let one = Divisor::new("", 1)?;
    Ok(SsdStatesParams {
        layout: steps.layout_for(engine, &tokens),
        tokens: Array(tokens.map(View::from)),
        given: inputs.given_states().into(),
        dends: None.into(),
        dfinal: None.into(),
        out: None.into(),
        kept: SsdKept {
            tiles: None.into(),
            starts_given: false,
            ends_given: false,
            final_given: false,
        },
        n_tiles: Divisor::new("dstate", engine.tiles(inputs.dstate))?,
        p_tiles: Divisor::new("headdim", engine.tiles(inputs.headdim))?,
        heads: Divisor::new("nheads", inputs.nheads.max(1))?,
        parts: one,
        segments: one,
        first_head: 0,
        keeps_all: false,
    })
}

/// The segments in a row that finish soonest. Time is counted in walks over one chunk.
fn segments(
    inputs: &Inputs,
    engine: &Engine,
    chunks: usize,
    resident: usize,
    device: &Device,
) -> usize {
    let units = device.compute_units as usize;
    let walkers = inputs.batch * inputs.nheads * engine.tiles(inputs.headdim);
    let n_tiles = engine.tiles(inputs.dstate);
    let runs = if inputs.restart { inputs.sequences / inputs.batch.max(1) } else { 1 };
    let cost = |segments: usize| {
        let blocks = (walkers * segments).div_ceil(units);
        // A block that has a unit to itself waits for its own products.
        let rounds = blocks as f64 + 0.3 * blocks.div_ceil(resident) as f64;
        let walk = rounds * (chunks.div_ceil(segments) + 1) as f64 * n_tiles as f64 / 2.0;
        // The states alone take a third of the time, and only for the runs that a cut divides.
        let divided = (chunks - chunks / segments).min(chunks.div_ceil(2 * runs.max(1)) * segments);
        let in_turn = divided.min(chunks.div_ceil(runs.max(1))) as f64 * 0.3;
        let states = in_turn.max((divided * walkers * n_tiles) as f64 * 0.2 / units as f64);
        walk + if segments > 1 { states + 2.0 } else { 0.0 }
    };
    (1..=chunks.min(64)).min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(1)
}

/// The launches after the steps'. With `gate`, which is the output's gradient and room for that of
/// the ungated output, the result is the gradient of `z`.
pub fn walks(
    problem: &Forward,
    gate: Option<[Tensor; 2]>,
    engine: &'static Engine,
    steps: &Steps,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let Forward { inputs, ends, out, .. } = problem;
    let Inputs { batch, nheads, headdim, dstate, .. } = *inputs;
    let (n_tiles, p_tiles) = (engine.tiles(dstate), engine.tiles(headdim));
    let (kernel, held) = engine.forward_for(n_tiles, device);
    let passes = n_tiles.div_ceil(held);
    let tokens = [inputs.x, inputs.b, inputs.c];
    let layout = steps.layout_for(engine, &tokens);
    let stage = (1 + 2 * held) * engine.tile_bytes + engine.size * RECORD;
    let overlaps = layout.copyable && copies_in_background(device) && !engine.is_fine();
    let bytes = |stages: usize| engine.wide_bytes + stages * stage;
    let mut stages = if overlaps && bytes(2) <= device.shared_per_block { 2 } else { 1 };
    let resident = (device.shared_per_unit / bytes(stages)).clamp(1, 8);
    let segments = segments(inputs, engine, steps.turns, resident, device);
    let blocks = batch * segments * nheads * p_tiles;
    let is_alone = blocks <= device.compute_units as usize;
    if overlaps && is_alone && bytes(3) <= device.shared_per_block {
        stages = 3;
    }
    let shared = bytes(stages);

    let mut launches = Vec::new();
    let threads = engine.threads(device);
    let shape = [batch * (segments - 1), nheads, headdim, dstate];
    let resumed = scratch.tensor("segment states", DType::F32, &shape)?;
    let segments_divisor = Divisor::new("segments", segments)?;
    if segments > 1 {
        let params = SsdStatesParams {
            out: resumed.into(),
            parts: Divisor::new("segments", segments - 1)?,
            segments: segments_divisor,
            ..states(inputs, engine, steps, inputs.x)?
        };
        let (blocks, bytes) = (shape[0] * nheads * p_tiles * n_tiles, engine.states_bytes(device));
        launches.push(
            Launch::new(&FORWARD_UNIT, &engine.states, blocks, threads, bytes, &params)?
                .spread_evenly(),
        );
    }

    let mut params = SsdForwardParams {
        layout,
        tokens: Array(tokens.map(View::from)),
        emit: SsdEmit {
            out: (*out).into(),
            carry: (passes > 1).then(|| float_tokens(inputs, scratch)).transpose()?.into(),
            d: inputs.d.map(|d| d.unsqueeze(0).unsqueeze(0)).into(),
            z: inputs.z.into(),
            dout: gate.map(|[dout, _]| dout).into(),
            dungated: gate.map(|[_, dungated]| dungated).into(),
            is_first: true,
            is_last: true,
        },
        given: inputs.given_states().into(),
        resumed: resumed.into(),
        final_states: problem.final_states.into(),
        ends: ends.map(|ends| ends.states).into(),
        end_slots: ends.and_then(|ends| ends.slots).into(),
        end_pool: ends.map_or(0, |ends| ends.states.shape()[0] as i64),
        p_tiles: Divisor::new("headdim", p_tiles)?,
        heads: Divisor::new("nheads", nheads.max(1))?,
        segments: segments_divisor,
        first_state: 0,
        stages: stages as i32,
        is_plain: !engine.is_fine() && passes == 1 && inputs.z.is_none() && is_in_runs(out),
    };
    for pass in 0..passes {
        params.first_state = (pass * held * engine.size) as i32;
        (params.emit.is_first, params.emit.is_last) = (pass == 0, pass + 1 == passes);
        let launch = Launch::new(&FORWARD_UNIT, kernel, blocks, threads, shared, &params)?;
        // With three stages a unit holds one block, wherever that is placed.
        launches.push(if stages == 3 { launch } else { launch.spread_evenly() });
    }
    Ok(launches)
}
