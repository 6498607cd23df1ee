//! One chunk of one head, forward.
//!
//! With `t` and `s` tokens of the chunk, and `S` the (dstate, headdim) state that enters it:
//!
//! ```text
//! decays[t, s]  = exp(sum of step * A over s + 1 ..= t), or 0 if s > t
//! from_start[t] = exp(sum of step * A over 0 ..= t)
//! y  = from_start * (C S) + (C Bᵀ * decays * step[s]) x
//! S' = from_start[last] * S + Bᵀ (decays[last, s] * step[s] * x)
//! ```
//!
//! Rows are padded to whole vectors. Buffers keep stale values past the chunk's last token, which
//! no product sums over.

use std::ops::Range;

use super::Task;
use super::schedule::{CHUNK, Chunk, Origin};
use crate::cpu::matmul::{Left, Onto, multiply, multiply_fetching};
use crate::cpu::prefetch::Upcoming;
use crate::cpu::simd::{
    LANES, Select, Simd, SimdBase, SimdFloat, Vector, load, padded, splat, store, vectorized,
};
use crate::cpu::tiles::{read_row, read_tile, transpose_floats};
use crate::cpu::{Buffer, math};
use crate::error::Result;
use crate::ops::ssd::Inputs;
use crate::tensor::Tensor;

/// Decays below `e` to this power count as 0, as subnormal floats are slow on some processors.
const LEAST_EXPONENT: f32 = -70.0;

/// One float for each token of a chunk.
pub type PerToken = [f32; CHUNK];

/// The (tokens, features) of one head or group in a (batch, seqlen, heads, features) tensor.
pub fn tile(tensor: &Tensor, row: usize, tokens: &Range<usize>, head: usize) -> Tensor {
    tensor.select(2, head).select(0, row).narrow(0, tokens.clone())
}

/// One head's state in a (count, nheads, headdim, dstate) tensor, as (dstate, headdim).
pub fn state_tile(states: &Tensor, index: usize, head: usize) -> Tensor {
    states.select(1, head).select(0, index).transpose(0, 1)
}

/// The inputs of a chunk and what is derived from them.
pub struct Operands<'a> {
    pub inputs: &'a Inputs,
    /// The pitch of rows of `headdim`, of `dstate`, and of the chunk's tokens.
    pub width: usize,
    pub depth: usize,
    pub span: usize,
    pub len: usize,
    /// Whether the entering state is known to be zero.
    pub fresh: bool,
    pub row: usize,
    pub tokens: Range<usize>,

    pub b: Buffer,
    pub b_transposed: Buffer,
    pub c: Buffer,
    /// `C Bᵀ`.
    pub scores: Buffer,

    pub a: f32,
    pub steps: PerToken,
    /// The derivative of each step by its `dt`.
    pub slopes: PerToken,
    pub from_start: PerToken,
    pub decays: Buffer,
    pub x: Buffer,
    pub skip: Buffer,
    pub z: Buffer,
    pub y: Buffer,
    /// Scratch, of (tokens, tokens) and of (tokens, headdim).
    pub mixing: Buffer,
    pub weighted: Buffer,
    /// Fetched during the products that involve a state or its gradient.
    pub upcoming: Upcoming,
}

impl<'a> Operands<'a> {
    pub fn new(inputs: &'a Inputs) -> Result<Self> {
        let (width, depth) = (padded(inputs.headdim.max(1)), padded(inputs.dstate.max(1)));
        let per_token = |floats| Buffer::zeros(&[CHUNK, floats]);
        Ok(Self {
            inputs,
            width,
            depth,
            span: 0,
            len: 0,
            fresh: false,
            row: 0,
            tokens: 0..0,
            b: per_token(depth)?,
            b_transposed: per_token(depth)?,
            c: per_token(depth)?,
            scores: per_token(CHUNK)?,
            a: 0.0,
            steps: [0.0; CHUNK],
            slopes: [0.0; CHUNK],
            from_start: [0.0; CHUNK],
            decays: per_token(CHUNK)?,
            x: per_token(width)?,
            skip: Buffer::zeros(&[width])?,
            z: per_token(width)?,
            y: per_token(width)?,
            mixing: per_token(CHUNK)?,
            weighted: per_token(width)?,
            upcoming: Upcoming::default(),
        })
    }

    /// Floats in one head's state.
    pub fn state_len(&self) -> usize {
        self.depth * self.width
    }

    /// This chunk of `head` in a (batch, seqlen, heads, features) tensor.
    pub fn tile(&self, tensor: &Tensor, head: usize) -> Tensor {
        tile(tensor, self.row, &self.tokens, head)
    }

