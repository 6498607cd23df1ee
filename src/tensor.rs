//! A borrowed, strided view of someone else's memory, with a run-time dtype.

use std::fmt;
use std::ops::Range;

use half::{bf16, f16};

use crate::error::{Error, Result};

/// The most axes a view can have.
pub const MAX_DIMS: usize = 6;

/// Element types. The numbers are shared with `kernels-common/view.h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DType {
    F32 = 0,
    F16 = 1,
    BF16 = 2,
    C64 = 3,
    I32 = 4,
    I64 = 5,
    /// One byte, zero or not: `bool`, `uint8` and `int8`.
    Bool = 6,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::C64 | Self::I64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::C64 => "complex64",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::Bool => "bool",
        })
    }
}

/// Whose GPU, and so which driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Vendor {
    Amd,
    Nvidia,
}

/// Where a tensor's memory lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Location {
    Host,
    /// A GPU, by its driver's ordinal.
    Gpu(Vendor, u16),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("cpu"),
            // torch calls the GPUs of both vendors "cuda".
            Self::Gpu(_, ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// A view that is valid for the duration of one call.
///
/// Strides are counted in elements and may be zero or negative. An axis of size 1 always has
/// stride 0, so ask [`Tensor::is_dense_along`] rather than comparing a stride with 1.
#[derive(Debug, Clone, Copy)]
pub struct Tensor {
    /// The argument's name, for error messages.
    pub name: &'static str,
    address: usize,
    dtype: DType,
    location: Location,
    ndim: u8,
    shape: [usize; MAX_DIMS],
    strides: [isize; MAX_DIMS],
}

// Checks and plans copy views all the time, and a larger one would take a call of `memcpy`.
const _: () = assert!(size_of::<Tensor>() <= 128);

impl Tensor {
    /// Describes existing memory; `axes` yields each axis's size and stride.
    ///
    /// # Safety
    /// Every element that `axes` reaches from `address` must be memory of `location` that stays
    /// allocated while this view, or one derived from it, is in use.
    pub unsafe fn new(
        name: &'static str,
        address: usize,
        dtype: DType,
        location: Location,
        axes: impl ExactSizeIterator<Item = (usize, isize)>,
    ) -> Result<Self> {
        let ndim = axes.len();
        if ndim > MAX_DIMS {
            return Err(Error::value(name, format!("have at most {MAX_DIMS} axes"), ndim));
        }
        let (mut shape, mut strides) = ([1; MAX_DIMS], [0; MAX_DIMS]);
        for (axis, (size, stride)) in axes.enumerate() {
            shape[axis] = size;
            strides[axis] = if size > 1 { stride } else { 0 };
        }
        let tensor = Self { name, address, dtype, location, ndim: ndim as u8, shape, strides };
        if !tensor.is_empty() && !address.is_multiple_of(dtype.size()) {
            let expected = format!("be aligned to its {}-byte elements", dtype.size());
            return Err(Error::value(name, expected, format!("address {address:#x}")));
        }
        Ok(tensor)
    }

    /// Describes existing memory in row-major order.
    ///
    /// # Safety
    /// As for [`Tensor::new`].
    pub unsafe fn contiguous(
        name: &'static str,
        address: usize,
        dtype: DType,
        location: Location,
        shape: &[usize],
    ) -> Result<Self> {
        let axes = (0..shape.len())
            .map(|axis| (shape[axis], shape[axis + 1..].iter().product::<usize>() as isize));
        // SAFETY: the caller's promise.
        unsafe { Self::new(name, address, dtype, location, axes) }
    }

    /// The same layout over other memory.
    ///
    /// # Safety
    /// As for [`Tensor::new`], and `address` must be aligned to the element size.
    pub unsafe fn relocated(self, address: usize, location: Location) -> Self {
        Self { address, location, ..self }
    }

    /// The address of the element whose indices are all zero.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    pub fn location(&self) -> Location {
        self.location
    }

    #[inline]
    pub fn ndim(&self) -> usize {
        self.ndim.into()
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.ndim()]
    }

    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.ndim()]
    }

    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// Whether neighbours along `axis` are neighbours in memory.
    pub fn is_dense_along(&self, axis: usize) -> bool {
        self.shape[axis] <= 1 || self.strides[axis] == 1
    }

    /// Whether `axis` is dense and every run along it starts on a multiple of `bytes`.
    pub fn is_aligned_along(&self, axis: usize, bytes: usize) -> bool {
        let aligned = |other: usize| {
            (self.strides[other].unsigned_abs() * self.dtype.size()).is_multiple_of(bytes)
        };
        self.is_dense_along(axis)
            && self.address.is_multiple_of(bytes)
            && (0..self.ndim()).all(|other| other == axis || aligned(other))
    }

    /// The addresses from the view's lowest byte to just past its highest.
    pub fn span(&self) -> Range<usize> {
        if self.is_empty() {
            return self.address..self.address;
        }
        let (mut start, mut end) = (self.address, self.address + self.dtype.size());
        for (&size, &stride) in self.shape().iter().zip(self.strides()) {
            let reach = (size - 1) * stride.unsigned_abs() * self.dtype.size();
            if stride < 0 { start -= reach } else { end += reach }
        }
        start..end
    }
}

/// Views of a view. An axis or range outside the tensor is a bug in the caller, and panics.
impl Tensor {
    /// Inserts an axis along which every element repeats `size` times.
    pub fn broadcast(mut self, axis: usize, size: usize) -> Self {
        self.shape.copy_within(axis..self.ndim.into(), axis + 1);
        self.strides.copy_within(axis..self.ndim.into(), axis + 1);
        (self.shape[axis], self.strides[axis]) = (size, 0);
        self.ndim += 1;
        self
    }

