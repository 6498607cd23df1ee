//! The HIP runtime's module API.

mod api;
mod library;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use api::Properties;

use super::driver::{Card, Driver, Grid, Handle, Runtime, failure, library_path, text};
use crate::error::{Error, Result};

macro_rules! declare_driver {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The functions of a HIP runtime that is never unloaded.
        #[allow(non_snake_case)]
        pub(super) struct Hip {
            path: String,
            /// Before 5.3 a module's kernel runs at once on a capturing stream, and the graph lacks it.
            captures_launches: bool,
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Hip {
            fn resolve() -> Result<Self> {
                let (library, path) = library::open()?;
                // The runtime starts threads and exit handlers, so it must stay loaded.
                let library = std::mem::ManuallyDrop::new(library);
                let lacks = |name| {
                    Error::Runtime(format!("{path} has no {name}; anymamba needs ROCm 5.2 or later"))
                };
                Ok(Self {
                    // SAFETY: each type is the function's own, as `tests/hip_sys` checks.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| lacks(stringify!($name)))?,)*
                    path,
                    captures_launches: false,
                })
            }
        }
    };
}
api::hip_functions!(declare_driver);

/// Calls a runtime function and turns its status into a `Result`.
macro_rules! call {
    ($hip:ident.$function:ident($($argument:expr),*)) => {
        $hip.check(stringify!($function), ($hip.$function)($($argument),*))
    };
}

impl Hip {
    pub fn load() -> Result<Self> {
        let mut hip = Self::resolve()?;
        // SAFETY: zero is the only flag value.
        let started = unsafe { call!(hip.hipInit(0)) }.and_then(|()| hip.card_count());
        hip.captures_launches = hip.version() >= Some((5, 3));
        let why = match started {
            Ok(0) => "it lists no device".into(),
            Ok(_) => return Ok(hip),
            Err(error) => error.to_string(),
        };
        let Runtime { path, version } = hip.runtime();
        Err(Error::Runtime(format!("HIP {version} at {path} found no usable AMD GPU: {why}")))
    }

    /// Major and minor. Some releases tell their version only when they have a GPU.
    fn version(&self) -> Option<(c_int, c_int)> {
        let mut number = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.hipRuntimeGetVersion(&mut number)) }.ok()?;
        Some((number / 10_000_000, number / 100_000 % 100))
    }

    /// # Safety
    /// `stream` must be null or a live stream.
    #[cold]
    unsafe fn refuse_capture(&self, stream: *mut c_void) -> Result<()> {
        let mut status = api::CAPTURE_STATUS_NONE;
        // SAFETY: the caller's promise, and the other pointer is to a local.
        unsafe { call!(self.hipStreamIsCapturing(stream, &mut status)) }?;
        if status == api::CAPTURE_STATUS_NONE {
            return Ok(());
        }
        Err(Error::Runtime("graph capture needs ROCm 5.3 or later".into()))
    }

    #[inline]
    fn check(&self, call: &str, status: u32) -> Result<()> {
        if status == api::SUCCESS { Ok(()) } else { Err(self.explain(call, status)) }
    }

    #[cold]
    fn explain(&self, call: &str, status: u32) -> Error {
        // SAFETY: neither call takes a pointer, and the name is null or a static C string.
        let name = unsafe {
            // Left uncollected, our error would be raised again by torch's next launch.
            (self.hipGetLastError)();
            let name = (self.hipGetErrorName)(status);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        failure(call, status, &name.to_string_lossy())
    }
}

impl Driver for Hip {
    fn runtime(&self) -> Runtime {
        let version = match self.version() {
            Some((major, minor)) => format!("{major}.{minor}"),
            None => "of unknown version".into(),
        };
        let path = library_path(self.hipInit as *const c_void);
        Runtime { path: path.unwrap_or_else(|| self.path.clone()), version }
    }

