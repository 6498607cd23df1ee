//! Finding the HIP runtime.
//!
//! A ROCm build of torch brings its own copy, and its streams and memory mean nothing to another.
//! So a copy that is already loaded always comes first.

use std::error::Error as _;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::error::{Error, Result};

#[cfg(not(windows))]
const NAMES: [&str; 4] =
    ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"];
#[cfg(windows)]
const NAMES: [&str; 3] = ["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"];

/// The library, and the name that it was opened by.
pub(super) fn open() -> Result<(Library, String)> {
    if let Some(found) = already_loaded() {
        return Ok(found);
    }
    let mut broken = None;
    for path in candidates() {
        let name = path.display().to_string();
        // SAFETY: loading AMD's runtime runs only its own initialisers.
        match unsafe { Library::new(&path) } {
            Ok(library) => return Ok((library, name)),
            Err(error) => {
                let why = error.source().map_or_else(|| error.to_string(), ToString::to_string);
                // Another library's name in front means that this one exists and lacks that one.
                if path.is_file() || (why.starts_with("lib") && !why.starts_with(&name)) {
                    broken.get_or_insert(format!("the HIP runtime {name} does not load: {why}"));
                }
            }
        }
    }
    let absent = "no HIP runtime (libamdhip64) was found; install a ROCm build of torch, or install \
                  ROCm and set ROCM_PATH";
    Err(Error::Runtime(broken.unwrap_or_else(|| absent.into())))
}

fn candidates() -> impl Iterator<Item = PathBuf> {
    let subfolder = if cfg!(windows) { "bin" } else { "lib" };
    let roots = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(std::env::var_os);
    let chosen =
        roots.filter(|root| !root.is_empty()).map(move |root| Path::new(&root).join(subfolder));
    // A bare name leaves the search to the system's loader.
    let usual = [PathBuf::new(), PathBuf::from("/opt/rocm/lib")];
    chosen.chain(usual).flat_map(|folder| NAMES.map(|name| folder.join(name)))
}

/// torch's copy is not on the loader's path, and its file name is not its soname, so asking for
/// it by name would miss it.
#[cfg(target_os = "linux")]
fn already_loaded() -> Option<(Library, String)> {
    use std::ffi::{CStr, OsStr, c_int, c_void};
    use std::os::unix::ffi::OsStrExt;

    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and `paths` is the vector below.
        let (name, paths) = unsafe { ((*info).dlpi_name, &mut *paths.cast::<Vec<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: a name that is not null is a C string.
            paths.push(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into());
        }
        0
    }

    let mut paths: Vec<PathBuf> = Vec::new();
    // SAFETY: `visit` expects this vector, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut paths).cast()) };
    let is_hip =
        |path: &PathBuf| path.file_name().is_some_and(|n| n.as_bytes().starts_with(b"libamdhip64"));
    let is_torchs =
        |path: &PathBuf| path.parent().is_some_and(|folder| folder.ends_with("torch/lib"));
    let path = paths.into_iter().filter(is_hip).min_by_key(|path| !is_torchs(path))?;
    let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD;
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
    let library = unsafe { libloading::os::unix::Library::open(Some(&path), flags) };
    Some((library.ok()?.into(), path.display().to_string()))
}

#[cfg(windows)]
fn already_loaded() -> Option<(Library, String)> {
    NAMES.into_iter().find_map(|name| {
        let library = libloading::os::windows::Library::open_already_loaded(name).ok()?;
        Some((library.into(), name.into()))
    })
}

#[cfg(not(any(target_os = "linux", windows)))]
fn already_loaded() -> Option<(Library, String)> {
    None
}
