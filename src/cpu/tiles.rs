//! Copies between host tensors, of any float dtype and strides, and rows of `f32`.
//!
//! Cut the view to size with `select`, `narrow` and `transpose`. A tile is fast when either of its
//! axes is dense: along the first, it is transposed in registers.

use std::mem::MaybeUninit;

use super::convert::Format;
use super::simd::{LANES, Simd, load, vectorized};
use super::square::{Square, transpose};
use crate::tensor::Tensor;

/// Fills `to[..len]` from a view with one axis.
#[inline]
pub fn read_row(view: &Tensor, to: &mut [f32]) {
    read(Plane::row(view), to, 0);
}

/// Rounds `from[..len]` into a view with one axis.
///
/// # Safety
/// The view must be writable, and no other thread may be using its elements.
#[inline]
pub unsafe fn write_row(view: &Tensor, from: &[f32]) {
    // SAFETY: the caller's promise.
    unsafe { write(Plane::row(view), from, 0) }
}

/// Sets `to[i * pitch + j] = view[i, j]`, and leaves the rest of `to` as it is.
#[inline]
pub fn read_tile(view: &Tensor, to: &mut [f32], pitch: usize) {
    read(Plane::tile(view), to, pitch);
}

/// Sets `view[i, j] = from[i * pitch + j]`. A pitch of 0 repeats one row.
///
/// # Safety
/// The view must be writable, and no other thread may be using its elements.
#[inline]
pub unsafe fn write_tile(view: &Tensor, from: &[f32], pitch: usize) {
    // SAFETY: the caller's promise.
    unsafe { write(Plane::tile(view), from, pitch) }
}

/// Rounds one view with two axes into another of the same shape.
///
/// # Safety
/// As for [`write_tile`], and the views must not overlap.
pub unsafe fn copy_tile(from: &Tensor, to: &Tensor) {
    assert_eq!(from.shape(), to.shape());
    // SAFETY: the shapes agree; the rest is the caller's promise.
    unsafe { copy(Plane::tile(from), Plane::tile(to)) }
}

/// Zeroes a view with two axes.
///
/// # Safety
/// As for [`write_tile`].
pub unsafe fn zero_tile(view: &Tensor) {
    static ZEROS: [f32; 256] = [0.0; 256];
    let columns = view.shape()[1];
    for start in (0..columns).step_by(ZEROS.len()) {
        let part = view.narrow(1, start..columns.min(start + ZEROS.len()));
        // SAFETY: the caller's promise.
        unsafe { write_tile(&part, &ZEROS, 0) };
    }
}

/// Sets `to[j * to_pitch + i] = from[i * pitch + j]` for `i, j` within `shape`.
pub fn transpose_floats(
    from: &[f32],
    pitch: usize,
    [rows, columns]: [usize; 2],
    to: &mut [f32],
    to_pitch: usize,
) {
    let source = Plane::floats(from.as_ptr().cast_mut(), from.len(), [rows, columns], pitch);
    read(source.transposed(), to, to_pitch);
}

/// A matrix in host memory, all of whose elements can be read.
#[derive(Clone, Copy)]
struct Plane {
    start: *mut u8,
    format: Format,
    shape: [usize; 2],
    strides: [isize; 2],
}

impl Plane {
    #[inline]
    fn row(view: &Tensor) -> Self {
        assert_eq!(view.ndim(), 1);
        Self::of(view, [1, view.shape()[0]], [0, view.strides()[0]])
    }

    #[inline]
    fn tile(view: &Tensor) -> Self {
        assert_eq!(view.ndim(), 2);
        let (shape, strides) = (view.shape(), view.strides());
        Self::of(view, [shape[0], shape[1]], [strides[0], strides[1]])
    }

    #[inline]
    fn of(view: &Tensor, shape: [usize; 2], strides: [isize; 2]) -> Self {
        Self { start: view.address() as *mut u8, format: Format::of(view), shape, strides }
    }

    #[inline]
    fn floats(start: *mut f32, len: usize, shape: [usize; 2], pitch: usize) -> Self {
        assert!(shape.contains(&0) || (shape[0] - 1) * pitch + shape[1] <= len);
        Self { start: start.cast(), format: Format::F32, shape, strides: [pitch as isize, 1] }
    }

    fn transposed(self) -> Self {
        let ([rows, columns], [down, across]) = (self.shape, self.strides);
        Self { shape: [columns, rows], strides: [across, down], ..self }
    }

