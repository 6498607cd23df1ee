//! One strip of channels through one piece, backward.
//!
//! For each element of the state, one sweep recomputes its values and decays over the piece, and a
//! second carries its gradient back.

use super::STEPS;
use super::number::Coefficients::{self, Constant, Varying};
use super::number::Number;
use super::strip::{Shared, Steps, Strip, state_buffer, step_buffer};
use crate::cpu::simd::{LANES, Simd, SimdFloat, load, splat, store, sum_each, vectorized};
use crate::cpu::{Buffer, math};
use crate::error::Result;
use crate::ops::scan::Inputs;

/// The gradients that a strip keeps from piece to piece.
pub struct StripGradients {
    pub dstate: Buffer,
    pub da: Buffer,
    /// Those of `B` and `C`, if constant.
    pub constants: [Buffer; 2],
    pub dskip: [f32; LANES],
    pub dbias: [f32; LANES],
}

impl StripGradients {
    pub fn new(inputs: &Inputs) -> Result<Self> {
        let buffer = || state_buffer(inputs);
        let (dskip, dbias) = ([0.0; LANES], [0.0; LANES]);
        Ok(Self {
            dstate: buffer()?,
            da: buffer()?,
            constants: [buffer()?, buffer()?],
            dskip,
            dbias,
        })
    }

    pub fn clear(&mut self) {
        let [db, dc] = &mut self.constants;
        for sums in [&mut *self.da, db, dc, &mut self.dskip, &mut self.dbias] {
            sums.fill(0.0);
        }
    }
}

/// Where the gradient of `B` or `C` at element `n` is added, and the floats from step to step.
#[inline(always)]
fn sums_of<'a>(
    of: Coefficients,
    [constant, varying]: [&'a mut [f32]; 2],
    n: usize,
    number: usize,
) -> (&'a mut [f32], usize) {
    match of {
        Constant(_) => (&mut constant[n * number..][..number], 0),
        Varying(_) => (&mut varying[n * STEPS * number..][..STEPS * number], number),
    }
}

/// The gradients of one piece.
pub struct Adjoint {
    /// Those of a varying `B` and `C` as (dstate, steps, parts, lanes), summed over strips.
    varying: [Buffer; 2],
    /// One of them summed over the lanes too, as (dstate, parts, steps).
    summed: Buffer,
    /// `dout` on the way in, and `dz` on the way out.
    pub dout: Buffer,
    pub du: Buffer,
    pub ddelta: Buffer,
    dy: Buffer,
    /// For one element of the state: its value before each step, and the step's decay.
    before: Buffer,
    decays: Buffer,
}

impl Adjoint {
    pub fn new(inputs: &Inputs) -> Result<Self> {
        let numbers = |count| Buffer::zeros(&[count, STEPS, inputs.parts, LANES]);
        Ok(Self {
            varying: [numbers(inputs.dstate)?, numbers(inputs.dstate)?],
            summed: Buffer::zeros(&[inputs.dstate, inputs.parts, STEPS])?,
            dout: step_buffer()?,
            du: step_buffer()?,
            ddelta: step_buffer()?,
            dy: step_buffer()?,
            before: numbers(1)?,
            decays: numbers(1)?,
        })
    }

    /// Takes `dout` to the strip's gradients, given its state before the piece. `y` becomes the output.
    pub fn run(
        &mut self,
        inputs: &Inputs,
        steps: &mut Steps,
        strip: &mut Strip,
        gradients: &mut StripGradients,
        shared: &Shared,
    ) {
        let floats = steps.len * LANES;
        let (dout, dy, z) =
            (&mut self.dout[..floats], &mut self.dy[..floats], &mut steps.z[..floats]);
        if inputs.z.is_some() {
            // `z` becomes the gate, and `dout` what multiplies `y` in `dz`.
            vectorized!(simd => for at in (0..floats).step_by(LANES) {
                let (arriving, (gate, slope)) = (load(simd, dout, at), math::silu_with_slope(load(simd, z, at)));
                store(arriving * gate, dy, at);
                store(arriving * slope, dout, at);
                store(gate, z, at);
            });
        } else {
            dy.copy_from_slice(dout);
        }
        self.du[..floats].fill(0.0);
        self.ddelta[..floats].fill(0.0);
        let (coefficients, a, state) = strip.coefficients(shared);
        match (inputs.parts, coefficients) {
            // As in the forward pass, the usual case has its own copies of the loops.
            (1, [Varying(b), Varying(c)]) if steps.is_moderate => vectorized!(simd => {
                self.sweep::<_, 1, true>(simd, steps, ([Varying(b), Varying(c)], a, state), gradients)
            }),
            (1, [Varying(b), Varying(c)]) => vectorized!(simd => {
                self.sweep::<_, 1, false>(simd, steps, ([Varying(b), Varying(c)], a, state), gradients)
            }),
            (1, _) => vectorized!(simd => {
                self.sweep::<_, 1, false>(simd, steps, (coefficients, a, state), gradients)
            }),
            _ => vectorized!(simd => {
                self.sweep::<_, 2, false>(simd, steps, (coefficients, a, state), gradients)
            }),
        }
        vectorized!(simd => self.finish(simd, inputs, steps, strip, gradients));
    }

