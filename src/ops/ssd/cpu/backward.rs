//! The backward pass: recompute the state that enters each chunk, then walk the chunks in reverse.
//!
//! A long row is taken a window of chunks at a time, from a checkpoint at the start of each.

use super::adjoint::Adjoint;
use super::chunk::{Operands, state_tile, tile};
use super::forward::pass_on;
use super::grouped::{Grouped, Share};
use super::schedule::{Chunk, Origin, Ranges, schedule};
use super::{Task, Tasks, work};
use crate::cpu::matmul::turns;
use crate::cpu::tiles::{read_tile, write_row, write_tile, zero_tile};
use crate::cpu::{Buffer, Partials, threads};
use crate::error::Result;
use crate::ops::ssd::{Backward, Inputs};
use crate::tensor::Tensor;

/// The cut sets the order of the sums over heads, so it must not follow the number of threads.
const WANTED_TASKS: usize = 12;
/// Floats of recomputed state that a thread may keep before it falls back on checkpoints.
const WINDOW_FLOATS: usize = 2 << 20;

/// The gradients that several tasks add to.
struct Sums {
    /// Over the blocks of heads.
    grouped: Grouped,
    /// Over the rows.
    da: Partials,
    ddt_bias: Option<Partials>,
    dd: Option<Partials>,
}

pub fn backward(problem: &Backward, threads: usize) -> Result<()> {
    let inputs = &problem.inputs;
    let ranges = Ranges::new(inputs, inputs.cu_seqlens);
    let rows = schedule(inputs, &ranges);
    let tasks = Tasks::new(inputs, WANTED_TASKS);
    let over_rows = |target| Partials::new(target, inputs.batch);
    let sums = Sums {
        grouped: Grouped::new([problem.db, problem.dc], tasks)?,
        da: over_rows(problem.da)?,
        ddt_bias: problem.ddt_bias.map(over_rows).transpose()?,
        dd: problem.dd.map(over_rows).transpose()?,
    };
    settle_unreached_starts(problem, &rows, &ranges);

    let longest = rows.iter().map(Vec::len).max().unwrap_or(0);
    let worker = || Worker::new(problem, &sums, tasks.most_heads(), longest);
    threads::for_each_with(threads, 3 * work(inputs), tasks.iter(), worker, |worker, task| {
        worker.run(&task, &rows[task.row]);
    })?;
    let Sums { grouped, da, ddt_bias, dd } = sums;
    for partials in [da].into_iter().chain(ddt_bias).chain(dd) {
        // SAFETY: the targets are outputs, and the tasks have finished.
        unsafe { partials.finish(threads) };
    }
    // SAFETY: as above.
    unsafe { grouped.finish(threads) }
}

/// The gradient of the tensor that [`Origin::Given`] indexes.
fn dgiven(problem: &Backward) -> Option<Tensor> {
    problem.dstart_states.or(problem.dinitial_states)
}

/// A start state that no token reads is either passed on as an end state or unused.
fn settle_unreached_starts(problem: &Backward, rows: &[Vec<Chunk>], ranges: &Ranges) {
    let Some(dgiven) = dgiven(problem) else { return };
    let mut unreached = vec![Some(None); dgiven.shape()[0]];
    if problem.inputs.restart {
        ranges.empty_ones().for_each(|index| unreached[index] = Some(problem.dend_states.as_ref()));
    } else if problem.inputs.seqlen == 0 {
        unreached.fill(Some(problem.dfinal_states.as_ref()));
    }
    for chunk in rows.iter().flatten() {
        if let Origin::Given(index) = chunk.origin {
            unreached[index] = None;
        }
    }
    for (index, source) in unreached.into_iter().enumerate() {
        if let Some(source) = source {
            // SAFETY: `dgiven` is an output, and no other thread has started.
            unsafe { pass_on(source.map(|dend| dend.select(0, index)), dgiven.select(0, index)) };
        }
    }
}

/// One thread's memory. States are stored for all the heads of a task together.
struct Worker<'a> {
    problem: &'a Backward,
    sums: &'a Sums,
    op: Operands<'a>,
    adjoint: Adjoint,
    /// Chunks in a window.
    window: usize,
    /// The states before each window, and before each chunk of the current one.
    checkpoints: Buffer,
    history: Buffer,
    dstates: Buffer,
    arriving: Buffer,
    /// For each head, the gradients of `A` and `dt_bias`, then a row of that of `D`.
    totals: Vec<f64>,
}

