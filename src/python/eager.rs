//! A decode step's whole eager call: what Python would ask of torch first, its output, its launch.
//!
//! Such a step's kernel takes less time than the interpreter would spend on those.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::call::Call;
use super::torch::Torch;

/// Whether a mode, a transform or the tracer is recording torch's calls, and would miss ours.
#[pyfunction]
pub fn is_observed(py: Python<'_>) -> PyResult<bool> {
    Torch::imported(py)?.map_or(Ok(false), |torch| torch.is_observed(py))
}

/// Runs `operator` on `arguments` and on a new last one like the first, which it returns.
///
/// Returns `None`, having done nothing, if the first is no plain torch tensor or the call needs
/// torch's dispatcher or its autograd.
#[pyfunction]
pub fn run_into_new<'py>(
    operator: &str,
    caller: &str,
    arguments: &Bound<'py, PyTuple>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = arguments.py();
    let Some(torch) = Torch::imported(py)? else { return Ok(None) };
    let first = arguments.get_item(0)?;
    if !torch.is_plain(&first) || torch.differentiates(arguments)? {
        return Ok(None);
    }
    Call::guarded(py, operator, caller, false, |mut call| {
        call.take_all(arguments, 1)?;
        let out = torch.empty_like(&first, call.first())?;
        call.take_new(&out)?;
        call.run(arguments).map(|()| out)
    })
}
