//! Transposes a square of floats, from memory to memory.

use std::mem::MaybeUninit;

use super::simd::{LANES, Simd, SimdBase, Vector, splat};

/// Where [`LANES`] rows of as many floats are.
#[derive(Clone, Copy)]
pub struct Square {
    pub start: *mut u8,
    pub row_bytes: isize,
}

impl Square {
    #[inline(always)]
    pub fn of(floats: &mut MaybeUninit<[[f32; LANES]; LANES]>) -> Self {
        Self { start: floats.as_mut_ptr().cast(), row_bytes: size_of::<[f32; LANES]>() as isize }
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> *mut [f32; LANES] {
        self.start.wrapping_offset(self.row_bytes.wrapping_mul(row as isize)).cast()
    }
}

/// # Safety
/// `from` must be readable and `to` writable, and they must not overlap.
#[inline(always)]
pub unsafe fn transpose<S: Simd>(simd: S, from: Square, to: Square) {
    // A perfect shuffle rotates the eight bits of (row, lane) by one, so four swap the halves.
    #[inline(always)]
    fn shuffle<S: Simd>(rows: [Vector<S>; LANES]) -> [Vector<S>; LANES] {
        let mut next = rows;
        for i in 0..LANES / 2 {
            (next[2 * i], next[2 * i + 1]) = rows[i].interleave(rows[i + LANES / 2]);
        }
        next
    }
    #[cfg(target_arch = "x86_64")]
    if const { S::f32s::LEN == 8 }
        && let Some(avx2) = simd.level().as_avx2()
    {
        // SAFETY: the caller's promise.
        return unsafe { avx2::transpose(avx2, from, to) };
    }
    let mut rows = [splat(simd, 0.0); LANES];
    for (i, row) in rows.iter_mut().enumerate() {
        // SAFETY: a row of `from`.
        *row = Vector::load_array(simd, unsafe { from.row(i).read_unaligned() });
    }
    for (i, column) in shuffle(shuffle(shuffle(shuffle(rows)))).iter().enumerate() {
        // SAFETY: a row of `to`.
        unsafe { to.row(i).write_unaligned(**column) };
    }
}

/// AVX2 shuffles cheaply only within halves of a register, and a square does not fit its registers.
/// So squares of four are moved into place as they are loaded, and transposed two at a time.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        _mm256_loadu2_m128, _mm256_setzero_ps, _mm256_shuffle_ps, _mm256_storeu_ps,
    };

    use fearless_simd::Avx2;

    use super::Square;

    impl Square {
        #[inline(always)]
        fn beyond(self, row: usize, column: usize) -> Self {
            Self { start: self.row(row).cast::<f32>().wrapping_add(column).cast(), ..self }
        }
    }

    /// # Safety
    /// As for [`super::transpose`].
    #[inline(always)]
    pub unsafe fn transpose(_: Avx2, from: Square, to: Square) {
        // Rows a power of two apart share a set of the cache, which holds eight of them. So the
        // side whose rows are further apart is finished with a few rows before the next.
        // SAFETY: the token shows AVX2, and the blocks lie in the caller's squares.
        unsafe {
            if from.row_bytes.unsigned_abs() > to.row_bytes.unsigned_abs() {
                for row in [0, 8] {
                    for column in [0, 4, 8, 12] {
                        eight_by_four(from.beyond(row, column), to.beyond(column, row));
                    }
                }
            } else {
                for column in [0, 4, 8, 12] {
                    for row in [0, 8] {
                        eight_by_four(from.beyond(row, column), to.beyond(column, row));
                    }
                }
            }
        }
    }

    /// Transposes the first four floats of the first eight rows.
    ///
    /// # Safety
    /// The processor must have AVX2. Otherwise as for [`super::transpose`], within that block.
    #[inline(always)]
    unsafe fn eight_by_four(from: Square, to: Square) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut pairs = [_mm256_setzero_ps(); 4];
            for (i, pair) in pairs.iter_mut().enumerate() {
                *pair = _mm256_loadu2_m128(from.row(i + 4).cast(), from.row(i).cast());
            }
            let [a, b, c, d] = pairs;
            let low = [_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0x44>(c, d)];
            let high = [_mm256_shuffle_ps::<0xee>(a, b), _mm256_shuffle_ps::<0xee>(c, d)];
            let transposed = [
                _mm256_shuffle_ps::<0x88>(low[0], low[1]),
                _mm256_shuffle_ps::<0xdd>(low[0], low[1]),
                _mm256_shuffle_ps::<0x88>(high[0], high[1]),
                _mm256_shuffle_ps::<0xdd>(high[0], high[1]),
            ];
            for (i, eight) in transposed.into_iter().enumerate() {
                _mm256_storeu_ps(to.row(i).cast(), eight);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;

    use super::*;
    use crate::cpu::simd::levels;

    #[test]
    fn every_instruction_set_transposes_between_any_pitches() {
        const MIDDLE: usize = 400;
        let square = |floats: &mut [f32], pitch: isize| Square {
            start: floats.as_mut_ptr().wrapping_add(MIDDLE).cast(),
            row_bytes: pitch * size_of::<f32>() as isize,
        };
        let at = |row: usize, pitch: isize| MIDDLE.wrapping_add_signed(row as isize * pitch);
        for level in levels() {
            for [from, to] in [[16, 21], [21, 16], [0, 17], [-19, 16], [16, -23]] {
                let mut source: Vec<f32> = (0..2 * MIDDLE).map(|i| i as f32).collect();
                let (mut target, mut expected) = (vec![-1.0; 2 * MIDDLE], vec![-1.0; 2 * MIDDLE]);
                for (i, j) in (0..LANES * LANES).map(|each| (each / LANES, each % LANES)) {
                    expected[at(j, to) + i] = source[at(i, from) + j];
                }
                let squares = (square(&mut source, from), square(&mut target, to));
                // SAFETY: at these pitches each square lies within its own vector.
                dispatch!(level, simd => unsafe { transpose(simd, squares.0, squares.1) });
                assert_eq!(target, expected, "pitches {from} and {to} on {level:?}");
            }
        }
    }
}
