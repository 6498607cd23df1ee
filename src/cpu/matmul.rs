//! Products of matrices that fit in the first-level cache, with no packing.
//!
//! A tile of the result stays in registers. The left matrix is read one broadcast element at a
//! time, so its transpose is free; the right one and the result have dense rows of whole vectors.

use super::prefetch::Upcoming;
use super::simd::{LANES, Simd, SimdBase, SimdFloat, Vector, load, splat, store, vectorized};

/// Rows of a register tile. The row count of a product is rounded up to a multiple of it.
const ROWS: usize = 4;

/// The left matrix of a product.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    values: &'a [f32],
    strides: [usize; 2],
}

impl<'a> Left<'a> {
    pub fn rows(values: &'a [f32], pitch: usize) -> Self {
        Self { values, strides: [pitch, 1] }
    }

    /// The transpose of [`Left::rows`].
    pub fn columns(values: &'a [f32], pitch: usize) -> Self {
        Self { values, strides: [1, pitch] }
    }
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub enum Onto<'a> {
    Zero,
    /// The old result times a factor.
    Scaled(f32),
    /// The old result times a factor for each row.
    RowsScaled(&'a [f32]),
}

/// `out = onto + left * right`, where `left` is `rows x depth` and `right` is `depth x columns`.
///
/// `columns` must be whole vectors. Up to three rows past `rows` are read and written as well, so
/// they must exist; they have no effect on the others.
pub fn multiply(out: &mut [f32], onto: Onto, left: Left, right: &[f32], shape: [usize; 3]) {
    multiply_fetching(out, onto, left, right, shape, &mut Upcoming::default());
}

/// The least number of turns that [`multiply_fetching`] gives in a product of `rows` rows.
pub fn turns(rows: usize) -> usize {
    rows.div_ceil(ROWS)
}

/// [`multiply`], which gives `upcoming` a turn before each register tile.
pub fn multiply_fetching(
    out: &mut [f32],
    onto: Onto,
    left: Left,
    right: &[f32],
    shape: [usize; 3],
    upcoming: &mut Upcoming,
) {
    let [rows, depth, columns] = shape;
    let rows = rows.next_multiple_of(ROWS);
    assert!(columns.is_multiple_of(LANES) && depth * columns <= right.len());
    let [down, across] = left.strides;
    assert!(
        rows == 0 || depth == 0 || (rows - 1) * down + (depth - 1) * across < left.values.len()
    );
    let product = Product { onto, left, right, rows, depth, columns };
    vectorized!(simd => product.run(simd, out, upcoming));
}

/// Operands whose bounds [`multiply`] has checked.
struct Product<'a> {
    onto: Onto<'a>,
    left: Left<'a>,
    right: &'a [f32],
    rows: usize,
    depth: usize,
    columns: usize,
}

impl Product<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, out: &mut [f32], upcoming: &mut Upcoming) {
        // Where a vector takes several registers, a tile one vector wide fills them.
        let wide = const { S::f32s::LEN == LANES };
        let mut column = 0;
        while column < self.columns {
            column += match (self.columns - column) / LANES {
                4.. if wide => self.panel::<S, 4>(simd, out, column, upcoming),
                2.. if wide => self.panel::<S, 2>(simd, out, column, upcoming),
                _ => self.panel::<S, 1>(simd, out, column, upcoming),
            };
        }
    }

    /// Computes `WIDTH` vectors of every row from `column` on, and returns how many floats that is.
    #[inline(always)]
    fn panel<S: Simd, const WIDTH: usize>(
        &self,
        simd: S,
        out: &mut [f32],
        column: usize,
        upcoming: &mut Upcoming,
    ) -> usize {
        let [down, across] = self.left.strides;
        for row in (0..self.rows).step_by(ROWS) {
            upcoming.advance();
            let mut sums = [[splat(simd, 0.0); WIDTH]; ROWS];
            let mut left = self.left.values.as_ptr().wrapping_add(row * down);
            let mut right =
                self.right.as_ptr().wrapping_add(column).cast::<[[f32; LANES]; WIDTH]>();
            for _ in 0..self.depth {
                // SAFETY: `multiply` checked the last row of `right`, and `run` the columns.
                let factors = unsafe { &*right };
                for (i, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: `multiply` checked the last element of `left`.
                    let scalar = splat(simd, unsafe { *left.add(i.wrapping_mul(down)) });
                    for j in 0..WIDTH {
                        sums[j] =
                            scalar.mul_add(Vector::load_array_ref(simd, &factors[j]), sums[j]);
                    }
                }
                left = left.wrapping_add(across);
                right = right.wrapping_byte_add(self.columns.wrapping_mul(size_of::<f32>()));
            }
            for (i, sums) in sums.into_iter().enumerate() {
                let out = &mut out[(row + i) * self.columns + column..][..WIDTH * LANES];
                let factor = match self.onto {
                    Onto::Zero => None,
                    Onto::Scaled(factor) => Some(factor),
                    Onto::RowsScaled(factors) => Some(factors[row + i]),
                };
                for (j, mut sum) in sums.into_iter().enumerate() {
                    if let Some(factor) = factor {
                        sum = load(simd, out, j * LANES).mul_add(factor, sum);
                    }
                    store(sum, out, j * LANES);
                }
            }
        }
        WIDTH * LANES
    }
}
