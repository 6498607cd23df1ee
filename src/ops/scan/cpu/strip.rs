//! One strip of channels through one piece, forward.

use std::ops::Range;

use super::number::Coefficients::Varying;
use super::number::{Coefficients, Number};
use super::schedule::Piece;
use super::{STEPS, Task};
use crate::cpu::prefetch::Upcoming;
use crate::cpu::simd::{LANES, Simd, SimdFloat, load, splat, store, vectorized};
use crate::cpu::tiles::{read_row, read_tile, write_tile};
use crate::cpu::{Buffer, math};
use crate::error::Result;
use crate::ops::scan::{self, Inputs};
use crate::tensor::Tensor;

/// A vector for each step of a piece.
pub fn step_buffer() -> Result<Buffer> {
    Buffer::zeros(&[STEPS, LANES])
}

/// A (dstate, parts, lanes) buffer.
pub fn state_buffer(inputs: &Inputs) -> Result<Buffer> {
    Buffer::zeros(&[inputs.dstate, inputs.parts, LANES])
}

/// Reads a (dstate, count, parts) view as (dstate, parts, pitch).
fn read_parts(view: &Tensor, to: &mut [f32], pitch: usize) {
    let parts = view.shape()[2];
    for part in (0..parts).filter(|_| !view.is_empty()) {
        read_tile(&view.select(2, part), &mut to[part * pitch..], parts * pitch);
    }
}

/// The reverse of [`read_parts`].
///
/// # Safety
/// The view must be writable, and no other thread may be using its elements.
pub unsafe fn write_parts(view: &Tensor, from: &[f32], pitch: usize) {
    let parts = view.shape()[2];
    for part in (0..parts).filter(|_| !view.is_empty()) {
        // SAFETY: the caller's promise.
        unsafe { write_tile(&view.select(2, part), &from[part * pitch..], parts * pitch) };
    }
}

/// The channels of a strip. The lanes past them read as zero, so they add nothing to a sum.
#[derive(Clone, Default)]
pub struct Channels(pub Range<usize>);

impl Channels {
    fn clear_spare_lanes(&self, buffer: &mut [f32]) {
        if self.0.len() < LANES {
            buffer.fill(0.0);
        }
    }

    /// These channels of a tensor whose first axis is `dim`.
    #[inline(always)]
    pub fn of(&self, tensor: &Tensor) -> Tensor {
        tensor.narrow(0, self.0.clone())
    }

    /// The (steps, channels) of `piece` in a (batch, dim, seqlen) tensor.
    #[inline(always)]
    pub fn tile(&self, tensor: &Tensor, piece: &Piece) -> Tensor {
        self.of(&tensor.select(0, piece.row)).narrow(1, piece.steps.clone()).transpose(0, 1)
    }

    pub fn read_steps(&self, tensor: &Tensor, piece: &Piece, to: &mut [f32]) {
        self.clear_spare_lanes(&mut to[..piece.steps.len() * LANES]);
        read_tile(&self.tile(tensor, piece), to, LANES);
    }

    /// Reads from a (dim, dstate, parts) tensor; without one, zeros.
    pub fn read_state(&self, tensor: Option<Tensor>, to: &mut [f32]) {
        let Some(tensor) = tensor else { return to.fill(0.0) };
        self.clear_spare_lanes(to);
        read_parts(&self.of(&tensor).transpose(0, 1), to, LANES);
    }

    /// # Safety
    /// The tensor must be writable, and no other thread may be using these channels of it.
    pub unsafe fn write_state(&self, tensor: &Tensor, from: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe { write_parts(&self.of(tensor).transpose(0, 1), from, LANES) }
    }
}

/// What a strip keeps from piece to piece.
pub struct Strip {
    pub channels: Channels,
    pub a: Buffer,
    /// The largest size of each channel's [`Number::growth`], if `A` is real.
    largest_rate: [f32; LANES],
    /// `B` and `C`, if constant.
    constants: [Buffer; 2],
    pub skip: [f32; LANES],
    bias: [f32; LANES],
    pub state: Buffer,
    pub step_sum: [f32; LANES],
}

