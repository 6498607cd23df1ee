//! The forward plan.

use super::duet::Duet;
use super::engine::{Engine, is_in_runs, is_near_and_in_runs};
use super::instances::FORWARD_UNIT;
use super::params::{SsdForwardParams, SsdKept, SsdStatesParams};
use super::steps::{Fill, Steps};
use super::walk::Walk;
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
    let engine = Engine::forward(inputs.x.dtype(), device);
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
    launches.extend(walks(problem, engine, &steps, device, scratch)?);
    Ok(launches)
}

/// Working memory of `x`'s shape, whose features are padded to whole runs of eight.
pub fn working_tokens(inputs: &Inputs, dtype: DType, scratch: &mut dyn Scratch) -> Result<Tensor> {
    let Inputs { batch, seqlen, nheads, headdim, .. } = *inputs;
    let shape = [batch, seqlen, nheads, headdim.next_multiple_of(8)];
    Ok(scratch.tensor("working tokens", dtype, &shape)?.narrow(3, 0..headdim))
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
        remainder: None.into(),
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

/// The launches after the steps'.
pub fn walks(
    problem: &Forward,
    engine: &'static Engine,
    steps: &Steps,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let Forward { inputs, ends, out, .. } = problem;
    let Inputs { batch, nheads, headdim, dstate, .. } = *inputs;
    let (n_tiles, p_tiles) = (engine.tiles(dstate), engine.tiles(headdim));
    let tokens = [inputs.x, inputs.b, inputs.c];
    let layout = steps.layout_for(engine, &tokens);
    let is_plain = is_near_and_in_runs(out) && inputs.z.as_ref().is_none_or(is_in_runs);
    let walk = Walk::choose(inputs, engine, steps.turns, layout.copyable, is_plain, device);
    let segments = walk.segments;
    let passes = n_tiles.div_ceil(walk.held);
    let duet = walk.duet.map(|kernels| Duet::new(kernels, inputs, engine, steps, scratch));
    let duet = duet.transpose()?;

    let mut launches = Vec::new();
    let found = if walk.taper.is_some() { 0 } else { segments - 1 };
    let shape = [batch * found, nheads, headdim, dstate];
    let resumed = scratch.tensor("segment states", DType::F32, &shape)?;
    let segments_divisor = Divisor::new("segments", segments)?;
    if found > 0 {
        let params = SsdStatesParams {
            out: resumed.into(),
            parts: Divisor::new("segments", found)?,
            segments: segments_divisor,
            ..states(inputs, engine, steps, inputs.x)?
        };
        let (blocks, bytes) =
            (shape[0] * nheads * p_tiles * n_tiles, engine.states_bytes(false, device));
        let threads = engine.threads(device);
        launches.push(
            Launch::new(&FORWARD_UNIT, &engine.states, blocks, threads, bytes, &params)?
                .spread_evenly(),
        );
    }

    let mut params = SsdForwardParams {
        layout,
        tokens: Array(tokens.map(View::from)),
        out: None.into(),
        earlier: None.into(),
        z: None.into(),
        d: None.into(),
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
        stages: walk.stages as i32,
        taper: walk.taper.unwrap_or_default(),
        is_plain,
    };
    let sums_in_place = passes == 1 || out.dtype() == DType::F32 && is_in_runs(out);
    let sums = if sums_in_place { *out } else { working_tokens(inputs, DType::F32, scratch)? };
    for pass in 0..passes {
        let is_last = pass + 1 == passes;
        params.first_state = (pass * walk.held * engine.size) as i32;
        params.out = if is_last { *out } else { sums }.into();
        params.earlier = (pass > 0).then_some(sums).into();
        params.z = inputs.z.filter(|_| is_last).into();
        params.d = inputs.d.filter(|_| is_last).into();
        if let Some(duet) = &duet {
            let (common, params) = duet.pass(params, device)?;
            launches.extend([common, walk.launch(&params)?]);
        } else {
            launches.push(walk.launch(&params)?);
        }
    }
    Ok(launches)
}
