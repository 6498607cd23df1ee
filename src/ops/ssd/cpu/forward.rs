//! The forward pass.

use super::chunk::{Operands, state_tile, tile};
use super::schedule::{Chunk, Origin, Ranges, schedule};
use super::{Task, Tasks, work};
use crate::cpu::matmul::turns;
use crate::cpu::tiles::{copy_tile, write_tile, zero_tile};
use crate::cpu::{Buffer, threads};
use crate::error::Result;
use crate::ops::ssd::{Ends, Forward};
use crate::tensor::Tensor;

pub fn forward(problem: &Forward, threads: usize) -> Result<()> {
    let inputs = &problem.inputs;
    let ranges = Ranges::new(inputs, problem.ends.map(|ends| ends.offsets));
    let rows = schedule(inputs, &ranges);
    // The cut does not affect the result.
    let tasks = Tasks::quickest(inputs, threads);
    let workspace = || {
        let operands = Operands::new(inputs)?;
        Ok((Buffer::zeros(&[tasks.most_heads(), operands.state_len()])?, operands))
    };
    threads::for_each_with(threads, work(inputs), tasks.iter(), workspace, |workspace, task| {
        scan(problem, &task, &rows[task.row], &mut workspace.1, &mut workspace.0);
    })?;

    let mut untouched = Vec::new();
    if let Some(states) = problem.final_states.filter(|_| inputs.seqlen == 0) {
        untouched.extend((0..inputs.batch).map(|row| (states, row, inputs.initial_states, row)));
    }
    if let Some(ends) = &problem.ends {
        let start = inputs.start_states.filter(|_| ends.are_sequences);
        let slots = ranges.empty_ones().filter_map(|range| Some((slot(ends, range)?, range)));
        untouched.extend(slots.map(|(slot, range)| (ends.states, slot, start, range)));
    }
    for (to, slot, from, index) in untouched {
        // SAFETY: `to` is an output, and the other threads have finished.
        unsafe { pass_on(from.map(|from| from.select(0, index)), to.select(0, slot)) };
    }
    Ok(())
}

/// Copies one (nheads, headdim, dstate) state, or zeroes it, where there is no token to scan.
///
/// # Safety
/// `to` must be writable, and no other thread may be using it.
pub unsafe fn pass_on(from: Option<Tensor>, to: Tensor) {
    for head in 0..to.shape()[0] {
        // SAFETY: the caller's promise.
        unsafe {
            match from {
                Some(from) => copy_tile(&from.select(0, head), &to.select(0, head)),
                None => zero_tile(&to.select(0, head)),
            }
        }
    }
}

/// Where the end state of `range` goes, if anywhere.
fn slot(ends: &Ends, range: usize) -> Option<usize> {
    let slot = ends.slots.map_or(range as i64, |slots| slots.get_index(&[range]));
    usize::try_from(slot).ok().filter(|&slot| slot < ends.states.shape()[0])
}

fn scan(problem: &Forward, task: &Task, chunks: &[Chunk], op: &mut Operands, states: &mut [f32]) {
    let streamed = [Some(op.inputs.x), op.inputs.z, Some(problem.out)];
    let shared = [op.inputs.b, op.inputs.c];
    for (index, chunk) in chunks.iter().enumerate() {
        let next = chunks.get(index + 1);
        let end = problem.ends.zip(chunk.closes);
        let end = end.and_then(|(ends, range)| Some((ends.states, slot(&ends, range)?)));
        let last = problem.final_states.filter(|_| next.is_none()).map(|states| (states, task.row));
        let carried = next.is_some_and(|next| next.origin == Origin::Carried);
        if !chunk.padding {
            op.read_b(task.row, chunk, task.group);
            op.read_c(task.group);
        }
        for (head, state) in task.heads.clone().zip(states.chunks_mut(op.state_len())) {
            let out = tile(&problem.out, task.row, &chunk.tokens, head);
            op.enter(chunk, head, state);
            if chunk.padding {
                // SAFETY: `out` is an output, and only this task has this row and head.
                unsafe { zero_tile(&out) };
            } else {
                op.read_head(head);
                op.read_gate(head);
                op.mix();
                op.attend(state);
                op.add_skip();
                op.gate();
                // SAFETY: as above.
                unsafe { write_tile(&out, &op.y, op.width) };
                if carried || end.is_some() || last.is_some() {
                    op.expect(next, (task, head), &streamed, &shared, turns(op.inputs.dstate));
                    op.advance(state);
                }
            }
            for (states, index) in end.iter().chain(&last) {
                // SAFETY: these are outputs. A range ends in one row, and slots come with one row.
                unsafe { write_tile(&state_tile(states, *index, head), state, op.width) };
            }
        }
    }
}