impl Strip {
    pub fn new(inputs: &Inputs) -> Result<Self> {
        let constant = |coefficients| match coefficients {
            scan::Coefficients::Constant(_) => state_buffer(inputs),
            scan::Coefficients::Varying(_) => Ok(Buffer::default()),
        };
        Ok(Self {
            channels: Channels::default(),
            a: state_buffer(inputs)?,
            largest_rate: [0.0; LANES],
            constants: [constant(inputs.b)?, constant(inputs.c)?],
            skip: [0.0; LANES],
            bias: [0.0; LANES],
            state: state_buffer(inputs)?,
            step_sum: [0.0; LANES],
        })
    }

    /// Moves as many of `strips` as `task` needs to its channels.
    pub fn assign<'a>(strips: &'a mut [Self], inputs: &Inputs, task: &Task) -> &'a mut [Self] {
        for (strip, channels) in strips.iter_mut().zip(task.strips()) {
            strip.channels = Channels(channels);
            strip.channels.read_state(Some(inputs.a), &mut strip.a);
            vectorized!(simd => {
                let mut largest = splat(simd, 0.0);
                for at in (0..strip.a.len()).step_by(LANES) {
                    let rate = Number::<_, 1>::load(simd, &strip.a, at).rate();
                    largest = math::larger_size(largest, rate.growth());
                }
                store(largest, &mut strip.largest_rate, 0);
            });
            for (from, to) in [inputs.b, inputs.c].into_iter().zip(&mut strip.constants) {
                if let scan::Coefficients::Constant(from) = from {
                    strip.channels.read_state(Some(from), to);
                }
            }
            for (from, to) in [(inputs.d, &mut strip.skip), (inputs.delta_bias, &mut strip.bias)] {
                to.fill(0.0);
                from.inspect(|from| read_row(&strip.channels.of(from), to));
            }
        }
        &mut strips[..task.strips().count()]
    }
}

/// The tiles of `tensors` whose turn comes after strip `index` of `piece`.
pub fn tiles_after<'a>(
    strips: &'a [Strip],
    index: usize,
    piece: &'a Piece,
    next: Option<&'a Piece>,
    tensors: impl Iterator<Item = &'a Tensor>,
) -> impl Iterator<Item = Tensor> {
    let turn = strips.get(index + 1).map(|strip| (strip, piece)).or(strips.first().zip(next));
    let turn = turn.filter(|(_, piece)| !piece.padding);
    tensors.map_while(move |tensor| turn.map(|(strip, piece)| strip.channels.tile(tensor, piece)))
}

/// The (dstate, steps, parts) of a task's group in a varying `B` or `C`, or its gradient.
pub fn group_tile(tensor: &Tensor, inputs: &Inputs, task: &Task, piece: &Piece) -> Tensor {
    let group = task.channels.start / (inputs.dim / tensor.shape()[1]);
    tensor.select(0, piece.row).select(0, group).narrow(1, piece.steps.clone())
}

/// `B` and `C` of the current piece, where they vary.
pub struct Shared([Buffer; 2]);

impl Shared {
    pub fn new(inputs: &Inputs) -> Result<Self> {
        let buffer = || Buffer::zeros(&[inputs.dstate, inputs.parts, STEPS]);
        Ok(Self([buffer()?, buffer()?]))
    }

    pub fn read(&mut self, inputs: &Inputs, task: &Task, piece: &Piece) {
        for (from, to) in [inputs.b, inputs.c].into_iter().zip(&mut self.0) {
            if let scan::Coefficients::Varying(from) = from {
                read_parts(&group_tile(&from, inputs, task, piece), to, STEPS);
            }
        }
    }
}

