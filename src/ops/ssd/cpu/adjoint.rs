//! One chunk of one head, backward: the derivatives of the formulas in `chunk.rs`.
//!
//! The gradients of `B` and `C` are kept transposed, with tokens along the lanes, so that neither
//! the state nor its gradient is ever transposed.

use super::chunk::{Operands, PerToken, add_scaled_columns, positions, scale_rows};
use super::schedule::CHUNK;
use crate::cpu::matmul::{Left, Onto, multiply, multiply_fetching, turns};
use crate::cpu::simd::{LANES, Select, Simd, SimdBase, SimdFloat, load, splat, store, vectorized};
use crate::cpu::tiles::transpose_floats;
use crate::cpu::{Buffer, math};
use crate::error::Result;

/// The gradients of one chunk. The first group is summed over a task's heads.
pub struct Adjoint {
    db_transposed: Buffer,
    dc_transposed: Buffer,
    dscores: Buffer,

    pub dout: Buffer,
    pub dx: Buffer,
    pub dz: Buffer,
    pub ddt: PerToken,
    pub da: f32,
    pub dskip: Buffer,

    c_transposed: Buffer,
    x_transposed: Buffer,
    dy: Buffer,
    dy_transposed: Buffer,
    /// Scratch, of (dstate, tokens) or its transpose.
    product: Buffer,
}

impl Adjoint {
    pub fn new(op: &Operands) -> Result<Self> {
        let per_token = |floats| Buffer::zeros(&[CHUNK, floats]);
        Ok(Self {
            db_transposed: per_token(op.depth)?,
            dc_transposed: per_token(op.depth)?,
            dscores: per_token(CHUNK)?,
            dout: per_token(op.width)?,
            dx: per_token(op.width)?,
            dz: per_token(op.width)?,
            ddt: [0.0; CHUNK],
            da: 0.0,
            dskip: Buffer::zeros(&[op.width])?,
            c_transposed: per_token(op.depth)?,
            x_transposed: per_token(op.width)?,
            dy: per_token(op.width)?,
            dy_transposed: per_token(op.width)?,
            product: per_token(op.depth)?,
        })
    }

    /// The turns that [`Self::head`] gives the prefetcher, unless the state is fresh.
    pub fn turns(op: &Operands) -> usize {
        turns(op.len) + 3 * turns(op.inputs.dstate)
    }

    /// Starts a chunk whose `B` and `C` have been read.
    pub fn start(&mut self, op: &Operands) {
        transpose_floats(&op.c, op.depth, [op.span, op.depth], &mut self.c_transposed, op.span);
        for sums in [&mut self.db_transposed, &mut self.dc_transposed, &mut self.dscores] {
            sums.fill(0.0);
        }
    }

    /// Takes `dout` and the gradient of the leaving state to the head's gradients and that of the
    /// entering `state`.
    pub fn head(&mut self, op: &mut Operands, state: &[f32], dstate: &mut [f32]) {
        let Operands { len, span, width, .. } = *op;
        let (headdim, n) = (op.inputs.headdim, op.inputs.dstate);
        op.mix();
        self.through_gate(op, state);
        transpose_floats(&op.x, width, [span, width], &mut self.x_transposed, span);
        transpose_floats(&self.dy, width, [span, width], &mut self.dy_transposed, span);

        let weights = op.weights();
        let (b, shape) = (Left::rows(&op.b, op.depth), [len, n, width]);
        multiply_fetching(&mut self.dx, Onto::Zero, b, dstate, shape, &mut op.upcoming);
        let mixing = Left::columns(&op.mixing, span);
        multiply(&mut self.dx, Onto::RowsScaled(&weights), mixing, &self.dy, [len, len, width]);
        if op.inputs.d.is_some() {
            add_scaled_columns(&mut self.dx, &self.dy[..len * width], &op.skip);
            sum_of_products(&mut self.dskip, &self.dy[..len * width], &op.x);
        }

        let (left, shape) = (Left::rows(dstate, width), [n, headdim, span]);
        let x = &self.x_transposed;
        multiply_fetching(&mut self.product, Onto::Zero, left, x, shape, &mut op.upcoming);
        let product = &self.product[..n * span];
        add_scaled_columns(&mut self.db_transposed, product, &weights[..span]);
        let mut dweights = [0.0; CHUNK];
        sum_of_products(&mut dweights[..span], product, &op.b_transposed);

        // The gradient of `from_start`; the last token's also decays the state.
        let mut dfrom_start = [0.0; CHUNK];
        if !op.fresh {
            let (left, dy) = (Left::rows(state, width), &self.dy_transposed);
            multiply_fetching(&mut self.product, Onto::Zero, left, dy, shape, &mut op.upcoming);
            let product = &self.product[..n * span];
            add_scaled_columns(&mut self.dc_transposed, product, &op.from_start[..span]);
            sum_of_products(&mut dfrom_start[..span], product, &self.c_transposed);
            let columns = &mut op.weighted[..width];
            sum_of_products(columns, &state[..n * width], dstate);
            dfrom_start[len - 1] += columns[..headdim].iter().sum::<f32>();

            scale_rows(&mut op.weighted, &self.dy, width, &op.from_start[..len]);
            let (onto, c) = (Onto::Scaled(op.from_start[len - 1]), &self.c_transposed);
            let (c, shape) = (Left::rows(c, span), [n, len, width]);
            multiply_fetching(dstate, onto, c, &op.weighted, shape, &mut op.upcoming);
        }

        let dy = Left::rows(&self.dy, width);
        multiply(&mut op.mixing, Onto::Zero, dy, &self.x_transposed, [len, headdim, span]);
        vectorized!(simd => self.through_decays(simd, op, &dweights, &dfrom_start));
    }