impl<'a> Worker<'a> {
    fn new(problem: &'a Backward, sums: &'a Sums, heads: usize, chunks: usize) -> Result<Self> {
        let op = Operands::new(&problem.inputs)?;
        let floats = heads * op.state_len();
        let window = (WINDOW_FLOATS / floats).max(chunks.isqrt()).min(chunks).max(1);
        Ok(Self {
            problem,
            sums,
            adjoint: Adjoint::new(&op)?,
            window,
            checkpoints: Buffer::zeros(&[chunks.div_ceil(window), floats])?,
            history: Buffer::zeros(&[window, floats])?,
            dstates: Buffer::zeros(&[floats])?,
            arriving: Buffer::zeros(&[op.state_len()])?,
            totals: vec![0.0; heads * (2 + op.width)],
            op,
        })
    }

    fn run(&mut self, task: &Task, chunks: &[Chunk]) {
        let floats = task.heads.len() * self.op.state_len();
        let share = self.sums.grouped.share(task);
        self.totals.fill(0.0);
        self.dstates.fill(0.0);
        record(&mut self.op, task, chunks, self.window, &mut self.checkpoints);
        if let Some(dfinal) = &self.problem.dfinal_states {
            self.add_arriving(task, dfinal, task.row);
        }
        for (index, window) in chunks.chunks(self.window).enumerate().rev() {
            self.history[..floats].copy_from_slice(&self.checkpoints[index * floats..][..floats]);
            record(&mut self.op, task, window, 1, &mut self.history);
            for (index, chunk) in window.iter().enumerate().rev() {
                if let (Some(dend), Some(range)) = (&self.problem.dend_states, chunk.closes) {
                    self.add_arriving(task, dend, range);
                }
                if chunk.padding {
                    self.skip(task, chunk, &share);
                } else {
                    self.differentiate(task, chunk, window[..index].last(), index * floats);
                    self.hand_in(chunk, &share);
                }
                self.leave(task, chunk);
            }
        }
        self.write_totals(task);
    }

    /// Adds the gradient of a state that was returned.
    fn add_arriving(&mut self, task: &Task, gradients: &Tensor, index: usize) {
        for (head, dstate) in task.heads.clone().zip(self.dstates.chunks_mut(self.op.state_len())) {
            read_tile(&state_tile(gradients, index, head), &mut self.arriving, self.op.width);
            dstate.iter_mut().zip(&*self.arriving).for_each(|(sum, value)| *sum += value);
        }
    }

    /// Hands the gradient of the entering state to where that came from.
    fn leave(&mut self, task: &Task, chunk: &Chunk) {
        for (head, dstate) in task.heads.clone().zip(self.dstates.chunks_mut(self.op.state_len())) {
            if let (Origin::Given(index), Some(dgiven)) = (chunk.origin, dgiven(self.problem)) {
                // SAFETY: `dgiven` is an output; one row starts from `index`, and its head is ours.
                unsafe { write_tile(&state_tile(&dgiven, index, head), dstate, self.op.width) };
            }
            if chunk.origin != Origin::Carried {
                dstate.fill(0.0);
            }
        }
    }

    fn skip(&self, task: &Task, chunk: &Chunk, share: &Share) {
        let Backward { dx, dz, ddt, .. } = *self.problem;
        let per_head = [dx, ddt.unsqueeze(3)].into_iter().chain(dz).flat_map(|tensor| {
            task.heads.clone().map(move |head| tile(&tensor, task.row, &chunk.tokens, head))
        });
        for gradient in per_head {
            // SAFETY: these are outputs, and only this task has this row and these heads.
            unsafe { zero_tile(&gradient) };
        }
        // SAFETY: `db` and `dc` are outputs.
        unsafe { share.skip(chunk) };
    }