impl Strip {
    /// `B` and `C`, and the state beside them.
    pub fn coefficients<'a>(
        &'a mut self,
        shared: &'a Shared,
    ) -> ([Coefficients<'a>; 2], &'a [f32], &'a mut [f32]) {
        let pick = |i: usize| match &*self.constants[i] {
            [] => Coefficients::Varying(&shared.0[i]),
            constants => Coefficients::Constant(constants),
        };
        ([pick(0), pick(1)], &self.a, &mut self.state)
    }
}

/// One strip's inputs over one piece.
pub struct Steps {
    pub len: usize,
    pub u: Buffer,
    pub delta: Buffer,
    /// The [`math::tail`] of `delta`, if it has a softplus.
    pub tails: Buffer,
    pub z: Buffer,
    /// `delta` with its bias and softplus, and that times `u`.
    pub steps: Buffer,
    pub x: Buffer,
    /// Whether the exponent of every decay is [moderate](math::is_moderate).
    pub is_moderate: bool,
    /// The decays of two elements of the state.
    decays: Buffer,
    /// The output, before the gate until [`Self::gate`].
    pub y: Buffer,
    /// Advances once for each element of the state.
    pub upcoming: Upcoming,
}

impl Steps {
    pub fn new() -> Result<Self> {
        Ok(Self {
            len: 0,
            u: step_buffer()?,
            delta: step_buffer()?,
            tails: step_buffer()?,
            z: step_buffer()?,
            steps: step_buffer()?,
            x: step_buffer()?,
            is_moderate: false,
            decays: Buffer::zeros(&[2, STEPS, LANES])?,
            y: step_buffer()?,
            upcoming: Upcoming::default(),
        })
    }

    /// Reads the inputs, and starts `y` as `D * u`. `delta` is left with its bias added.
    pub fn read(&mut self, inputs: &Inputs, strip: &mut Strip, piece: &Piece) {
        self.len = piece.steps.len();
        strip.channels.read_steps(&inputs.u, piece, &mut self.u);
        strip.channels.read_steps(&inputs.delta, piece, &mut self.delta);
        if let Some(z) = &inputs.z {
            strip.channels.read_steps(z, piece, &mut self.z);
        }
        let floats = self.len * LANES;
        let (u, delta, tails) =
            (&self.u[..floats], &mut self.delta[..floats], &mut self.tails[..floats]);
        let (steps, x, y) =
            (&mut self.steps[..floats], &mut self.x[..floats], &mut self.y[..floats]);
        vectorized!(simd => {
            let (skip, bias) = (load(simd, &strip.skip, 0), load(simd, &strip.bias, 0));
            // In one loop, the softplus would be a chain too long for the processor to overlap.
            for at in (0..floats).step_by(LANES) {
                let biased = load(simd, delta, at) + bias;
                store(biased, delta, at);
                if inputs.delta_softplus {
                    store(math::tail(biased), tails, at);
                }
            }
            let (mut sum, mut largest) = (splat(simd, 0.0), splat(simd, 0.0));
            for at in (0..floats).step_by(LANES) {
                let (input, mut step) = (load(simd, u, at), load(simd, delta, at));
                if inputs.delta_softplus {
                    step = math::softplus_given(step, load(simd, tails, at));
                }
                (sum, largest) = (sum + step, math::larger_size(largest, step));
                store(step, steps, at);
                store(step * input, x, at);
                store(skip * input, y, at);
            }
            store(load(simd, &strip.step_sum, 0) + sum, &mut strip.step_sum, 0);
            self.is_moderate = math::is_moderate(load(simd, &strip.largest_rate, 0) * largest);
        });
    }