    /// Sets `dy` and `dz`.
    fn through_gate(&mut self, op: &mut Operands, state: &[f32]) {
        let floats = op.len * op.width;
        if op.inputs.z.is_none() {
            return self.dy[..floats].copy_from_slice(&self.dout[..floats]);
        }
        op.attend(state);
        op.add_skip();
        vectorized!(simd => {
            for at in (0..floats).step_by(LANES) {
                let (gate, slope) = math::silu_with_slope(load(simd, &op.z, at));
                let dout = load(simd, &self.dout, at);
                store(dout * gate, &mut self.dy, at);
                store(dout * slope * load(simd, &op.y, at), &mut self.dz, at);
            }
        });
    }

    /// Sets `ddt` and `da`, and adds to `dscores`, given the gradient of `mixing` in its place.
    ///
    /// Token `r`'s exponent is in the decay from every `s < r` to every `t >= r`. Summing exactly
    /// those terms avoids the cancellation of a difference of row and column sums.
    #[inline(always)]
    fn through_decays<S: Simd>(
        &mut self,
        simd: S,
        op: &Operands,
        dweights: &PerToken,
        dfrom_start: &PerToken,
    ) {
        let mut dexponents = [0.0; CHUNK];
        let mut later = 0.0;
        for t in (0..op.len).rev() {
            later += dfrom_start[t] * op.from_start[t];
            dexponents[t] = later;
        }
        let zero = splat(simd, 0.0);
        for first in (0..op.span).step_by(LANES) {
            let (sources, steps) = (positions(simd, first), load(simd, &op.steps, first));
            let mut dsteps = load(simd, dweights, first) * load(simd, op.to_end(), first);
            for t in (first..op.len).rev() {
                let at = t * op.span + first;
                let decayed = load(simd, &op.mixing, at) * load(simd, &op.decays, at);
                store(decayed.mul_add(steps, load(simd, &self.dscores, at)), &mut self.dscores, at);
                dsteps = decayed.mul_add(load(simd, &op.scores, at), dsteps);
                dexponents[t] +=
                    sources.simd_lt(t as f32).select(dsteps * steps, zero).reduce_sum();
            }
            store(dsteps, &mut self.ddt, first);
        }
        self.da = 0.0;
        for (t, dexponent) in dexponents[..op.len].iter().enumerate() {
            self.da += dexponent * op.steps[t];
            self.ddt[t] = (self.ddt[t] + dexponent * op.a) * op.slopes[t];
        }
    }

    /// The (tokens, dstate) gradients of `B` and `C`, once every head has been through
    /// [`Self::head`], and as much scratch.
    pub fn finish(&mut self, op: &Operands) -> ([&mut [f32]; 2], &mut [f32]) {
        let Operands { len, span, depth, .. } = *op;
        let (db, dc) = (&mut self.product[..], &mut self.c_transposed[..]);
        for (to, sums, dscores, other) in [
            (&mut *db, &self.db_transposed, Left::columns(&self.dscores, span), &op.c),
            (&mut *dc, &self.dc_transposed, Left::rows(&self.dscores, span), &op.b),
        ] {
            transpose_floats(sums, span, [depth, span], to, depth);
            multiply(to, Onto::Scaled(1.0), dscores, other, [len, len, depth]);
        }
        ([db, dc].map(|each| &mut each[..len * depth]), &mut self.db_transposed)
    }
}

/// `sums[j]` becomes the sum over the rows `i` of `left` of `left[i, j] * right[i, j]`.
fn sum_of_products(sums: &mut [f32], left: &[f32], right: &[f32]) {
    vectorized!(simd => {
        for column in (0..sums.len()).step_by(LANES) {
            let mut sum = splat(simd, 0.0);
            for at in (column..left.len()).step_by(sums.len()) {
                sum = load(simd, left, at).mul_add(load(simd, right, at), sum);
            }
            store(sum, sums, column);
        }
    });
}
