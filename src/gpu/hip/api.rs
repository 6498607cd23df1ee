//! Our declarations of the HIP runtime, which hold from ROCm 5.2 to 7.x.
//!
//! `hip-sys` would link the runtime, so that the wheel imported nowhere else. `tests/hip_sys`
//! includes this file instead, and holds every line against that crate.

use std::ffi::{c_char, c_int};

pub const SUCCESS: u32 = 0;
pub const MEMCPY_HOST_TO_DEVICE: u32 = 1;
pub const MEMCPY_DEVICE_TO_HOST: u32 = 2;
pub const CAPTURE_MODE_RELAXED: u32 = 2;
pub const CAPTURE_STATUS_NONE: u32 = 0;

/// What the symbol `hipGetDeviceProperties` fills in. ROCm 6 gave its larger struct to a new
/// symbol, `hipGetDevicePropertiesR0600`, and kept this one.
#[repr(C, align(8))]
pub struct Properties {
    pub name: [c_char; 256],
    _total_memory: usize,
    pub shared_per_block: usize,
    _limits: [u8; 64],
    pub compute_units: c_int,
    _features: [u8; 56],
    /// Such as `gfx942:sramecc+:xnack-`.
    pub architecture: [c_char; 256],
    _rest: [u8; 140],
}

/// Passes the functions that we call to the macro `$consumer`.
macro_rules! hip_functions {
    ($consumer:ident) => {
        $consumer! {
            hipInit(c_uint) -> u32;
            hipRuntimeGetVersion(*mut c_int) -> u32;
            hipGetErrorName(u32) -> *const c_char;
            hipGetLastError() -> u32;
            hipGetDeviceCount(*mut c_int) -> u32;
            hipGetDeviceProperties(*mut Properties, c_int) -> u32;
            hipGetDevice(*mut c_int) -> u32;
            hipSetDevice(c_int) -> u32;
            hipThreadExchangeStreamCaptureMode(*mut u32) -> u32;
            hipModuleLoadData(*mut *mut c_void, *const c_void) -> u32;
            hipModuleGetFunction(*mut *mut c_void, *mut c_void, *const c_char) -> u32;
            hipModuleLaunchKernel(
                *mut c_void, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint,
                *mut c_void, *mut *mut c_void, *mut *mut c_void
            ) -> u32;
            hipMalloc(*mut *mut c_void, usize) -> u32;
            hipFree(*mut c_void) -> u32;
            hipMemcpy(*mut c_void, *const c_void, usize, u32) -> u32;
            hipStreamIsCapturing(*mut c_void, *mut u32) -> u32;
            hipStreamSynchronize(*mut c_void) -> u32;
        }
    };
}
pub(crate) use hip_functions;