    /// The chunk's entering states start at `offset` in the history.
    fn differentiate(&mut self, task: &Task, chunk: &Chunk, next: Option<&Chunk>, offset: usize) {
        let Self { problem, op, adjoint, .. } = self;
        let Backward { inputs, dout, dx, dz, .. } = **problem;
        let streamed = [Some(inputs.x), inputs.z, Some(dout), Some(dx), dz];
        op.read_b(task.row, chunk, task.group);
        op.read_c(task.group);
        adjoint.start(op);
        let states = self.history[offset..].chunks(op.state_len());
        let next_offset = offset.saturating_sub(task.heads.len() * op.state_len());
        let mut next_states = self.history[next_offset..offset].chunks(op.state_len());
        let dstates = self.dstates.chunks_mut(op.state_len());
        let totals = self.totals.chunks_mut(2 + op.width);
        for (((head, state), dstate), totals) in
            task.heads.clone().zip(states).zip(dstates).zip(totals)
        {
            op.read_head(head);
            op.read_gate(head);
            read_tile(&op.tile(&problem.dout, head), &mut adjoint.dout, op.width);
            op.expect(next, (task, head), &streamed, &[inputs.b, inputs.c], Adjoint::turns(op));
            // A window's history is larger than the second-level cache.
            op.upcoming.add(next_states.next().unwrap_or_default());
            adjoint.head(op, state, dstate);
            // SAFETY: these are outputs, and only this task has this row and head.
            unsafe {
                write_tile(&op.tile(&problem.dx, head), &adjoint.dx, op.width);
                write_row(&op.tile(&problem.ddt.unsqueeze(3), head).select(1, 0), &adjoint.ddt);
                if let Some(dz) = &problem.dz {
                    write_tile(&op.tile(dz, head), &adjoint.dz, op.width);
                }
            }
            let scalars = [adjoint.da, adjoint.ddt[..op.len].iter().sum()];
            for (total, &value) in totals.iter_mut().zip(scalars.iter().chain(&*adjoint.dskip)) {
                *total += f64::from(value);
            }
        }
    }

    /// Adds the gradients of `B` and `C` in the chunk that was just differentiated.
    fn hand_in(&mut self, chunk: &Chunk, share: &Share) {
        let (gradients, scratch) = self.adjoint.finish(&self.op);
        // SAFETY: `db` and `dc` are outputs.
        unsafe { share.add(chunk, gradients, self.op.depth, scratch) };
    }

    fn write_totals(&self, task: &Task) {
        for (head, totals) in task.heads.clone().zip(self.totals.chunks(2 + self.op.width)) {
            let set = |partials: &Partials, index: &[usize], total: f64| {
                // SAFETY: only this task has this head of this row's part.
                unsafe { partials.part(task.row).set(index, total as f32) }
            };
            set(&self.sums.da, &[head], totals[0]);
            if let Some(ddt_bias) = &self.sums.ddt_bias {
                set(ddt_bias, &[head], totals[1]);
            }
            let dskip = &totals[2..2 + self.problem.inputs.headdim];
            match &self.sums.dd {
                Some(dd) if dd.part(task.row).ndim() == 1 => set(dd, &[head], dskip.iter().sum()),
                Some(dd) => (0..dskip.len()).for_each(|p| set(dd, &[head, p], dskip[p])),
                None => {}
            }
        }
    }
}

/// Stores the states that enter every `every`th chunk, given those before the first.
fn record(op: &mut Operands, task: &Task, chunks: &[Chunk], every: usize, slots: &mut [f32]) {
    let (each, floats) = (op.state_len(), task.heads.len() * op.state_len());
    let Some(last) = chunks.len().checked_sub(1) else { return };
    let last = last - last % every;
    for (index, chunk) in chunks[..=last].iter().enumerate() {
        // Between stored chunks, the states advance in the slot that is filled next.
        let (from, to) = (index.div_ceil(every) * floats, (index / every + 1) * floats);
        let carried = index < last && chunks[index + 1].origin == Origin::Carried;
        if carried && !chunk.padding {
            op.read_b(task.row, chunk, task.group);
        }
        for (head, at) in task.heads.clone().zip((0..floats).step_by(each)) {
            op.enter(chunk, head, &mut slots[from + at..][..each]);
            if carried && from != to {
                slots.copy_within(from + at..from + at + each, to + at);
            }
            if carried && !chunk.padding {
                op.read_head(head);
                let Inputs { x, b, dstate, .. } = *op.inputs;
                op.expect(chunks.get(index + 1), (task, head), &[Some(x)], &[b], turns(dstate));
                op.advance(&mut slots[to + at..][..each]);
            }
        }
    }
}
