//! A task is one key head of one row. It scores all its keys, then sums their values, a tile of
//! the cache at a time.

use half::{bf16, f16};

use super::Attention;
use crate::cpu::Buffer;
use crate::cpu::math::exp;
use crate::cpu::matmul::{Left, Onto, multiply};
use crate::cpu::simd::{LANES, SimdBase, load, padded, store, vectorized};
use crate::cpu::threads::for_each_with;
use crate::cpu::tiles::{read_tile, write_row, write_tile};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// Keys to a tile.
const TILE: usize = 32;

struct Workspace {
    /// (group, headdim): the queries, and later the results.
    heads: Buffer,
    /// (2, headdim): the new key and value.
    token: Buffer,
    /// (TILE, headdim), or its transpose.
    tile: Buffer,
    /// (tiles, group, TILE)
    scores: Buffer,
}

pub(super) fn attend(problem: &Attention, threads: usize) -> Result<()> {
    let &Attention { call, batch, capacity, kv_heads, group, headdim, .. } = problem;
    let positions: Vec<Option<usize>> = (0..batch)
        .map(|row| call.lengths_per_sample.map_or(call.position, |all| all.get_index(&[row])))
        .map(|position| usize::try_from(position).ok().filter(|&position| position < capacity))
        .collect();
    let keys = positions.iter().flatten().max().map_or(0, |position| position + 1);
    let (rows, pitch) = (group.next_multiple_of(4), padded(headdim));
    let workspace = || {
        Ok(Workspace {
            heads: Buffer::zeros(&[rows, pitch])?,
            token: Buffer::zeros(&[2, pitch])?,
            tile: Buffer::zeros(&[TILE, pitch])?,
            scores: Buffer::zeros(&[keys.div_ceil(TILE), rows, TILE])?,
        })
    };
    let tasks = batch * kv_heads;
    for_each_with(threads, tasks * keys * 2 * headdim, 0..tasks, workspace, |space, task| {
        let (row, kv_head) = (task / kv_heads, task % kv_heads);
        match positions[row] {
            Some(position) => {
                let cache =
                    call.kv_cache.select(0, row).select(2, kv_head).narrow(0, 0..position + 1);
                take_token(problem, space, row, kv_head, &cache);
                attend_cached(problem, space, &cache);
            }
            None => space.heads.fill(f32::NAN),
        }
        let out = call.out.select(0, row).narrow(0, kv_head * group..(kv_head + 1) * group);
        // SAFETY: `out` is an output, and these heads of this row are this task's alone.
        unsafe { write_tile(&out, &space.heads, pitch) };
    })
}

/// Reads the queries, and stores the key and value at the end of `cache` (keys, 2, headdim).
fn take_token(
    problem: &Attention,
    space: &mut Workspace,
    row: usize,
    kv_head: usize,
    cache: &Tensor,
) {
    let &Attention { call, kv_heads, group, headdim, pairs, ratio, .. } = problem;
    let (qkv, pitch) = (call.qkv.select(0, row), padded(headdim));
    read_tile(&qkv.narrow(0, kv_head * group..(kv_head + 1) * group), &mut space.heads, pitch);
    let kv = qkv.narrow(0, group * kv_heads..(group + 2) * kv_heads).unflatten(0, 2, kv_heads);
    read_tile(&kv.select(1, kv_head), &mut space.token, pitch);

    let position = cache.shape()[0] - 1;
    for pair in 0..pairs {
        let angle = position as f32 * ratio.powi(pair as i32) as f32;
        let [cos, sin] = [angle.cos(), angle.sin()].map(|value| rounded(qkv.dtype(), value));
        let (i, j) = if call.rotary_emb_interleaved {
            (2 * pair, 2 * pair + 1)
        } else {
            (pair, pair + pairs)
        };
        for x in space.heads.chunks_mut(pitch).take(group).chain([&mut *space.token]) {
            (x[i], x[j]) = (x[i] * cos - x[j] * sin, x[i] * sin + x[j] * cos);
        }
    }
    for (part, values) in space.token.chunks(pitch).enumerate() {
        // SAFETY: the cache is an output, and this head of this row is this task's alone.
        unsafe { write_row(&cache.select(0, position).select(0, part), values) };
    }
}

fn rounded(dtype: DType, value: f32) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::BF16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// Replaces the queries by their results over all of `cache` (keys, 2, headdim).
fn attend_cached(problem: &Attention, space: &mut Workspace, cache: &Tensor) {
    let &Attention { call, group, headdim, .. } = problem;
    let (keys, rows, pitch) = (cache.shape()[0], group.next_multiple_of(4), padded(headdim));
    let tiles = || (0..keys).step_by(TILE).map(|first| first..keys.min(first + TILE));
    let scores = &mut space.scores[..keys.div_ceil(TILE) * rows * TILE];

    space.heads.iter_mut().for_each(|query| *query *= call.softmax_scale as f32);
    for (range, scores) in tiles().zip(scores.chunks_mut(rows * TILE)) {
        let tile = cache.select(1, 0).narrow(0, range.clone());
        read_tile(&tile.transpose(0, 1), &mut space.tile, TILE);
        let queries = Left::rows(&space.heads, pitch);
        multiply(scores, Onto::Zero, queries, &space.tile, [group, headdim, TILE]);
        scores.chunks_mut(TILE).for_each(|row| row[range.len()..].fill(f32::NEG_INFINITY));
    }
    for head in 0..group {
        softmax(&mut scores[head * TILE..], rows * TILE);
    }
    space.heads.fill(0.0);
    for (range, weights) in tiles().zip(scores.chunks(rows * TILE)) {
        let shape = [group, range.len(), pitch];
        read_tile(&cache.select(1, 1).narrow(0, range), &mut space.tile, pitch);
        multiply(
            &mut space.heads,
            Onto::Scaled(1.0),
            Left::rows(weights, TILE),
            &space.tile,
            shape,
        );
    }
}

/// A softmax over the runs of `TILE` scores that start every `step`.
fn softmax(scores: &mut [f32], step: usize) {
    let len = scores.len();
    let starts = || (0..len).step_by(step).flat_map(|run| (run..run + TILE).step_by(LANES));
    vectorized!(simd => {
        let (mut peak, mut total) = (f32::NEG_INFINITY, 0.0);
        for at in starts() {
            peak = peak.max(load(simd, scores, at).reduce_max());
        }
        for at in starts() {
            let weights = exp(load(simd, scores, at) - peak);
            total += weights.reduce_sum();
            store(weights, scores, at);
        }
        for at in starts() {
            store(load(simd, scores, at) / total, scores, at);
        }
    });
}
