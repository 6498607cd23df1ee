//! Gradients. Each task sums those of its filters over a fixed group of tiles, so the order of
//! the sums does not depend on the number of threads.

use std::ops::Range;

use super::runs::{Run, common, group_of, runs, spans, tile_of};
use super::taps::Taps;
use super::{Tile, pieces};
use crate::cpu::Buffer;
use crate::cpu::threads::for_each_with;
use crate::cpu::tiles::{read_tile, write_row, write_tile, zero_tile};
use crate::error::Result;
use crate::ops::conv::Backward;

/// Tasks to aim for: enough to keep a large processor busy.
const TASKS: usize = 256;
const LEAST_TILES_PER_TASK: usize = 4;

struct Workspace<'a> {
    problem: &'a Backward,
    pitch: usize,
    taps: Taps,
    x: Buffer,
    gradients: Buffer,
    dx: Buffer,
}

impl<'a> Workspace<'a> {
    fn new(problem: &'a Backward, Tile { tokens, pitch }: Tile) -> Result<Self> {
        let history = problem.filter.history();
        let tile = |extra| Buffer::zeros(&[tokens.max(history) + extra, pitch]);
        let taps = Taps::new(problem.filter, pitch)?;
        let (x, gradients, dx) = (tile(2 * history)?, tile(history)?, tile(history)?);
        Ok(Self { problem, pitch, taps, x, gradients, dx })
    }

    /// Fills `dx` for the inputs at `times`, which are negative in the initial state.
    fn differentiate(&mut self, run: &Run, channels: &Range<usize>, times: Range<isize>) {
        let (problem, pitch) = (self.problem, self.pitch);
        let history = problem.filter.history() as isize;
        let outputs = times.start..times.end + history;
        let (real, skipped) = common(&outputs, 0..run.len());
        run.read(&problem.dout, channels, outputs, &mut self.gradients, pitch);
        let window = real.start as isize - history..real.end as isize;
        run.read_inputs(&problem.stream, channels, window, &mut self.x, pitch);
        let gradients = &mut self.gradients[skipped * pitch..][..real.len() * pitch];
        self.taps.undo_activation(&self.x, gradients, &mut self.dx);

        let dx = &mut self.dx[..times.len() * pitch];
        dx.fill(0.0);
        if let Some((dtails, slot)) = problem.dtails.zip(run.closes) {
            let kept = run.len() - dtails.shape()[2] as isize..run.len();
            let (columns, skipped) = common(&times, kept);
            read_tile(
                &tile_of(&dtails, slot, channels, columns),
                &mut dx[skipped * pitch..],
                pitch,
            );
        }
        self.taps.add_input_gradients(&self.gradients, dx);
    }

    fn tile(&mut self, run: &Run, channels: &Range<usize>, times: Range<usize>, sums: &mut [f32]) {
        let view = run.view(&self.problem.dx, channels, times.clone());
        if run.padding {
            // SAFETY: `dx` is writable, and each tile of it belongs to one task.
            return unsafe { zero_tile(&view) };
        }
        self.differentiate(run, channels, times.start as isize..times.end as isize);
        let gradients = &self.gradients[..times.len() * self.pitch];
        self.taps.add_filter_gradients(&self.x, gradients, sums);
        // SAFETY: as above.
        unsafe { write_tile(&view, &self.dx, self.pitch) };
    }
}

pub fn backward(problem: &Backward, threads: usize) -> Result<()> {
    let tile = Tile::backward(&problem.stream.tokens);
    let (dim, pitch, width) = (problem.stream.tokens.dim, tile.pitch, problem.filter.width);
    let runs = runs(&problem.stream);
    let spans = spans(&runs, tile.tokens);
    let blocks = dim.div_ceil(pitch);
    let per_task = (spans.len() * blocks).div_ceil(TASKS).max(LEAST_TILES_PER_TASK);
    let groups = spans.len().div_ceil(per_task).max(1);
    let size = (width + 1) * pitch;
    let mut partials = Buffer::zeros(&[blocks, groups, size])?;

    let workspace = || Workspace::new(problem, tile);
    let work = problem.dx.shape().iter().product();
    let tasks = partials.chunks_exact_mut(size).enumerate();
    for_each_with(threads, work, tasks, workspace, |workspace, (task, sums)| {
        let (block, group) = (task / groups, task % groups);
        let channels = block * pitch..dim.min((block + 1) * pitch);
        workspace.taps.load(&channels);
        for ((run, times), next) in group_of(&spans, group, per_task) {
            workspace.taps.expect(next, &[&problem.stream.tokens.x, &problem.dout]);
            workspace.tile(run, &channels, times.clone(), sums);
        }
    })?;
    for (channels, partials) in pieces(0..dim, pitch).zip(partials.chunks_mut(groups * size)) {
        write_filter_gradients(problem, channels, partials, pitch);
    }

    let Some(dinitial) = &problem.dinitial else { return Ok(()) };
    let work = dinitial.shape().iter().product();
    for_each_with(threads, work, pieces(0..dim, pitch), workspace, |workspace, channels| {
        workspace.taps.load(&channels);
        for run in &runs {
            let Some(slot) = run.opens else { continue };
            workspace.differentiate(run, &channels, 1 - width as isize..0);
            let view = tile_of(dinitial, slot, &channels, 0..width - 1);
            // SAFETY: `dinitial` is writable, and a task has its channels of it to itself.
            unsafe { write_tile(&view, &workspace.dx, pitch) };
        }
    })
}

fn write_filter_gradients(
    problem: &Backward,
    channels: Range<usize>,
    partials: &mut [f32],
    pitch: usize,
) {
    let width = problem.filter.width;
    let (total, rest) = partials.split_at_mut((width + 1) * pitch);
    for partial in rest.chunks_exact(total.len()) {
        total.iter_mut().zip(partial).for_each(|(total, part)| *total += part);
    }
    // SAFETY: both gradients are writable, and no task is running.
    unsafe {
        write_tile(&problem.dweight.narrow(0, channels.clone()).transpose(0, 1), total, pitch);
        if let Some(dbias) = problem.dbias {
            write_row(&dbias.narrow(0, channels), &total[width * pitch..]);
        }
    }
}
