//! The backward pass: each sequence's pieces in reverse, from the state before each.

use super::adjoint::{Adjoint, StripGradients};
use super::forward::{Workspace, checkpoint, state_in};
use super::schedule::{Piece, Sequence, schedule};
use super::strip::{Shared, Steps, Strip, group_tile, tiles_after, write_parts};
use super::{STEPS, Task, Tasks, work};
use crate::cpu::simd::LANES;
use crate::cpu::tiles::{write_row, write_tile, zero_tile};
use crate::cpu::{Buffer, Partials, threads};
use crate::error::Result;
use crate::ops::scan::{Backward, Coefficients, Inputs};

/// The cut sets the order of the sums, so it must not follow the number of threads.
const WANTED_TASKS: usize = 16;

/// The gradients that several tasks add to: over runs of sequences, but for a varying `B` or `C`
/// over the blocks of channels in a group.
struct Sums {
    da: Partials,
    coefficients: [Partials; 2],
    dd: Option<Partials>,
    dbias: Option<Partials>,
}

pub fn backward(problem: &Backward, threads: usize) -> Result<()> {
    let inputs = &problem.inputs;
    let sequences = schedule(inputs, None);
    let tasks = Tasks::new(inputs, sequences.len(), usize::MAX, WANTED_TASKS);
    let over_runs = |target| Partials::new(target, tasks.runs);
    let of_coefficients = |gradient| match gradient {
        Coefficients::Constant(target) => over_runs(target),
        Coefficients::Varying(target) => Partials::new(target, tasks.blocks() / gradient.groups()),
    };
    let sums = Sums {
        da: over_runs(problem.da)?,
        coefficients: [of_coefficients(problem.db)?, of_coefficients(problem.dc)?],
        dd: problem.dd.map(over_runs).transpose()?,
        dbias: problem.ddelta_bias.map(over_runs).transpose()?,
    };
    let longest = sequences.iter().map(|sequence| sequence.pieces.len()).max().unwrap_or(0);
    let recorded = if problem.checkpoints.is_some() { 0 } else { longest };
    let memory = || {
        let gradients = (0..tasks.most_strips()).map(|_| StripGradients::new(inputs));
        let history =
            Buffer::zeros(&[recorded, tasks.most_strips(), inputs.dstate, inputs.parts, LANES])?;
        Ok((
            Workspace::new(inputs, tasks)?,
            gradients.collect::<Result<Vec<_>>>()?,
            Adjoint::new(inputs)?,
            history,
        ))
    };
    threads::for_each_with(threads, 2 * work(inputs), tasks.iter(), memory, |memory, task| {
        let (Workspace { strips, shared, steps }, gradients, adjoint, history) = memory;
        let strips = Strip::assign(strips, inputs, &task);
        gradients.iter_mut().for_each(StripGradients::clear);
        let (sums, task) = (&sums, &task);
        let mut worker =
            Worker { problem, sums, task, strips, gradients, shared, steps, adjoint, history };
        sequences[task.sequences.clone()]
            .iter()
            .for_each(|sequence| worker.differentiate(sequence));
        worker.write_totals();
    })?;
    let Sums { da, coefficients, dd, dbias } = sums;
    for partials in coefficients.into_iter().chain([da]).chain(dd).chain(dbias) {
        // SAFETY: the targets are outputs, and the tasks have finished.
        unsafe { partials.finish(threads) };
    }
    Ok(())
}

/// A task, and the memory of the thread that runs it.
struct Worker<'a> {
    problem: &'a Backward,
    sums: &'a Sums,
    task: &'a Task,
    strips: &'a mut [Strip],
    gradients: &'a mut [StripGradients],
    shared: &'a mut Shared,
    steps: &'a mut Steps,
    adjoint: &'a mut Adjoint,
    /// Without checkpoints, the state of each strip before each piece of a sequence.
    history: &'a mut [f32],
}

