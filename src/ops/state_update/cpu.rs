//! The CPU path. A task takes a tile of rows of one head through all tokens of one sequence.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::{Update, rounding};
use crate::cpu::math::{clamp, exp, exp2, silu, softplus};
use crate::cpu::simd::{
    LANES, Simd, SimdFloat, Vector, load, padded, splat, store, sum_each, vectorized,
};
use crate::cpu::tiles::{read_row, read_tile, write_row, write_tile};
use crate::cpu::{Buffer, threads};
use crate::error::Result;
use crate::tensor::Tensor;

/// The rows of a tile: with 128 states they fill the first-level cache.
const ROWS: usize = 64;

pub fn update(p: &Update, threads: usize) -> Result<()> {
    let tiles = p.headdim.div_ceil(ROWS);
    let work = p.tokens * p.nheads * p.headdim * p.dstate;
    let tasks = 0..p.sequences * p.nheads * tiles;
    let workspace = || Workspace::new(p);
    threads::for_each_with(threads, work, tasks, workspace, |workspace, task| {
        let first = task % tiles * ROWS;
        let (sequence, head) = (task / tiles / p.nheads, task / tiles % p.nheads);
        Tile { p, sequence, head, rows: first..p.headdim.min(first + ROWS) }.run(workspace);
    })
}

/// Matrices have rows of `pitch` floats, and `b` and `c` stay zero past dstate.
struct Workspace {
    pitch: usize,
    state: Buffer,
    rounded: Buffer,
    /// One value a row if `A` is tied, otherwise a matrix.
    a: Buffer,
    b: Buffer,
    c: Buffer,
}

impl Workspace {
    fn new(p: &Update) -> Result<Self> {
        let pitch = padded(p.dstate);
        Ok(Self {
            pitch,
            state: Buffer::zeros(&[ROWS, pitch])?,
            rounded: p.seed.map_or(Ok(Buffer::default()), |_| Buffer::zeros(&[ROWS, pitch]))?,
            a: Buffer::zeros(&[ROWS, if p.is_tied() { 1 } else { pitch }])?,
            b: Buffer::zeros(&[pitch])?,
            c: Buffer::zeros(&[pitch])?,
        })
    }
}

/// One value for each row of a tile.
type Column = [f32; ROWS];

struct Token {
    x: Column,
    dt: Column,
    dt_bias: Column,
    d: Column,
    z: Column,
}

struct Tile<'a> {
    p: &'a Update,
    sequence: usize,
    head: usize,
    rows: Range<usize>,
}