    /// Takes the strip's state through the piece, and adds its outputs to `y`.
    pub fn scan(&mut self, inputs: &Inputs, strip: &mut Strip, shared: &Shared) {
        let (coefficients, a, state) = strip.coefficients(shared);
        match (inputs.parts, coefficients) {
            // The usual case has its own copies of the loop, which ask at no step what B and C are.
            (1, [Varying(b), Varying(c)]) if self.is_moderate => vectorized!(simd => {
                let pairs = inputs.dstate / 2;
                for pair in 0..pairs {
                    self.recur_apart::<_, 2>(simd, 2 * pair, a, [b, c], state);
                }
                for last in 2 * pairs..inputs.dstate {
                    self.recur_apart::<_, 1>(simd, last, a, [b, c], state);
                }
            }),
            (1, [Varying(b), Varying(c)]) => vectorized!(simd => {
                self.recur::<_, 1>(simd, a, [Varying(b), Varying(c)], state)
            }),
            (1, _) => vectorized!(simd => self.recur::<_, 1>(simd, a, coefficients, state)),
            _ => vectorized!(simd => self.recur::<_, 2>(simd, a, coefficients, state)),
        }
    }

    #[inline(always)]
    fn recur<S: Simd, const PARTS: usize>(
        &mut self,
        simd: S,
        a: &[f32],
        [b, c]: [Coefficients; 2],
        states: &mut [f32],
    ) {
        let whole = STEPS * LANES;
        let (steps, x, y) = (&self.steps[..whole], &self.x[..whole], &mut self.y[..whole]);
        for (n, slot) in states.chunks_exact_mut(Number::<S, PARTS>::LEN).enumerate() {
            let rate = Number::<S, PARTS>::load(simd, a, n * slot.len()).rate();
            let (b, c) = (b.of::<PARTS>(n), c.of::<PARTS>(n));
            let mut state = Number::load(simd, slot, 0);
            self.upcoming.advance();
            for t in 0..self.len.min(STEPS) {
                let at = t * LANES;
                let added = b.at(simd, t).scaled(load(simd, x, at));
                state = rate.decay::<false>(load(simd, steps, at)).times_onto(state, added);
                let query = c.at(simd, t).conj().doubled_if_complex();
                store(state.dot_onto(query, load(simd, y, at)), y, at);
            }
            state.store(slot, 0);
        }
    }

    /// [`Self::recur`] for `COUNT` real elements from `first` on, with moderate decays.
    ///
    /// It finds the decays beforehand: with narrow vectors, a whole step is a longer chain of
    /// instructions than the processor overlaps.
    #[inline(always)]
    fn recur_apart<S: Simd, const COUNT: usize>(
        &mut self,
        simd: S,
        first: usize,
        a: &[f32],
        [b, c]: [&[f32]; 2],
        states: &mut [f32],
    ) {
        let (whole, len) = (STEPS * LANES, self.len.min(STEPS));
        let (steps, x, y) = (&self.steps[..whole], &self.x[..whole], &mut self.y[..whole]);
        let decays = &mut self.decays[..COUNT * whole];
        for (n, decays) in (first..).zip(decays.chunks_exact_mut(whole)) {
            self.upcoming.advance();
            let rate = Number::<S, 1>::load(simd, a, n * LANES).rate();
            for t in 0..len {
                rate.decay::<true>(load(simd, steps, t * LANES)).store(decays, t * LANES);
            }
        }
        let mut state = [splat(simd, 0.0); COUNT];
        for (n, state) in (first..).zip(&mut state) {
            *state = load(simd, states, n * LANES);
        }
        let [b, c] = [b, c].map(|values| &values[first * STEPS..][..COUNT * STEPS]);
        for t in 0..len {
            let (input, mut output) = (load(simd, x, t * LANES), load(simd, y, t * LANES));
            for (i, state) in state.iter_mut().enumerate() {
                let at = i * STEPS + t;
                *state = load(simd, decays, at * LANES).mul_add(*state, input * b[at]);
                output = state.mul_add(c[at], output);
            }
            store(output, y, t * LANES);
        }
        for (i, state) in state.into_iter().enumerate() {
            store(state, states, (first + i) * LANES);
        }
    }

    /// `y *= silu(z)`.
    pub fn gate(&mut self) {
        math::gate(&mut self.y[..self.len * LANES], &self.z);
    }
}