impl Worker<'_> {
    fn differentiate(&mut self, sequence: &Sequence) {
        let problem = self.problem;
        if problem.checkpoints.is_none() {
            self.record(sequence);
        }
        for (strip, gradients) in self.strips.iter().zip(&mut *self.gradients) {
            strip
                .channels
                .read_state(state_in(problem.dend_states, sequence.end), &mut gradients.dstate);
        }
        for (index, piece) in sequence.pieces.iter().enumerate().rev() {
            if piece.padding {
                self.skip(piece);
            } else {
                self.enter(sequence, index);
                self.go_back_through(piece, sequence.pieces[..index].last());
            }
            self.write_varying(piece);
            if piece.restarts {
                self.gradients.iter_mut().for_each(|gradients| gradients.dstate.fill(0.0));
            }
        }
        if let Some(dstart) = state_in(problem.dstart_states, sequence.start) {
            for (strip, gradients) in self.strips.iter().zip(&*self.gradients) {
                // SAFETY: `dstart` is an output, and only this task has these channels of it.
                unsafe { strip.channels.write_state(&dstart, &gradients.dstate) };
            }
        }
    }

    /// Fills the history.
    fn record(&mut self, sequence: &Sequence) {
        let (inputs, count) = (&self.problem.inputs, self.strips.len());
        for (index, pair) in sequence.pieces.windows(2).enumerate() {
            if pair[1].restarts {
                continue;
            }
            self.enter(sequence, index);
            self.shared.read(inputs, self.task, &pair[0]);
            for (place, strip) in ((index + 1) * count..).zip(&mut *self.strips) {
                self.steps.read(inputs, strip, &pair[0]);
                self.steps.scan(inputs, strip, self.shared);
                let len = strip.state.len();
                self.history[place * len..][..len].copy_from_slice(&strip.state);
            }
        }
    }

    /// Gives the strips their states before piece `index`.
    fn enter(&mut self, sequence: &Sequence, index: usize) {
        let (problem, piece) = (self.problem, &sequence.pieces[index]);
        for (place, strip) in (index * self.strips.len()..).zip(&mut *self.strips) {
            let source = if piece.restarts {
                None
            } else if index == 0 {
                state_in(problem.start_states, sequence.start)
            } else if problem.checkpoints.is_some() {
                checkpoint(&problem.inputs, problem.checkpoints, piece)
            } else {
                let len = strip.state.len();
                strip.state.copy_from_slice(&self.history[place * len..][..len]);
                continue;
            };
            strip.channels.read_state(source, &mut strip.state);
        }
    }

    fn go_back_through(&mut self, piece: &Piece, earlier: Option<&Piece>) {
        let Self { problem, steps, adjoint, strips, .. } = self;
        let Inputs { u, delta, z, dstate, .. } = &problem.inputs;
        let outputs =
            [Some(&problem.du), Some(&problem.ddelta), problem.dz.as_ref(), problem.out.as_ref()];
        self.shared.read(&problem.inputs, self.task, piece);
        for (index, gradients) in self.gradients[..strips.len()].iter_mut().enumerate() {
            let tensors = [u, delta, &problem.dout].into_iter().chain(z);
            let tensors = tensors.chain(outputs.into_iter().flatten());
            steps.upcoming.set(tiles_after(strips, index, piece, earlier, tensors), 2 * dstate);
            let strip = &mut strips[index];
            steps.read(&problem.inputs, strip, piece);
            strip.channels.read_steps(&problem.dout, piece, &mut adjoint.dout);
            adjoint.run(&problem.inputs, steps, strip, gradients, self.shared);
            let results = [&adjoint.du, &adjoint.ddelta, &adjoint.dout, &steps.y];
            for (output, result) in outputs.into_iter().zip(results) {
                if let Some(output) = output {
                    // SAFETY: it is an output, and only this task has this piece of these channels.
                    unsafe { write_tile(&strip.channels.tile(output, piece), result, LANES) };
                }
            }
        }
    }

    fn skip(&self, piece: &Piece) {
        let Backward { du, ddelta, dz, out, .. } = self.problem;
        for output in [du, ddelta].into_iter().chain(dz).chain(out) {
            for strip in &*self.strips {
                // SAFETY: it is an output, and only this task has this piece of these channels.
                unsafe { zero_tile(&strip.channels.tile(output, piece)) };
            }
        }
    }

    fn write_varying(&mut self, piece: &Piece) {
        let inputs = &self.problem.inputs;
        for (which, partials) in self.sums.coefficients.iter().enumerate() {
            if let Coefficients::Varying(_) = [inputs.b, inputs.c][which] {
                let part = partials.part(self.task.block % partials.count());
                let sums = self.adjoint.take_varying(which, inputs.parts, piece.steps.len());
                let tile = group_tile(&part, inputs, self.task, piece);
                // SAFETY: only this task has this piece and group of this part.
                unsafe { write_parts(&tile, sums, STEPS) };
            }
        }
    }

    fn write_totals(&self) {
        let (inputs, sums, run) = (&self.problem.inputs, self.sums, self.task.run);
        for (strip, gradients) in self.strips.iter().zip(&*self.gradients) {
            // SAFETY: only this task has these channels of this run's parts.
            unsafe {
                strip.channels.write_state(&sums.da.part(run), &gradients.da);
                for (which, totals) in gradients.constants.iter().enumerate() {
                    if let Coefficients::Constant(_) = [inputs.b, inputs.c][which] {
                        strip.channels.write_state(&sums.coefficients[which].part(run), totals);
                    }
                }
                for (partials, totals) in
                    [(&sums.dd, &gradients.dskip), (&sums.dbias, &gradients.dbias)]
                {
                    if let Some(partials) = partials {
                        write_row(&strip.channels.of(&partials.part(run)), totals);
                    }
                }
            }
        }
    }
}
