//! Outputs, then final states: those may replace the initial states that the outputs need.

use super::runs::{Run, group_of, runs, spans, tile_of};
use super::taps::Taps;
use super::{Tile, pieces};
use crate::cpu::Buffer;
use crate::cpu::threads::{for_each_apart, for_each_with};
use crate::cpu::tiles::{write_tile, zero_tile};
use crate::error::Result;
use crate::ops::conv::Forward;
use crate::ops::conv::inputs::{Filter, Stream};
use crate::tensor::Tensor;

/// Tiles along time in one task, which loads its filters once.
const TILES_PER_TASK: usize = 16;

pub fn forward(problem: &Forward, threads: usize) -> Result<()> {
    let runs = runs(&problem.stream);
    if let Some((filter, out)) = &problem.output {
        outputs(&problem.stream, &runs, filter, out, threads)?;
    }
    problem.tails.map_or(Ok(()), |tails| final_states(&problem.stream, &runs, &tails, threads))
}

fn outputs(
    stream: &Stream,
    runs: &[Run],
    filter: &Filter,
    out: &Tensor,
    threads: usize,
) -> Result<()> {
    let Tile { tokens, pitch } = Tile::forward(&stream.tokens);
    let (dim, history) = (stream.tokens.dim, filter.history());
    let spans = spans(runs, tokens);
    let (blocks, groups) = (dim.div_ceil(pitch), spans.len().div_ceil(TILES_PER_TASK));
    let workspace = || {
        let tile = |rows| Buffer::zeros(&[rows, pitch]);
        Ok((Taps::new(*filter, pitch)?, tile(history + tokens)?, tile(tokens)?))
    };
    let work = out.shape().iter().product();
    for_each_apart(threads, work, blocks * groups, workspace, |(taps, x, y), task| {
        let (group, block) = (task / blocks, task % blocks);
        let channels = block * pitch..dim.min((block + 1) * pitch);
        taps.load(&channels);
        for ((run, times), next) in group_of(&spans, group, TILES_PER_TASK) {
            let view = run.view(out, &channels, times.clone());
            if run.padding {
                // SAFETY: `out` is writable, and each tile of it belongs to one task.
                unsafe { zero_tile(&view) };
                continue;
            }
            let window = times.start as isize - history as isize..times.end as isize;
            run.read_inputs(stream, &channels, window, x, pitch);
            taps.expect(next, &[&stream.tokens.x, out]);
            taps.convolve(x, &mut y[..times.len() * pitch]);
            // SAFETY: as above.
            unsafe { write_tile(&view, y, pitch) };
        }
    })
}

fn final_states(stream: &Stream, runs: &[Run], tails: &Tensor, threads: usize) -> Result<()> {
    let pitch = Tile::forward(&stream.tokens).pitch;
    let (dim, columns) = (stream.tokens.dim, tails.shape()[2]);
    let work = stream.tokens.sequences * dim * columns;
    let workspace = || Buffer::zeros(&[columns, pitch]);
    for_each_with(threads, work, pieces(0..dim, pitch), workspace, |x, channels| {
        for run in runs {
            let Some(slot) = run.closes else { continue };
            run.read_inputs(stream, &channels, run.len() - columns as isize..run.len(), x, pitch);
            // SAFETY: `tails` is writable, and a task has its channels of every slot to itself.
            unsafe { write_tile(&tile_of(tails, slot, &channels, 0..columns), x, pitch) };
        }
    })
}