    fn card_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.hipGetDeviceCount(&mut count)) }.map(|()| count as usize)
    }

    fn card(&self, ordinal: usize) -> Result<Card> {
        // SAFETY: `Properties` is plain data. The room behind the first keeps a runtime that
        // changed the struct from writing over our stack; its card then gets no target.
        let [properties, ..] = unsafe {
            let mut room: [Properties; 4] = std::mem::zeroed();
            call!(self.hipGetDeviceProperties(room.as_mut_ptr(), ordinal as c_int))?;
            room
        };
        let mut architecture = text(&properties.architecture);
        architecture.truncate(architecture.find(':').unwrap_or(architecture.len()));
        // From gfx1010 on HIP counts workgroup processors: two compute units with one LDS.
        let paired = architecture.len() > "gfx942".len();
        Ok(Card {
            name: text(&properties.name),
            architecture,
            compute_units: properties.compute_units as u32,
            shared_per_block: properties.shared_per_block,
            shared_per_unit: properties.shared_per_block << usize::from(paired),
        })
    }

    fn context(&self, ordinal: usize) -> Result<Handle> {
        Ok(Handle(ordinal))
    }

    fn current_context(&self) -> Result<Handle> {
        let mut ordinal = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.hipGetDevice(&mut ordinal)) }.map(|()| Handle(ordinal as usize))
    }

    fn set_context(&self, context: Handle) -> Result<()> {
        // SAFETY: the runtime checks the ordinal.
        unsafe { call!(self.hipSetDevice(context.0 as c_int)) }
    }

    fn outside_capture(&self, work: &mut dyn FnMut() -> Result<Handle>) -> Result<Handle> {
        let mut mode = api::CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let mut exchange = || unsafe { call!(self.hipThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let result = work();
        exchange().and(result)
    }

    fn load_module(&self, image: Vec<u8>) -> Result<Handle> {
        let mut module = null_mut();
        // SAFETY: the image is a whole ELF file, which tells its own size.
        unsafe { call!(self.hipModuleLoadData(&mut module, image.as_ptr().cast())) }?;
        // The runtime keeps a pointer to the image, not a copy.
        image.leak();
        Ok(Handle(module as usize))
    }

    fn function(&self, module: Handle, name: &CStr, _shared: usize) -> Result<Handle> {
        let mut function = null_mut();
        // SAFETY: modules are never unloaded, and the pointers are to a local and a C string.
        unsafe { call!(self.hipModuleGetFunction(&mut function, module.0 as _, name.as_ptr())) }?;
        Ok(Handle(function as usize))
    }

    fn max_blocks(&self, threads: u32) -> u32 {
        // A dispatch packet counts its threads in 32 bits.
        (u32::MAX / threads.max(1)).min(i32::MAX as u32)
    }

    unsafe fn launch(
        &self,
        function: Handle,
        grid: Grid,
        argument: &[u8],
        stream: usize,
    ) -> Result<()> {
        let Grid { blocks, threads, shared, .. } = grid;
        let mut arguments = [argument.as_ptr().cast_mut().cast::<c_void>()];
        let (function, stream) = (function.0 as *mut c_void, stream as *mut c_void);
        let arguments = arguments.as_mut_ptr();
        if !self.captures_launches {
            // SAFETY: the caller's promise.
            unsafe { self.refuse_capture(stream) }?;
        }
        // SAFETY: the caller's promise. The runtime copies the argument before it returns.
        unsafe {
            call!(self.hipModuleLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared,
                stream,
                arguments,
                null_mut()
            ))
        }
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut address = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.hipMalloc(&mut address, bytes)) }.map(|()| address as usize)
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.hipFree(address as _)) }
    }

    unsafe fn upload(&self, device: usize, host: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.hipMemcpy(device as _, host.cast(), bytes, api::MEMCPY_HOST_TO_DEVICE))
        }
    }

    unsafe fn download(&self, host: *mut u8, device: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.hipMemcpy(host.cast(), device as _, bytes, api::MEMCPY_DEVICE_TO_HOST))
        }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: null names the default stream.
        unsafe { call!(self.hipStreamSynchronize(null_mut())) }
    }
}
