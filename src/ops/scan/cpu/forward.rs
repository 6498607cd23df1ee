//! The forward pass.

use super::schedule::{Piece, Sequence, schedule};
use super::strip::{Shared, Steps, Strip, tiles_after};
use super::{Task, Tasks, work};
use crate::cpu::simd::LANES;
use crate::cpu::threads;
use crate::cpu::tiles::{write_row, write_tile, zero_tile};
use crate::error::Result;
use crate::ops::scan::{Forward, Inputs};
use crate::tensor::Tensor;

pub fn forward(problem: &Forward, threads: usize) -> Result<()> {
    let inputs = &problem.inputs;
    let slots = problem.end_states.map_or(0, |states| states.shape()[0]);
    let sequences = schedule(inputs, problem.pool.map(|pool| (pool, slots)));
    // Requests may name the same slot, so each channel of a pool stays with one task.
    let most_runs = if problem.pool.is_some() { 1 } else { usize::MAX };
    // The cut does not affect the result. Several tasks a thread even out their finishing times.
    let wanted = if threads > 1 { 8 * threads } else { 1 };
    let tasks = Tasks::new(inputs, sequences.len(), most_runs, wanted);
    let workspace = || Workspace::new(inputs, tasks);
    threads::for_each_with(threads, work(inputs), tasks.iter(), workspace, |workspace, task| {
        let Workspace { strips, shared, steps } = workspace;
        let strips = Strip::assign(strips, inputs, &task);
        for sequence in &sequences[task.sequences.clone()] {
            scan(problem, &task, sequence, strips, shared, steps);
        }
    })
}

/// One thread's memory.
pub struct Workspace {
    pub strips: Vec<Strip>,
    pub shared: Shared,
    pub steps: Steps,
}

impl Workspace {
    pub fn new(inputs: &Inputs, tasks: Tasks) -> Result<Self> {
        let strips = (0..tasks.most_strips()).map(|_| Strip::new(inputs)).collect::<Result<_>>()?;
        Ok(Self { strips, shared: Shared::new(inputs)?, steps: Steps::new()? })
    }
}

/// The (dim, dstate, parts) state in a slot, if there are both.
pub fn state_in(states: Option<Tensor>, slot: Option<usize>) -> Option<Tensor> {
    Some(states?.select(0, slot?))
}

/// The (dim, dstate, parts) checkpoint before `piece`, if it has one.
pub fn checkpoint(inputs: &Inputs, checkpoints: Option<Tensor>, piece: &Piece) -> Option<Tensor> {
    let used = piece.checkpoint(&checkpoints?)?.narrow(1, 0..inputs.dstate * inputs.parts);
    Some(used.unflatten(1, inputs.dstate, inputs.parts))
}

fn scan(
    problem: &Forward,
    task: &Task,
    sequence: &Sequence,
    strips: &mut [Strip],
    shared: &mut Shared,
    steps: &mut Steps,
) {
    let inputs = &problem.inputs;
    let store = |strips: &[Strip], to: Option<Tensor>| {
        for (strip, to) in strips.iter().zip(to.iter().cycle()) {
            // SAFETY: `to` is an output, and only this task has these channels of it.
            unsafe { strip.channels.write_state(to, &strip.state) };
        }
    };
    for strip in &mut *strips {
        strip.channels.read_state(state_in(problem.start_states, sequence.start), &mut strip.state);
        strip.step_sum.fill(0.0);
    }
    for (place, piece) in sequence.pieces.iter().enumerate() {
        if piece.restarts {
            strips.iter_mut().for_each(|strip| strip.state.fill(0.0));
        }
        store(strips, checkpoint(inputs, problem.checkpoints, piece));
        if !piece.padding {
            shared.read(inputs, task, piece);
        }
        for index in 0..strips.len() {
            let Inputs { u, delta, z, dstate, .. } = inputs;
            let tensors = [u, delta].into_iter().chain(z).chain(&problem.out);
            let next = sequence.pieces.get(place + 1);
            steps.upcoming.set(tiles_after(strips, index, piece, next, tensors), *dstate);
            scan_piece(problem, piece, &mut strips[index], shared, steps);
        }
        store(strips, state_in(problem.end_states, piece.stores));
    }
    store(strips, state_in(problem.end_states, sequence.end));
    if let Some(sums) = state_in(problem.step_sums, sequence.index) {
        for strip in strips {
            // SAFETY: `sums` is an output, and only this task has this sequence and these channels.
            unsafe { write_row(&strip.channels.of(&sums), &strip.step_sum) };
        }
    }
}

fn scan_piece(
    problem: &Forward,
    piece: &Piece,
    strip: &mut Strip,
    shared: &Shared,
    steps: &mut Steps,
) {
    if piece.padding {
        for out in problem.out.iter().chain(&problem.ungated) {
            // SAFETY: `out` is an output, and only this task has this piece of these channels.
            unsafe { zero_tile(&strip.channels.tile(out, piece)) };
        }
        return;
    }
    steps.read(&problem.inputs, strip, piece);
    steps.scan(&problem.inputs, strip, shared);
    if let Some(ungated) = &problem.ungated {
        // SAFETY: as above.
        unsafe { write_tile(&strip.channels.tile(ungated, piece), &steps.y, LANES) };
    }
    if let Some(out) = &problem.out {
        if problem.inputs.z.is_some() {
            steps.gate();
        }
        // SAFETY: as above. If `out` is `delta` or `z`, that has been read.
        unsafe { write_tile(&strip.channels.tile(out, piece), &steps.y, LANES) };
    }
}
