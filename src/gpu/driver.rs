//! What anymamba needs of a vendor's driver. Drivers are found at run time and never linked.

use std::ffi::{CStr, c_char, c_void};

use crate::error::{Error, Result};

/// An opaque context, module or function. Drivers let any thread use them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Handle(pub usize);

/// The library that a driver runs through.
#[derive(Debug, Clone)]
pub struct Runtime {
    pub path: String,
    pub version: String,
}

/// A GPU as its driver describes it.
#[derive(Debug, Clone)]
pub struct Card {
    pub name: String,
    /// Such as `gfx942` or `sm_86`.
    pub architecture: String,
    pub compute_units: u32,
    pub shared_per_block: usize,
    pub shared_per_unit: usize,
}

/// A one-dimensional grid.
#[derive(Debug, Clone, Copy)]
pub(super) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub shared: u32,
    /// Whether the kernel itself waits for the one before it in the stream.
    pub may_start_early: bool,
}

/// Modules, functions and memory belong to the calling thread's current context.
pub(super) trait Driver: Send + Sync {
    fn runtime(&self) -> Runtime;
    fn card_count(&self) -> Result<usize>;
    fn card(&self, ordinal: usize) -> Result<Card>;

    /// The context that torch uses on a card.
    fn context(&self, ordinal: usize) -> Result<Handle>;
    fn current_context(&self) -> Result<Handle>;
    fn set_context(&self, context: Handle) -> Result<()>;

    /// Runs `work`, which may make calls that a graph capture in progress would otherwise refuse.
    fn outside_capture(&self, work: &mut dyn FnMut() -> Result<Handle>) -> Result<Handle>;
    /// Loads a code object for the rest of the process's life.
    fn load_module(&self, image: Vec<u8>) -> Result<Handle>;
    /// Finds a kernel, and lets it use `shared` bytes of dynamic shared memory.
    fn function(&self, module: Handle, name: &CStr, shared: usize) -> Result<Handle>;

    /// The most blocks of `threads` threads that one launch may have.
    fn max_blocks(&self, threads: u32) -> u32;
    /// # Safety
    /// `argument` must be the function's one argument, and the memory that it names must be valid.
    unsafe fn launch(
        &self,
        function: Handle,
        grid: Grid,
        argument: &[u8],
        stream: usize,
    ) -> Result<()>;

    /// Device memory aligned to 256 bytes. It and the calls below serve the default stream.
    fn allocate(&self, bytes: usize) -> Result<usize>;
    /// # Safety
    /// `address` must come from `allocate`, and must not be used again.
    unsafe fn free(&self, address: usize) -> Result<()>;
    /// # Safety
    /// `host` must be readable, and `device` from `allocate`, for `bytes` bytes.
    unsafe fn upload(&self, device: usize, host: *const u8, bytes: usize) -> Result<()>;
    /// # Safety
    /// `host` must be writable, and `device` from `allocate`, for `bytes` bytes.
    unsafe fn download(&self, host: *mut u8, device: usize, bytes: usize) -> Result<()>;
    fn synchronize(&self) -> Result<()>;
}

/// A failed driver call. Both vendors number their errors alike.
#[cold]
pub(super) fn failure(call: &str, code: u32, name: &str) -> Error {
    const OUT_OF_MEMORY: u32 = 2;
    let message = format!("{call} failed with {name} ({code})");
    if code == OUT_OF_MEMORY { Error::Memory(message) } else { Error::Runtime(message) }
}

/// The text before the first NUL of a fixed-size C string.
pub(super) fn text(chars: &[c_char]) -> String {
    let bytes: Vec<u8> = chars.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&b| b != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The file of the loaded library that holds `symbol`.
#[cfg(unix)]
pub(super) fn library_path(symbol: *const c_void) -> Option<String> {
    // SAFETY: `Dl_info` is plain data; `dladdr` only compares `symbol`, and on success gives a C
    // string that lives as long as the library, which is never closed.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(symbol, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned())
    }
}

#[cfg(not(unix))]
pub(super) fn library_path(_symbol: *const c_void) -> Option<String> {
    None
}
