//! Kernel parameter structs: declared once in Rust, with a generated C++ twin.

use crate::tensor::Tensor;

/// A type that may be a field of a parameter struct.
pub trait Field: Copy {
    /// The C++ spelling of the type.
    fn cpp_type() -> String;

    /// Adds the definitions that the C++ type needs to `definitions`, innermost first.
    fn define(_definitions: &mut Vec<String>) {}

    /// Writes the value at the start of `bytes`, leaving padding as it is.
    fn write(&self, bytes: &mut [u8]);
}

macro_rules! scalar_fields {
    ($($rust:ty => $cpp:literal),*) => {$(
        impl Field for $rust {
            fn cpp_type() -> String {
                $cpp.into()
            }

            #[inline]
            fn write(&self, bytes: &mut [u8]) {
                bytes[..size_of::<Self>()].copy_from_slice(&self.to_le_bytes());
            }
        }
    )*};
}
scalar_fields!(i32 => "i32", u32 => "u32", i64 => "i64", u64 => "u64", f32 => "float");

impl Field for bool {
    fn cpp_type() -> String {
        "bool".into()
    }

    #[inline]
    fn write(&self, bytes: &mut [u8]) {
        bytes[0] = u8::from(*self);
    }
}

/// `N` values in a parameter struct; its twin is in `kernels-common/view.h`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Array<T, const N: usize>(pub [T; N]);

impl<T: Field, const N: usize> Field for Array<T, N> {
    fn cpp_type() -> String {
        format!("Array<{}, {N}>", T::cpp_type())
    }

    fn define(definitions: &mut Vec<String>) {
        T::define(definitions);
    }

    fn write(&self, bytes: &mut [u8]) {
        for (index, value) in self.0.iter().enumerate() {
            value.write(&mut bytes[index * size_of::<T>()..]);
        }
    }
}

/// A tensor of `N` axes as a kernel sees it; its twin is in `kernels-common/view.h`.
/// An absent tensor is all zeros.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct View<const N: usize> {
    data: u64,
    stride: [i64; N],
    dtype: i32,
    /// Bit `i` is set if runs along axis `i` are dense and start on 16-byte boundaries.
    aligned: u32,
}

impl<const N: usize> From<Tensor> for View<N> {
    fn from(tensor: Tensor) -> Self {
        assert_eq!(tensor.ndim(), N, "{} was checked to have {N} axes", tensor.name);
        Self {
            data: if tensor.is_empty() { 0 } else { tensor.address() as u64 },
            stride: std::array::from_fn(|axis| tensor.strides()[axis] as i64),
            dtype: tensor.dtype() as i32,
            aligned: (0..N).map(|axis| u32::from(tensor.is_aligned_along(axis, 16)) << axis).sum(),
        }
    }
}

impl<const N: usize> From<Option<Tensor>> for View<N> {
    fn from(tensor: Option<Tensor>) -> Self {
        tensor.map_or(Self { data: 0, stride: [0; N], dtype: 0, aligned: 0 }, Self::from)
    }
}

impl<const N: usize> Field for View<N> {
    fn cpp_type() -> String {
        format!("View<{N}>")
    }

    #[inline]
    fn write(&self, bytes: &mut [u8]) {
        self.data.write(bytes);
        for (axis, stride) in self.stride.iter().enumerate() {
            stride.write(&mut bytes[8 + 8 * axis..]);
        }
        self.dtype.write(&mut bytes[std::mem::offset_of!(Self, dtype)..]);
        self.aligned.write(&mut bytes[std::mem::offset_of!(Self, aligned)..]);
    }
}

/// The C++ definition of a struct, with its size and every offset asserted.
/// `fields` holds each field's name, C++ type and offset.
pub fn cpp_struct(name: &str, size: usize, fields: &[(&str, String, usize)]) -> String {
    let mut text = format!("struct {name} {{\n");
    for (field, cpp_type, _) in fields {
        text += &format!("  {cpp_type} {field};\n");
    }
    text += &format!("}};\nstatic_assert(sizeof({name}) == {size}, \"size\");\n");
    for (field, _, offset) in fields {
        text +=
            &format!("static_assert(AM_OFFSET_OF({name}, {field}) == {offset}, \"{field}\");\n");
    }
    text
}

/// Declares a kernel's parameter struct. Fields are `bool`, `i32`, `u32`, `i64`, `u64`, `f32`,
/// `View<N>`, `Array<T, N>` or other such structs. The C++ twin has the same names, in namespace `am`.
#[macro_export]
macro_rules! kernel_params {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? }
    ) => {
        $(#[$meta])*
        #[repr(C)]
        #[derive(Debug, Clone, Copy)]
        $vis struct $name {
            $($(#[$field_meta])* pub $field: $type),*
        }

        impl $crate::gpu::Field for $name {
            fn cpp_type() -> String {
                stringify!($name).into()
            }

            fn define(definitions: &mut Vec<String>) {
                $(<$type as $crate::gpu::Field>::define(definitions);)*
                let fields = [$((
                    stringify!($field),
                    <$type as $crate::gpu::Field>::cpp_type(),
                    std::mem::offset_of!(Self, $field),
                )),*];
                let text = $crate::gpu::cpp_struct(stringify!($name), size_of::<Self>(), &fields);
                if !definitions.contains(&text) {
                    definitions.push(text);
                }
            }

            fn write(&self, bytes: &mut [u8]) {
                $($crate::gpu::Field::write(
                    &self.$field,
                    &mut bytes[std::mem::offset_of!(Self, $field)..],
                );)*
            }
        }
    };
}