    /// Inserts an axis of size 1.
    pub fn unsqueeze(self, axis: usize) -> Self {
        self.broadcast(axis, 1)
    }

    #[inline]
    pub fn transpose(mut self, first: usize, second: usize) -> Self {
        self.shape[..self.ndim.into()].swap(first, second);
        self.strides.swap(first, second);
        self
    }

    /// Keeps `range` of `axis`.
    #[inline]
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape()[axis]);
        let offset = range.start as isize * self.strides[axis];
        self.address = self.address.wrapping_add_signed(offset * self.dtype.size() as isize);
        self.shape[axis] = range.len();
        if range.len() <= 1 {
            self.strides[axis] = 0;
        }
        self
    }

    /// Keeps one index of `axis` and drops the axis.
    #[inline]
    pub fn select(self, axis: usize, index: usize) -> Self {
        let mut view = self.narrow(axis, index..index + 1);
        for later in axis + 1..MAX_DIMS {
            view.shape[later - 1] = view.shape[later];
            view.strides[later - 1] = view.strides[later];
        }
        view.ndim -= 1;
        view
    }

    /// Splits `axis` into axes of `outer` and `inner` elements.
    pub fn unflatten(self, axis: usize, outer: usize, inner: usize) -> Self {
        assert_eq!(outer * inner, self.shape()[axis]);
        let stride = self.strides[axis];
        let mut view = self.broadcast(axis, outer);
        view.strides[axis] = if outer > 1 { stride * inner as isize } else { 0 };
        view.shape[axis + 1] = inner;
        view.strides[axis + 1] = if inner > 1 { stride } else { 0 };
        view
    }

    /// The same elements in the same order, with neighbouring axes joined where the strides allow
    /// and axes of size 1 in front to make up `ndim`, which must suffice.
    pub fn merged(self, ndim: usize) -> Self {
        let mut view =
            Self { ndim: ndim as u8, shape: [1; MAX_DIMS], strides: [0; MAX_DIMS], ..self };
        let mut axis = ndim - 1;
        if self.is_empty() {
            view.shape[axis] = 0;
            return view;
        }
        for (&size, &stride) in self.shape().iter().zip(self.strides()).rev() {
            if view.shape[axis] == 1 {
                (view.shape[axis], view.strides[axis]) = (size, stride);
            } else if size == 1 || stride == view.strides[axis] * view.shape[axis] as isize {
                view.shape[axis] *= size;
            } else {
                axis -= 1;
                (view.shape[axis], view.strides[axis]) = (size, stride);
            }
        }
        view
    }

    /// A complex tensor as float32, with a new last axis of (real, imaginary).
    pub fn view_as_real(self) -> Self {
        assert_eq!(self.dtype, DType::C64);
        let mut view = self.broadcast(self.ndim(), 2);
        view.strides = view.strides.map(|stride| 2 * stride);
        view.strides[self.ndim()] = 1;
        view.dtype = DType::F32;
        view
    }

    /// The same bytes as float32. The last axis must be dense, and every row whole, aligned floats.
    pub fn bytes_as_floats(mut self) -> Self {
        let (last, each) = (self.ndim() - 1, DType::F32.size() / self.dtype.size());
        assert!(self.is_aligned_along(last, 4) && self.shape[last].is_multiple_of(each));
        self.strides = self.strides.map(|stride| stride / each as isize);
        (self.shape[last], self.strides[last]) = (self.shape[last] / each, 1);
        Self { dtype: DType::F32, ..self }
    }
}

/// Single elements of host tensors. Bulk access is in `cpu`.
impl Tensor {
    #[inline]
    fn element(&self, index: &[usize]) -> usize {
        assert!(self.location == Location::Host && index.len() == self.ndim());
        let mut offset = 0;
        for (axis, &at) in index.iter().enumerate() {
            assert!(at < self.shape[axis]);
            offset += at as isize * self.strides[axis];
        }
        self.address.wrapping_add_signed(offset * self.dtype.size() as isize)
    }

    /// Reads an element of a floating-point tensor.
    #[inline]
    pub fn get(&self, index: &[usize]) -> f32 {
        let address = self.element(index);
        // SAFETY: `element` checked that this is an element of a host view, which `new` aligned.
        unsafe {
            match self.dtype {
                DType::F32 => *(address as *const f32),
                DType::F16 => (*(address as *const f16)).to_f32(),
                DType::BF16 => (*(address as *const bf16)).to_f32(),
                other => unreachable!("{} was checked to be real, not {other}", self.name),
            }
        }
    }

    /// Reads an element of an integer or boolean tensor.
    #[inline]
    pub fn get_index(&self, index: &[usize]) -> i64 {
        let address = self.element(index);
        // SAFETY: `element` checked that this is an element of a host view, which `new` aligned.
        unsafe {
            match self.dtype {
                DType::I32 => i64::from(*(address as *const i32)),
                DType::I64 => *(address as *const i64),
                DType::Bool => i64::from(*(address as *const u8)),
                other => unreachable!("{} was checked to be integral, not {other}", self.name),
            }
        }
    }

    /// Rounds `value` into an element of a floating-point tensor.
    ///
    /// # Safety
    /// The tensor must be writable, and no other thread may be using that element.
    #[inline]
    pub unsafe fn set(&self, index: &[usize], value: f32) {
        let address = self.element(index);
        // SAFETY: `element` checked the bounds; the caller promises exclusive write access.
        unsafe {
            match self.dtype {
                DType::F32 => *(address as *mut f32) = value,
                DType::F16 => *(address as *mut f16) = f16::from_f32(value),
                DType::BF16 => *(address as *mut bf16) = bf16::from_f32(value),
                other => unreachable!("{} was checked to be real, not {other}", self.name),
            }
        }
    }
}
