//! Where calls on host tensors are computed: on the CPU, or staged to a GPU.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, Result};
use crate::tensor::Vendor;

const VARIABLE: &str = "ANYMAMBA_HOST_BACKEND";
const BACKENDS: [(&str, Option<Vendor>); 3] =
    [("cpu", None), ("hip", Some(Vendor::Amd)), ("cuda", Some(Vendor::Nvidia))];

/// An index into `BACKENDS`, or past them until the environment has been read.
static CHOICE: AtomicU8 = AtomicU8::new(u8::MAX);
static ORDINAL: AtomicUsize = AtomicUsize::new(0);

/// The vendor that host tensors are staged to, if any.
pub fn host_backend() -> Result<Option<Vendor>> {
    if let Some(&(_, vendor)) = BACKENDS.get(usize::from(CHOICE.load(Relaxed))) {
        return Ok(vendor);
    }
    let value = std::env::var_os(VARIABLE).unwrap_or_default();
    let name = if value.is_empty() { "cpu".into() } else { value.to_string_lossy() };
    let vendor = parse_backend(VARIABLE, &name)?;
    set_host_backend(vendor);
    Ok(vendor)
}

/// Overrides the environment, for the whole process.
pub fn set_host_backend(vendor: Option<Vendor>) {
    CHOICE.store(index(vendor) as u8, Relaxed);
}

/// The ordinal of the GPU that host tensors are staged to.
pub fn host_device() -> usize {
    ORDINAL.load(Relaxed)
}

pub fn set_host_device(ordinal: usize) {
    ORDINAL.store(ordinal, Relaxed);
}

/// The vendor of the back end `name`, which was given as `argument`.
pub fn parse_backend(argument: &str, name: &str) -> Result<Option<Vendor>> {
    let found = BACKENDS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    let unknown = || Error::value(argument, "be cpu, hip or cuda", format!("{name:?}"));
    found.map(|&(_, vendor)| vendor).ok_or_else(unknown)
}

pub fn backend_name(vendor: Option<Vendor>) -> &'static str {
    BACKENDS[index(vendor)].0
}

fn index(vendor: Option<Vendor>) -> usize {
    vendor.map_or(0, |vendor| 1 + vendor as usize)
}
