//! What Python may ask about drivers, cards and packs: for the command line, tools and tests.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::error::{Error, Result};
use crate::gpu::{self, Backend};
use crate::ops::{UNITS, scan};
use crate::tensor::Vendor;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(kernel_targets, module)?)?;
    module.add_function(wrap_pyfunction!(kernel_units, module)?)?;
    module.add_function(wrap_pyfunction!(set_pack_dir, module)?)?;
    module.add_function(wrap_pyfunction!(read_pack, module)?)?;
    module.add_function(wrap_pyfunction!(describe_backend, module)?)?;
    module.add_function(wrap_pyfunction!(cpu_instructions, module)?)?;
    module.add_function(wrap_pyfunction!(loaded_kernels, module)?)?;
    module.add_function(wrap_pyfunction!(prefer_lean_scan, module)?)?;
    module.add_function(wrap_pyfunction!(host_backend, module)?)?;
    module.add_function(wrap_pyfunction!(set_host_backend, module)?)?;
    module.add_function(wrap_pyfunction!(set_host_device, module)?)
}

fn vendor(backend: &str) -> Result<Vendor> {
    gpu::parse_backend("backend", backend)?
        .ok_or_else(|| Error::value("backend", "have a GPU", backend))
}

/// Every shipped target.
#[pyfunction]
fn kernel_targets(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let describe = |target: &gpu::Target| {
        let entry = PyDict::new(py);
        entry.set_item("name", target.name)?;
        entry.set_item("vendor", gpu::backend_name(Some(target.vendor)))?;
        entry.set_item("family", target.family)?;
        entry.set_item("wave", target.wave)?;
        entry.set_item("matrix", format!("{:?}", target.matrix).to_lowercase())?;
        entry.set_item("shared_limit", target.shared_limit())?;
        entry.set_item("extension", target.extension())?;
        Ok(entry)
    };
    gpu::TARGETS.iter().map(describe).collect()
}

/// A unit's name, its C++ source, and each of its kernels' name and largest block.
type UnitSource = (&'static str, String, Vec<(&'static str, u32)>);

/// The translation units that have an instance on `target`, as it has them.
#[pyfunction]
fn kernel_units(target: &str) -> PyResult<Vec<UnitSource>> {
    let unknown = || Error::value("target", "be one of `kernel_targets()`", target);
    let &gpu::Target { wave, matrix, .. } = gpu::Target::named(target).ok_or_else(unknown)?;
    let describe = |unit: &&gpu::Unit| {
        let kernels =
            unit.kernels_for(wave, matrix).map(|kernel| (kernel.name, kernel.max_threads));
        (unit.name, unit.source(wave, matrix), kernels.collect())
    };
    let is_built = |unit: &&&gpu::Unit| unit.kernels_for(wave, matrix).next().is_some();
    Ok(UNITS.iter().filter(is_built).map(describe).collect())
}

/// For tests: whether every selective scan that fits the lean kernels takes them, or none does.
#[pyfunction]
fn prefer_lean_scan(lean: Option<bool>) {
    scan::prefer_lean(lean);
}

/// Says where the kernel packs are installed.
#[pyfunction]
fn set_pack_dir(folder: PathBuf) {
    gpu::set_pack_dir(folder);
}

/// The name and bytes of each member of a kernel pack.
#[pyfunction]
fn read_pack(py: Python<'_>, path: PathBuf) -> PyResult<Vec<(String, Bound<'_, PyBytes>)>> {
    let members = py.detach(|| gpu::read_pack(&path))?;
    Ok(members.into_iter().map(|(name, bytes)| (name, PyBytes::new(py, &bytes))).collect())
}

/// The runtime of "hip" or "cuda" and its cards. Raises RuntimeError if it has none.
#[pyfunction]
fn describe_backend<'py>(py: Python<'py>, backend: &str) -> PyResult<Bound<'py, PyDict>> {
    let backend = Backend::of(vendor(backend)?)?;
    let describe = |card: &gpu::Card| {
        let (entry, target) = (PyDict::new(py), backend.target(card));
        entry.set_item("name", &card.name)?;
        entry.set_item("architecture", &card.architecture)?;
        entry.set_item("compute_units", card.compute_units)?;
        entry.set_item("target", target.as_ref().ok().map(|target| target.name))?;
        entry.set_item("family", target.as_ref().ok().map(|target| target.family))?;
        entry.set_item("error", target.err().map(|error| error.to_string()))?;
        Ok(entry)
    };
    let (description, runtime) = (PyDict::new(py), backend.runtime());
    description.set_item("path", runtime.path)?;
    description.set_item("version", runtime.version)?;
    description.set_item(
        "devices",
        backend.cards()?.iter().map(describe).collect::<PyResult<Vec<_>>>()?,
    )?;
    Ok(description)
}

/// The vector instructions that the CPU path uses here.
#[pyfunction]
fn cpu_instructions() -> &'static str {
    crate::cpu::simd::level_name()
}

/// The kernels that this process has launched on a GPU.
#[pyfunction]
fn loaded_kernels(backend: &str, ordinal: usize) -> PyResult<Vec<&'static str>> {
    Ok(gpu::open(vendor(backend)?, ordinal)?.loaded_kernels())
}

/// Where host tensors are computed: "cpu", "hip" or "cuda".
#[pyfunction]
fn host_backend() -> PyResult<&'static str> {
    Ok(gpu::backend_name(gpu::host_backend()?))
}

/// Overrides ANYMAMBA_HOST_BACKEND for the whole process.
#[pyfunction]
fn set_host_backend(backend: &str) -> PyResult<()> {
    gpu::set_host_backend(gpu::parse_backend("backend", backend)?);
    Ok(())
}

/// Stages host tensors to another GPU than the first.
#[pyfunction]
fn set_host_device(ordinal: usize) {
    gpu::set_host_device(ordinal);
}
