//! Holds `src/gpu/hip/api.rs` against the bindings that `hip-sys` generated from AMD's headers.
#![cfg(test)]

#[path = "../../src/gpu/hip/api.rs"]
mod api;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use api::Properties;
use hip_sys::hiprt;

/// What a C caller must know of a type. An enum is its integer, and an opaque struct is `void`.
trait Abi {
    fn describe() -> String;
}

macro_rules! plain_types {
    ($($kind:literal: $($type:ty),+;)*) => {$($(
        impl Abi for $type {
            fn describe() -> String {
                format!("{} {}/{}", $kind, size_of::<Self>(), align_of::<Self>())
            }
        }
    )+)*};
}
plain_types! {
    "signed": i8, i32;
    "unsigned": u8, u32, usize, hiprt::hipError_t, hiprt::hipMemcpyKind, hiprt::hipStreamCaptureMode,
        hiprt::hipStreamCaptureStatus;
    "struct": Properties, hiprt::hipDeviceProp_t;
}

macro_rules! opaque_types {
    ($($type:ty),*) => {$(
        impl Abi for $type {
            fn describe() -> String {
                "void".into()
            }
        }
    )*};
}
opaque_types!(c_void, hiprt::ihipModule_t, hiprt::ihipModuleSymbol_t, hiprt::ihipStream_t);

impl<T: Abi> Abi for *mut T {
    fn describe() -> String {
        format!("*mut {}", T::describe())
    }
}

impl<T: Abi> Abi for *const T {
    fn describe() -> String {
        format!("*const {}", T::describe())
    }
}

/// Functions of as many arguments as there are names, and of every smaller number.
macro_rules! function_types {
    (@one $($argument:ident)*) => {
        impl<R: Abi, $($argument: Abi),*> Abi for unsafe extern "C" fn($($argument),*) -> R {
            fn describe() -> String {
                let arguments: &[String] = &[$($argument::describe()),*];
                format!("({}) -> {}", arguments.join(", "), R::describe())
            }
        }
    };
    () => { function_types!(@one); };
    ($first:ident $($rest:ident)*) => {
        function_types!(@one $first $($rest)*);
        function_types!($($rest)*);
    };
}
function_types!(A B C D E F G H I J K);

fn describe<T: Abi>(_: T) -> String {
    T::describe()
}

#[test]
fn functions_have_the_same_signatures() {
    macro_rules! inferred {
        ($_:ty) => {
            _
        };
    }
    macro_rules! compare {
        ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {$(
            let theirs: unsafe extern "C" fn($(inferred!($argument)),*) -> _ = hiprt::$name;
            let ours = <unsafe extern "C" fn($($argument),*) -> $result>::describe();
            assert_eq!(ours, describe(theirs), stringify!($name));
        )*};
    }
    api::hip_functions!(compare);
}

#[test]
fn constants_have_the_same_values() {
    use hiprt::{hipError_t, hipMemcpyKind, hipStreamCaptureMode, hipStreamCaptureStatus};
    assert_eq!(api::SUCCESS, hipError_t::hipSuccess as u32);
    assert_eq!(api::MEMCPY_HOST_TO_DEVICE, hipMemcpyKind::hipMemcpyHostToDevice as u32);
    assert_eq!(api::MEMCPY_DEVICE_TO_HOST, hipMemcpyKind::hipMemcpyDeviceToHost as u32);
    assert_eq!(api::CAPTURE_MODE_RELAXED, hipStreamCaptureMode::hipStreamCaptureModeRelaxed as u32);
    assert_eq!(api::CAPTURE_STATUS_NONE, hipStreamCaptureStatus::hipStreamCaptureStatusNone as u32);
}

#[test]
fn properties_have_the_same_fields() {
    fn same_type<T>(_: fn(&Properties) -> &T, _: fn(&hiprt::hipDeviceProp_t) -> &T) {}
    macro_rules! compare {
        ($($ours:ident = $theirs:ident),*) => {$(
            assert_eq!(offset_of!(Properties, $ours), offset_of!(hiprt::hipDeviceProp_t, $theirs));
            same_type(|ours| &ours.$ours, |theirs| &theirs.$theirs);
        )*};
    }
    compare!(
        name = name,
        shared_per_block = sharedMemPerBlock,
        compute_units = multiProcessorCount,
        architecture = gcnArchName
    );
}