impl Tile<'_> {
    fn tokens(&self) -> Range<usize> {
        let Some(offsets) = self.p.cu_seqlens else { return self.sequence..self.sequence + 1 };
        let offset = |at| offsets.get_index(&[at]).clamp(0, self.p.tokens as i64) as usize;
        offset(self.sequence)..offset(self.sequence + 1)
    }

    /// This tile of the slot in `column` of `table`, unless that is padding or outside the pool.
    fn slot(&self, table: Option<Tensor>, column: usize) -> Option<Tensor> {
        let slot = match table {
            None => self.sequence,
            Some(table) if column < table.shape()[1] => {
                let slot = table.get_index(&[self.sequence, column]);
                usize::try_from(slot).ok().filter(|_| slot != self.p.null_slot)?
            }
            Some(_) => return None,
        };
        (slot < self.p.slots).then(|| self.cut(self.p.state.select(0, slot)))
    }

    /// This tile's rows of a tensor whose first axes are (nheads, headdim).
    fn cut(&self, tensor: Tensor) -> Tensor {
        tensor.select(0, self.head).narrow(0, self.rows.clone())
    }

    fn column(&self, tensor: Option<Tensor>) -> Column {
        let mut column = [0.0; ROWS];
        if let Some(view) = tensor.map(|tensor| self.cut(tensor)) {
            match view.strides() {
                [0] => column.fill(view.get(&[0])),
                _ => read_row(&view, &mut column),
            }
        }
        column
    }

    fn write_out(&self, token: usize, out: &Column) {
        // SAFETY: `out` is an output, and a tile of a token belongs to one task.
        unsafe { write_row(&self.cut(self.p.out.select(0, token)), out) }
    }

    fn run(&self, w: &mut Workspace) {
        let (p, tokens) = (self.p, self.tokens());
        let accepted = p.accepted.map_or(1, |counts| counts.get_index(&[self.sequence]).max(1));
        let Some(source) = self.slot(p.sources, accepted as usize - 1) else {
            return tokens.for_each(|token| self.write_out(token, &[0.0; ROWS]));
        };
        if p.dstate < w.pitch {
            // The last task may have left NaN in the padding.
            w.state.fill(0.0);
        }
        read_tile(&source, &mut w.state, w.pitch);
        if p.is_tied() {
            w.a.copy_from_slice(&self.column(Some(p.a.select(2, 0))));
        } else {
            read_tile(&self.cut(p.a), &mut w.a, w.pitch);
        }
        let (dt_bias, d) = (self.column(p.dt_bias), self.column(p.d));
        let group = self.head / (p.nheads / p.ngroups);
        for (nth, at) in tokens.clone().enumerate() {
            read_row(&p.b.select(0, at).select(0, group), &mut w.b);
            read_row(&p.c.select(0, at).select(0, group), &mut w.c);
            let column = |tensor: Option<Tensor>| self.column(tensor.map(|t| t.select(0, at)));
            let (x, dt, z) = (column(Some(p.x)), column(Some(p.dt)), column(p.z));
            let token = Token { x, dt, dt_bias, d, z };
            let out = vectorized!(simd => advance(simd, p, self.rows.len(), &token, w));
            self.write_out(at, &out);
            let destination = match p.accepted {
                Some(_) => self.slot(p.destinations, nth),
                None => self.slot(p.destinations, 0).filter(|_| at + 1 == tokens.end),
            };
            if let Some(destination) = destination {
                self.write_state(&destination, at, w);
            }
        }
    }

    fn write_state(&self, destination: &Tensor, token: usize, w: &mut Workspace) {
        let mut values = &w.state;
        if let Some(seed) = self.p.seed {
            let (seed, first) = (seed.get_index(&[0]) as u32, self.head * self.p.headdim);
            let pairs = w.state.chunks(w.pitch).zip(w.rounded.chunks_mut(w.pitch));
            for (row, (from, to)) in self.rows.clone().zip(pairs) {
                vectorized!(_simd => rounding::round_row(from, to, seed, token, first + row));
            }
            values = &w.rounded;
        }
        // SAFETY: the state is an output, and a tile of a slot belongs to one task. A caller who
        // names a slot twice gets a mixture of floats, inside the pool.
        unsafe { write_tile(destination, values, w.pitch) }
    }
}

#[inline(always)]
fn rate<S: Simd>(p: &Update, a: Vector<S>) -> Vector<S> {
    if p.a_is_log { -exp(a) } else { a }
}

/// Takes the first `rows` rows of the state past `token`, and returns their outputs.
#[inline(always)]
fn advance<S: Simd>(simd: S, p: &Update, rows: usize, token: &Token, w: &mut Workspace) -> Column {
    let (pitch, tied) = (w.pitch, p.is_tied());
    let (state, a, b, c) = (&mut *w.state, &*w.a, &*w.b, &*w.c);
    let mut out = [0.0; ROWS];
    for first in (0..rows).step_by(LANES) {
        let x = load(simd, &token.x, first);
        let raw = load(simd, &token.dt, first) + load(simd, &token.dt_bias, first);
        let step = clamp(if p.dt_softplus { softplus(raw) } else { raw }, p.dt_min, p.dt_max);
        let (input, mut shared) = (step * x, step * LOG2_E);
        if tied {
            shared = exp2(shared * rate(p, load(simd, a, first)));
        }
        let mut sums = [splat(simd, 0.0); LANES];
        for (lane, sum) in sums.iter_mut().enumerate().take(rows - first) {
            let (start, of_row) = ((first + lane) * pitch, splat(simd, shared[lane]));
            for at in (0..pitch).step_by(LANES) {
                let decay =
                    if tied { of_row } else { exp2(of_row * rate(p, load(simd, a, start + at))) };
                let h =
                    load(simd, state, start + at).mul_add(decay, load(simd, b, at) * input[lane]);
                store(h, state, start + at);
                *sum = h.mul_add(load(simd, c, at), *sum);
            }
        }
        let mut y = sum_each(sums);
        if p.d.is_some() {
            y = x.mul_add(load(simd, &token.d, first), y);
        }
        if p.z.is_some() {
            y *= silu(load(simd, &token.z, first));
        }
        store(y, &mut out, first);
    }
    out
}