    /// Has tiles of the row's `next` chunk fetched within `turns`: `head` of each of `of_heads`,
    /// and with a task's first head, its group of each of `of_groups`.
    pub fn expect(
        &mut self,
        next: Option<&Chunk>,
        (task, head): (&Task, usize),
        of_heads: &[Option<Tensor>],
        of_groups: &[Tensor],
        turns: usize,
    ) {
        let of_heads = of_heads.iter().flatten().map(|each| (each, head));
        let of_groups = of_groups.iter().filter(|_| head == task.heads.start);
        let next = next.filter(|next| !next.padding);
        let tiles = of_heads
            .chain(of_groups.map(|each| (each, task.group)))
            .filter_map(|(each, index)| Some(tile(each, self.row, &next?.tokens, index)));
        self.upcoming.set(tiles, turns);
    }

    /// Makes `state` the one that enters `chunk`.
    pub fn enter(&self, chunk: &Chunk, head: usize, state: &mut [f32]) {
        if chunk.origin != Origin::Carried {
            state.fill(0.0);
        }
        if let (Origin::Given(index), Some(states)) = (chunk.origin, self.inputs.given_states()) {
            read_tile(&state_tile(&states, index, head), state, self.width);
        }
    }

    /// Moves to a chunk that is not padding, and reads `B`.
    pub fn read_b(&mut self, row: usize, chunk: &Chunk, group: usize) {
        (self.row, self.tokens, self.len) = (row, chunk.tokens.clone(), chunk.tokens.len());
        (self.span, self.fresh) = (padded(self.len), chunk.origin == Origin::Zero);
        read_tile(&self.tile(&self.inputs.b, group), &mut self.b, self.depth);
        let whole = [self.span, self.depth];
        transpose_floats(&self.b, self.depth, whole, &mut self.b_transposed, self.span);
    }

    pub fn read_c(&mut self, group: usize) {
        read_tile(&self.tile(&self.inputs.c, group), &mut self.c, self.depth);
        let (c, shape) =
            (Left::rows(&self.c, self.depth), [self.len, self.inputs.dstate, self.span]);
        multiply(&mut self.scores, Onto::Zero, c, &self.b_transposed, shape);
    }

    /// Reads what [`Self::advance`] needs of one head.
    pub fn read_head(&mut self, head: usize) {
        let inputs = self.inputs;
        read_tile(&self.tile(&inputs.x, head), &mut self.x, self.width);
        let dt = inputs.dt.select(2, head).select(0, self.row).narrow(0, self.tokens.clone());
        read_row(&dt, &mut self.steps);
        self.a = inputs.a.get(&[head]);
        let bias = inputs.dt_bias.map_or(0.0, |bias| bias.get(&[head]));
        vectorized!(simd => self.take_steps(simd, bias));
        vectorized!(simd => self.take_decays(simd));
    }

    /// Reads `D` and `z`.
    pub fn read_gate(&mut self, head: usize) {
        if let Some(skip) = self.inputs.d {
            read_row(&skip.select(0, head), &mut self.skip);
        }
        if let Some(z) = &self.inputs.z {
            read_tile(&self.tile(z, head), &mut self.z, self.width);
        }
    }

    #[inline(always)]
    fn take_steps<S: Simd>(&mut self, simd: S, bias: f32) {
        let &Inputs { dt_softplus, dt_min, dt_max, .. } = self.inputs;
        for at in (0..self.span).step_by(LANES) {
            let mut step = load(simd, &self.steps, at) + bias;
            let mut slope = splat(simd, 1.0);
            if dt_softplus {
                let tail = math::tail(step);
                (step, slope) = (math::softplus_given(step, tail), math::sigmoid_given(step, tail));
            }
            let clamped = step.simd_lt(dt_min) | step.simd_gt(dt_max);
            store(math::clamp(step, dt_min, dt_max), &mut self.steps, at);
            store(clamped.select(splat(simd, 0.0), slope), &mut self.slopes, at);
        }
    }

    /// Each exponent is a sum of its own: a difference of running sums would cancel.
    #[inline(always)]
    fn take_decays<S: Simd>(&mut self, simd: S) {
        let mut sum = 0.0;
        for (total, step) in self.from_start.iter_mut().zip(&self.steps[..self.len]) {
            sum += step * self.a;
            *total = sum;
        }
        let zero = splat(simd, 0.0);
        for at in (0..self.span).step_by(LANES) {
            store(decay(load(simd, &self.from_start, at)), &mut self.from_start, at);
            let (sources, mut exponents) = (positions(simd, at), zero);
            for t in 0..self.len {
                let mut decays = zero;
                if t >= at {
                    let earlier = sources.simd_lt(t as f32);
                    exponents = earlier.select(exponents + self.steps[t] * self.a, zero);
                    decays = sources.simd_le(t as f32).select(decay(exponents), zero);
                }
                store(decays, &mut self.decays, t * self.span + at);
            }
        }
    }