    /// The square that starts at an element, if the plane holds `f32`. Its rows must be dense.
    #[inline(always)]
    fn square(&self, row: usize, column: usize) -> Option<Square> {
        let row_bytes = self.strides[0].wrapping_mul(size_of::<f32>() as isize);
        (self.format == Format::F32).then_some(Square { start: self.at(row, column), row_bytes })
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> *mut u8 {
        // The sums cannot wrap for an element that exists; saying so spares the checks.
        let down = (row as isize).wrapping_mul(self.strides[0]);
        let offset = down.wrapping_add((column as isize).wrapping_mul(self.strides[1]));
        self.start.wrapping_offset(offset.wrapping_mul(self.format.bytes() as isize))
    }
}

fn read(from: Plane, to: &mut [f32], pitch: usize) {
    let to = Plane::floats(to.as_mut_ptr(), to.len(), from.shape, pitch);
    // SAFETY: `floats` checked that the plane lies in the slice, which is borrowed mutably.
    unsafe { copy(from, to) }
}

unsafe fn write(to: Plane, from: &[f32], pitch: usize) {
    let from = Plane::floats(from.as_ptr().cast_mut(), from.len(), to.shape, pitch);
    // SAFETY: the caller's promise; `from` is only read.
    unsafe { copy(from, to) }
}

/// # Safety
/// The planes must have one shape, and `to` must be writable and this thread's alone.
unsafe fn copy(from: Plane, to: Plane) {
    let dense = |plane: &Plane, axis: usize| plane.strides[axis] == 1;
    // SAFETY: the caller's promise; each arm has tested the strides that its function needs.
    unsafe {
        if dense(&from, 1) && dense(&to, 1) {
            vectorized!(simd => copy_rows(simd, from, to))
        } else if from.shape[0] == 1 || from.shape[1] == 1 {
            copy_elements(from, to)
        } else if dense(&from, 0) && dense(&to, 1) {
            copy_across(from.transposed(), to)
        } else if dense(&from, 1) && dense(&to, 0) {
            copy_across(from, to.transposed())
        } else {
            copy_elements(from, to)
        }
    }
}

/// [`copy`] for dense rows.
#[inline(always)]
unsafe fn copy_rows<S: Simd>(simd: S, from: Plane, to: Plane) {
    let [rows, columns] = from.shape;
    let (from_step, to_step) = (LANES * from.format.bytes(), LANES * to.format.bytes());
    for row in 0..rows {
        let (mut source, mut target) = (from.at(row, 0), to.at(row, 0));
        // SAFETY: the vectors and the tail cover the `columns` adjacent elements of this row.
        unsafe {
            for _ in 0..columns / LANES {
                to.format.store(from.format.load(simd, source, LANES), target, LANES);
                (source, target) = (source.add(from_step), target.add(to_step));
            }
            let tail = columns % LANES;
            if tail > 0 {
                to.format.store(from.format.load(simd, source, tail), target, tail);
            }
        }
    }
}

/// Sets `to[j, i] = from[i, j]`; both have dense rows. Otherwise as [`copy`].
unsafe fn copy_across(from: Plane, to: Plane) {
    #[inline(always)]
    unsafe fn squares<S: Simd>(simd: S, from: Plane, to: Plane) {
        let [rows, columns] = from.shape;
        // A side that is not a whole square of `f32` goes through one of these.
        let mut room = [MaybeUninit::uninit(); 2];
        if !(rows.is_multiple_of(LANES) && columns.is_multiple_of(LANES)) {
            // What lies past the plane's edges is transposed too.
            room[0].write([[0.0; LANES]; LANES]);
        }
        let [before, after] = [Square::of(&mut room[0]), Square::of(&mut room[1])];
        for row in (0..rows).step_by(LANES) {
            for column in (0..columns).step_by(LANES) {
                let [height, width] = [LANES.min(rows - row), LANES.min(columns - column)];
                let is_whole = height == LANES && width == LANES;
                let source = from.square(row, column).filter(|_| is_whole);
                let target = to.square(column, row).filter(|_| is_whole);
                // SAFETY: the planes have `height` rows of `width` elements here, or the reverse,
                // and the rest is the caller's promise.
                unsafe {
                    for i in (0..height).take_while(|_| source.is_none()) {
                        from.format.widen(simd, from.at(row + i, column), before.row(i), width);
                    }
                    transpose(simd, source.unwrap_or(before), target.unwrap_or(after));
                    for j in (0..width).take_while(|_| target.is_none()) {
                        let vector = load(simd, &*after.row(j), 0);
                        to.format.store(vector, to.at(column + j, row), height);
                    }
                }
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { vectorized!(simd => squares(simd, from, to)) }
}

/// [`copy`] for any strides.
unsafe fn copy_elements(from: Plane, to: Plane) {
    for row in 0..from.shape[0] {
        for column in 0..from.shape[1] {
            // SAFETY: an element of each plane.
            unsafe { to.format.set(to.at(row, column), from.format.get(from.at(row, column))) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::{DType, Location};

    #[test]
    fn tiles_round_and_return_in_every_dtype_and_layout() {
        let (rows, columns, pitch) = (19, 35, 40);
        let mut values: Vec<f32> = (0..rows * pitch).map(|i| (i as f32 - 300.0) * 0.377).collect();
        values[..4].copy_from_slice(&[f32::NAN, f32::INFINITY, 1e30, 1.0 + 1.0 / 256.0]);
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for strides in [[36, 1], [1, 20], [72, 2]] {
                let (mut memory, mut expected) = (vec![0u32; 2000], vec![0u32; 2000]);
                let [view, by_element] = [&mut memory, &mut expected].map(|memory| {
                    let axes = [(rows, strides[0]), (columns, strides[1])].into_iter();
                    let address = memory.as_mut_ptr() as usize;
                    // SAFETY: the view lies within `memory`.
                    unsafe { Tensor::new("tile", address, dtype, Location::Host, axes) }.unwrap()
                });
                let mut back = vec![7.0; values.len()];
                // SAFETY: this test owns the memory.
                unsafe { write_tile(&view, &values, pitch) };
                read_tile(&view, &mut back, pitch);
                for (at, got) in back.into_iter().enumerate() {
                    let index = [at / pitch, at % pitch];
                    let mut want = 7.0;
                    if index[1] < columns {
                        // SAFETY: as above.
                        unsafe { by_element.set(&index, values[at]) };
                        want = by_element.get(&index);
                    }
                    assert_eq!(got.to_bits(), want.to_bits(), "{dtype} {strides:?} {index:?}");
                }
                assert_eq!(memory, expected);
            }
        }
    }
}
