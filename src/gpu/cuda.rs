//! The CUDA driver API, through `cudarc`.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*, CUresult};

use super::driver::{Card, Driver, Grid, Handle, Runtime, failure, library_path, text};
use crate::error::{Error, Result};

/// Our cubins come from a 12.x compiler.
const OLDEST_VERSION: c_int = 12_000;
/// Older drivers cannot capture an overlapped launch in a graph.
const OVERLAP_VERSION: c_int = 12_030;
/// Dynamic shared memory beyond this needs an opt-in.
const DEFAULT_SHARED: usize = 48 << 10;

/// Calls a driver function and turns its status into a `Result`.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

#[inline]
fn check(call: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(explain(call, status)) }
}

#[cold]
fn explain(call: &str, status: CUresult) -> Error {
    let mut name = null();
    // SAFETY: the driver sets `name` to null or to a static C string.
    let name = unsafe {
        sys::cuGetErrorName(status, &mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    let error = failure(call, status as u32, &name.to_string_lossy());
    let advice = match status {
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            "this card needs NVIDIA driver 575 or later"
        }
        CUresult::CUDA_ERROR_NOT_INITIALIZED => "was this process forked after it used the GPU?",
        CUresult::CUDA_ERROR_STUB_LIBRARY => "take the toolkit's stubs folder off LD_LIBRARY_PATH",
        _ => return error,
    };
    Error::Runtime(format!("{error}; {advice}"))
}

/// Proof that the driver library is loaded and initialised.
pub(super) struct Cuda {
    version: c_int,
}

impl Cuda {
    pub fn load() -> Result<Self> {
        // SAFETY: loading NVIDIA's driver runs only its own initialisers.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::Runtime("no NVIDIA driver (libcuda) was found".into()));
        }
        let mut version = 0;
        // SAFETY: the library is present, and the pointer is to a local.
        unsafe { call!(cuDriverGetVersion(&mut version)) }?;
        let cuda = Self { version };
        let Runtime { path, version: found } = cuda.runtime();
        if version < OLDEST_VERSION {
            let needed = "anymamba needs CUDA 12.0 (driver 525) or later";
            return Err(Error::Runtime(format!("{path} supports CUDA {found}; {needed}")));
        }
        // SAFETY: the library is present.
        unsafe { call!(cuInit(0)) }
            .map_err(|why| Error::Runtime(format!("{path} found no usable NVIDIA GPU: {why}")))?;
        Ok(cuda)
    }

    fn device(&self, ordinal: usize) -> Result<sys::CUdevice> {
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGet(&mut device, ordinal as c_int)) }.map(|()| device)
    }
}

impl Driver for Cuda {
    fn runtime(&self) -> Runtime {
        // SAFETY: the library is present, and the symbol is only located, not called.
        let symbol = unsafe { sys::culib().get::<*const c_void>(b"cuInit\0") };
        let path = symbol.ok().and_then(|symbol| library_path(*symbol));
        Runtime {
            path: path.unwrap_or_else(|| "nvcuda.dll".into()),
            version: format!("{}.{}", self.version / 1000, self.version % 1000 / 10),
        }
    }

    fn card_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetCount(&mut count)) }.map(|()| count as usize)
    }

    fn card(&self, ordinal: usize) -> Result<Card> {
        let device = self.device(ordinal)?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }
                .map(|()| value as usize)
        };
        let mut name = [0; 256];
        // SAFETY: the length is the buffer's.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int, device)) }?;
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let opt_in = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        Ok(Card {
            name: text(&name),
            architecture: format!("sm_{major}{minor}"),
            compute_units: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32,
            shared_per_block: opt_in.max(DEFAULT_SHARED),
            shared_per_unit: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
        })
    }

    fn context(&self, ordinal: usize) -> Result<Handle> {
        let (device, mut context) = (self.device(ordinal)?, null_mut());
        // SAFETY: the pointer is to a local. The context is never released.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        Ok(Handle(context as usize))
    }

    fn current_context(&self) -> Result<Handle> {
        let mut context = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuCtxGetCurrent(&mut context)) }.map(|()| Handle(context as usize))
    }

    fn set_context(&self, context: Handle) -> Result<()> {
        // SAFETY: the handle is null or a context that the driver gave us.
        unsafe { call!(cuCtxSetCurrent(context.0 as sys::CUcontext)) }
    }

    fn outside_capture(&self, work: &mut dyn FnMut() -> Result<Handle>) -> Result<Handle> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let mut exchange = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let result = work();
        exchange().and(result)
    }

    fn load_module(&self, mut image: Vec<u8>) -> Result<Handle> {
        // PTX is read as a C string.
        image.push(0);
        let mut module = null_mut();
        // SAFETY: the image is a whole cubin or terminated PTX, which the driver copies.
        unsafe { call!(cuModuleLoadData(&mut module, image.as_ptr().cast())) }?;
        // Under lazy loading the driver may come back to the image.
        image.leak();
        Ok(Handle(module as usize))
    }

    fn function(&self, module: Handle, name: &CStr, shared: usize) -> Result<Handle> {
        let mut function = null_mut();
        // SAFETY: modules are never unloaded, and the pointers are to a local and a C string.
        unsafe { call!(cuModuleGetFunction(&mut function, module.0 as _, name.as_ptr())) }?;
        if shared > DEFAULT_SHARED {
            let mut fixed = 0;
            // SAFETY: the function was just found, and the pointer is to a local.
            unsafe {
                call!(cuFuncGetAttribute(
                    &mut fixed,
                    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                    function
                ))?;
                let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                call!(cuFuncSetAttribute(function, limit, shared as c_int - fixed))?;
            }
        }
        Ok(Handle(function as usize))
    }

    fn max_blocks(&self, _threads: u32) -> u32 {
        i32::MAX as u32
    }

    unsafe fn launch(
        &self,
        function: Handle,
        grid: Grid,
        argument: &[u8],
        stream: usize,
    ) -> Result<()> {
        // SAFETY: the attribute is plain data, and 0 is one of its ids.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared,
            hStream: stream as sys::CUstream,
            attrs: &mut overlap,
            numAttrs: u32::from(grid.may_start_early && self.version >= OVERLAP_VERSION),
        };
        let mut arguments = [argument.as_ptr().cast_mut().cast::<c_void>()];
        // SAFETY: the caller's promise. The driver copies the argument before it returns.
        unsafe {
            call!(cuLaunchKernelEx(&config, function.0 as _, arguments.as_mut_ptr(), null_mut()))
        }
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }.map(|()| address as usize)
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemFree_v2(address as u64)) }
    }

    unsafe fn upload(&self, device: usize, host: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemcpyHtoD_v2(device as u64, host.cast(), bytes)) }
    }

    unsafe fn download(&self, host: *mut u8, device: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemcpyDtoH_v2(host.cast(), device as u64, bytes)) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: null names the default stream.
        unsafe { call!(cuStreamSynchronize(null_mut())) }
    }
}
