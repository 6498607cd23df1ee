//! The extension module `anymamba._core`: the only code that names PyO3.

mod array;
mod call;
mod devices;
mod dlpack;
mod eager;
mod torch;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::error::Error;
use crate::operator::Kind;
use crate::ops::OPERATORS;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Type(message) => PyTypeError::new_err(message),
            Error::Value(message) => PyValueError::new_err(message),
            Error::Memory(message) => PyMemoryError::new_err(message),
            Error::Runtime(message) => PyRuntimeError::new_err(message),
        }
    }
}

/// A parameter's name, its kind and whether it may be `None`.
type Description = (&'static str, &'static str, bool);

/// Each operator's name and parameters.
#[pyfunction]
fn operators() -> Vec<(&'static str, Vec<Description>)> {
    let kind = |kind| match kind {
        Kind::In => "in",
        Kind::Out => "out",
        Kind::Bool => "bool",
        Kind::Int => "int",
        Kind::Float => "float",
    };
    let described = OPERATORS.iter().map(|entry| {
        (entry.name, entry.parameters.iter().map(|p| (p.name, kind(p.kind), p.optional)).collect())
    });
    described.collect()
}

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(operators, module)?)?;
    module.add_function(wrap_pyfunction!(call::run, module)?)?;
    module.add_function(wrap_pyfunction!(eager::is_observed, module)?)?;
    module.add_function(wrap_pyfunction!(eager::run_into_new, module)?)?;
    devices::register(module)?;
    Ok(())
}