    /// How much of each token's `step * x` is left at the end of the chunk.
    pub fn to_end(&self) -> &[f32] {
        &self.decays[(self.len - 1) * self.span..][..self.span]
    }

    /// Sets `mixing[t, s]` to the weight of `x[s]` in `y[t]`.
    pub fn mix(&mut self) {
        vectorized!(simd => {
            for at in (0..self.span).step_by(LANES) {
                let steps = load(simd, &self.steps, at);
                for at in (at..self.len * self.span).step_by(self.span) {
                    let weight = load(simd, &self.scores, at) * load(simd, &self.decays, at);
                    store(weight * steps, &mut self.mixing, at);
                }
            }
        });
    }

    /// Sets `y` to the output without the skip and the gate. Needs [`Self::mix`].
    pub fn attend(&mut self, state: &[f32]) {
        let Self { len, width, .. } = *self;
        let mut onto = Onto::Zero;
        if !self.fresh {
            let c = Left::rows(&self.c, self.depth);
            multiply(&mut self.y, Onto::Zero, c, state, [len, self.inputs.dstate, width]);
            onto = Onto::RowsScaled(&self.from_start);
        }
        multiply(
            &mut self.y,
            onto,
            Left::rows(&self.mixing, self.span),
            &self.x,
            [len, len, width],
        );
    }

    /// How much of each token's `x` is in the state at the end of the chunk.
    pub fn weights(&self) -> PerToken {
        let to_end = self.to_end();
        std::array::from_fn(|s| if s < self.len { to_end[s] * self.steps[s] } else { 0.0 })
    }

    /// Turns the state that enters the chunk into the one that leaves it.
    pub fn advance(&mut self, state: &mut [f32]) {
        let weights = self.weights();
        scale_rows(&mut self.weighted, &self.x, self.width, &weights[..self.len]);
        let (onto, b) = (Onto::Scaled(self.from_start[self.len - 1]), &self.b_transposed);
        let shape = [self.inputs.dstate, self.len, self.width];
        let b = Left::rows(b, self.span);
        multiply_fetching(state, onto, b, &self.weighted, shape, &mut self.upcoming);
    }
}

/// `first`, `first + 1` and so on.
#[inline(always)]
pub fn positions<S: Simd>(simd: S, first: usize) -> Vector<S> {
    const LANE: [f32; LANES] =
        [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    Vector::load_array(simd, LANE) + first as f32
}

#[inline(always)]
fn decay<S: Simd>(exponent: Vector<S>) -> Vector<S> {
    let zero = splat(exponent.simd, 0.0);
    let negligible = exponent.simd_lt(LEAST_EXPONENT);
    negligible.select(zero, math::exp(negligible.select(zero, exponent)))
}

/// `to[t] = from[t] * factors[t]`, for rows of `pitch` floats.
pub fn scale_rows(to: &mut [f32], from: &[f32], pitch: usize, factors: &[f32]) {
    vectorized!(simd => {
        for (t, &factor) in factors.iter().enumerate() {
            for at in (t * pitch..(t + 1) * pitch).step_by(LANES) {
                store(load(simd, from, at) * factor, to, at);
            }
        }
    });
}

/// The skip and the gate.
impl Operands<'_> {
    /// `y[t] += D * x[t]`.
    pub fn add_skip(&mut self) {
        if self.inputs.d.is_some() {
            add_scaled_columns(&mut self.y, &self.x[..self.len * self.width], &self.skip);
        }
    }

    /// `y *= silu(z)`.
    pub fn gate(&mut self) {
        if self.inputs.z.is_some() {
            math::gate(&mut self.y[..self.len * self.width], &self.z);
        }
    }
}

/// `to[t] += from[t] * factors`, for rows as long as `factors`.
pub fn add_scaled_columns(to: &mut [f32], from: &[f32], factors: &[f32]) {
    vectorized!(simd => {
        for column in (0..factors.len()).step_by(LANES) {
            let factor = load(simd, factors, column);
            for at in (column..from.len()).step_by(factors.len()) {
                store(load(simd, from, at).mul_add(factor, load(simd, to, at)), to, at);
            }
        }
    });
}