    /// Adds the gradient of `x` to `du`, and that of the steps through the decays to `ddelta`.
    #[inline(always)]
    fn sweep<S: Simd, const PARTS: usize, const MODERATE: bool>(
        &mut self,
        simd: S,
        piece: &mut Steps,
        ([b, c], a, states): ([Coefficients; 2], &[f32], &[f32]),
        gradients: &mut StripGradients,
    ) {
        let (whole, number, len) = (STEPS * LANES, Number::<S, PARTS>::LEN, piece.len.min(STEPS));
        let (steps, x, y) = (&piece.steps[..whole], &piece.x[..whole], &mut piece.y[..whole]);
        let (dy, dx, dsteps) =
            (&self.dy[..whole], &mut self.du[..whole], &mut self.ddelta[..whole]);
        let (before, decays) =
            (&mut self.before[..PARTS * whole], &mut self.decays[..PARTS * whole]);
        let ([constant_b, constant_c], [varying_b, varying_c]) =
            (&mut gradients.constants, &mut self.varying);
        for n in 0..states.len() / number {
            let (db, db_step) = sums_of(b, [constant_b, varying_b], n, number);
            let (dc, dc_step) = sums_of(c, [constant_c, varying_c], n, number);
            let (b, c) = (b.of::<PARTS>(n), c.of::<PARTS>(n));
            let a = Number::<S, PARTS>::load(simd, a, n * number);
            let (rate, mut state) = (a.rate(), Number::load(simd, states, n * number));
            piece.upcoming.advance();
            for t in 0..len {
                let (at, sum) = (t * LANES, t * dc_step);
                let decay = rate.decay::<MODERATE>(load(simd, steps, at));
                state.store(before, t * number);
                decay.store(decays, t * number);
                state = decay.times_onto(state, b.at(simd, t).scaled(load(simd, x, at)));
                let output = state.conj().doubled_if_complex();
                store(output.dot_onto(c.at(simd, t), load(simd, y, at)), y, at);
                output.scaled_onto(load(simd, dy, at), Number::load(simd, dc, sum)).store(dc, sum);
            }
            let mut dstate = Number::<S, PARTS>::load(simd, &gradients.dstate, n * number);
            let mut da = Number::zero(simd);
            piece.upcoming.advance();
            for t in (0..len).rev() {
                let (at, sum) = (t * LANES, t * db_step);
                dstate = c
                    .at(simd, t)
                    .conj()
                    .doubled_if_complex()
                    .scaled_onto(load(simd, dy, at), dstate);
                dstate.scaled_onto(load(simd, x, at), Number::load(simd, db, sum)).store(db, sum);
                store(dstate.dot_onto(b.at(simd, t), load(simd, dx, at)), dx, at);
                dstate = dstate.times(Number::load(simd, decays, t * number).conj());
                let dexponent = dstate.times(Number::load(simd, before, t * number).conj());
                da = dexponent.scaled_onto(load(simd, steps, at), da);
                store(dexponent.dot_onto(a, load(simd, dsteps, at)), dsteps, at);
            }
            dstate.store(&mut gradients.dstate, n * number);
            let total = Number::load(simd, &gradients.da, n * number);
            da.scaled_onto(splat(simd, 1.0), total).store(&mut gradients.da, n * number);
        }
    }

    /// Goes back through `x = step * u`, the skip, the softplus and the gate.
    #[inline(always)]
    fn finish<S: Simd>(
        &mut self,
        simd: S,
        inputs: &Inputs,
        piece: &mut Steps,
        strip: &Strip,
        gradients: &mut StripGradients,
    ) {
        let skip = load(simd, &strip.skip, 0);
        let (mut dskip, mut dbias) = (splat(simd, 0.0), splat(simd, 0.0));
        for at in (0..piece.len * LANES).step_by(LANES) {
            let (u, dx, dy) =
                (load(simd, &piece.u, at), load(simd, &self.du, at), load(simd, &self.dy, at));
            let mut ddelta = dx.mul_add(u, load(simd, &self.ddelta, at));
            if inputs.delta_softplus {
                ddelta *=
                    math::sigmoid_given(load(simd, &piece.delta, at), load(simd, &piece.tails, at));
            }
            (dskip, dbias) = (dy.mul_add(u, dskip), dbias + ddelta);
            store(ddelta, &mut self.ddelta, at);
            store(dx.mul_add(load(simd, &piece.steps, at), skip * dy), &mut self.du, at);
            if inputs.z.is_some() {
                let y = load(simd, &piece.y, at);
                store(load(simd, &self.dout, at) * y, &mut self.dout, at);
                store(load(simd, &piece.z, at) * y, &mut piece.y, at);
            }
        }
        store(load(simd, &gradients.dskip, 0) + dskip, &mut gradients.dskip, 0);
        store(load(simd, &gradients.dbias, 0) + dbias, &mut gradients.dbias, 0);
    }

    /// The (dstate, parts, steps) gradient of a varying `B` (0) or `C` (1), whose sums start anew.
    pub fn take_varying(&mut self, which: usize, parts: usize, len: usize) -> &[f32] {
        let (sums, summed) = (&mut *self.varying[which], &mut *self.summed);
        vectorized!(simd => {
            let zero = splat(simd, 0.0);
            for (index, row) in summed.chunks_exact_mut(STEPS).enumerate() {
                for first in (0..len).step_by(LANES) {
                    let mut square = [zero; LANES];
                    for (t, vector) in (first..).zip(&mut square) {
                        let at = ((index / parts * STEPS + t) * parts + index % parts) * LANES;
                        *vector = load(simd, sums, at);
                        store(zero, sums, at);
                    }
                    store(sum_each(square), row, first);
                }
            }
        });
        &self.summed
    }
}
