//! What we ask of torch, through Python: we never link it, and never import it ourselves.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple, PyType};

use super::dlpack::{Exchange, view_of_capsule};
use crate::error::Result;
use crate::tensor::{DType, Location, Tensor, Vendor};

/// Real allocations mostly lie above this address, and offsets from a null pointer below it.
const SUSPECT_ADDRESS: usize = 1 << 40;

/// Functions of `torch._C`, each true while something records or redirects torch's calls.
const OBSERVERS: [&str; 4] = [
    "_len_torch_dispatch_stack",
    "_is_torch_function_mode_enabled",
    "_are_functorch_transforms_active",
    "_is_tracing",
];

pub struct Torch {
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    /// `torch._C`.
    native: Py<PyAny>,
    /// From torch 2.10.
    exchange: Option<Exchange>,
    /// From torch 2.5, `_increment_version` takes a list and skips inference tensors.
    bumps_lists: bool,
    /// The functions of `OBSERVERS`.
    observers: Vec<Py<PyAny>>,
    is_grad_enabled: Py<PyAny>,
    /// `torch.autograd.forward_ad`.
    forward_ad: Py<PyAny>,
    is_neg: Py<PyAny>,
    increment_version: Py<PyAny>,
    empty_like: Py<PyAny>,
    /// What compiled code allocates with on the current GPU, past the dispatcher, and the function
    /// that names that GPU.
    direct_allocator: Option<[Py<PyAny>; 2]>,
}

impl Torch {
    /// torch, if the program has imported it.
    pub fn imported(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        if let Some(torch) = TORCH.get(py) {
            return Ok(Some(torch));
        }
        let module = py.import("sys")?.getattr("modules")?.call_method1("get", ("torch",))?;
        if module.is_none() {
            return Ok(None);
        }
        TORCH.get_or_try_init(py, || Self::new(&module)).map(Some)
    }

    fn new(module: &Bound<'_, PyAny>) -> PyResult<Self> {
        let tensor = module.getattr("Tensor")?.cast_into::<PyType>()?;
        let native = module.getattr("_C")?;
        let find = |path: &str| {
            let found = path.split('.').try_fold(module.clone(), |from, name| from.getattr(name));
            found.map(Bound::unbind)
        };
        let observers = OBSERVERS.iter().map(|name| find(&format!("_C.{name}")));
        let direct = find("_C._dynamo.guards._empty_strided_cuda").ok();
        Ok(Self {
            observers: observers.collect::<PyResult<_>>()?,
            is_grad_enabled: find("is_grad_enabled")?,
            forward_ad: find("autograd.forward_ad")?,
            is_neg: find("Tensor.is_neg")?,
            increment_version: find("_C._increment_version")?,
            empty_like: find("empty_like")?,
            direct_allocator: direct.zip(find("_C._cuda_getDevice").ok()).map(Into::into),
            exchange: Exchange::of(&tensor),
            tensor: tensor.unbind(),
            parameter: module.getattr("nn")?.getattr("Parameter")?.cast_into::<PyType>()?.unbind(),
            bumps_lists: native
                .call_method1("_increment_version", (PyList::empty(module.py()),))
                .is_ok(),
            native: native.unbind(),
        })
    }

    /// Whether `object` is a `Tensor` or a `Parameter`, and no subclass of them.
    pub fn is_plain(&self, object: &Bound<'_, PyAny>) -> bool {
        let class = object.get_type_ptr().cast();
        class == self.tensor.as_ptr() || class == self.parameter.as_ptr()
    }

    pub fn is_tensor(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(self.is_plain(object) || object.is_instance(self.tensor.bind(object.py()))?)
    }

    pub fn is_observed(&self, py: Python<'_>) -> PyResult<bool> {
        for observer in &self.observers {
            if observer.bind(py).call0()?.is_truthy()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether autograd, forward or backward, follows the plain tensors among `arguments`.
    pub fn differentiates(&self, arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let py = arguments.py();
        if self.is_grad_enabled.bind(py).call0()?.is_truthy()? {
            for object in arguments.iter_borrowed() {
                if self.is_plain(&object)
                    && object.getattr(intern!(py, "requires_grad"))?.is_truthy()?
                {
                    return Ok(true);
                }
            }
        }
        Ok(self.forward_ad.bind(py).getattr(intern!(py, "_current_level"))?.extract::<i64>()? >= 0)
    }

    /// `torch.empty_like` of a plain tensor and its `view`, while nothing observes torch.
    pub fn empty_like<'py>(
        &self,
        object: &Bound<'py, PyAny>,
        view: &Tensor,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = object.py();
        if let (Some([empty, current]), Location::Gpu(Vendor::Nvidia, ordinal)) =
            (&self.direct_allocator, view.location())
            && let [batch, dim] = *view.shape()
            && view.strides()[1] == 1
            && (batch == 1 || view.strides()[0] >= dim as isize)
            && current.bind(py).call0()?.extract::<i64>()? == i64::from(ordinal)
        {
            let dtype = object.getattr(intern!(py, "dtype"))?;
            return empty.bind(py).call1(((batch, dim), (dim, 1), dtype));
        }
        self.empty_like.bind(py).call1((object,))
    }

    /// A view of `object`, for which `is_tensor` holds, valid while the caller holds it.
    /// The outer error is torch's own refusal to export it.
    pub fn view(&self, name: &'static str, object: &Bound<'_, PyAny>) -> PyResult<Result<Tensor>> {
        let py = object.py();
        let view = match self.exchange {
            // SAFETY: `object` is a torch tensor, and the table is that class's.
            Some(exchange) => unsafe { exchange.view(name, object)? },
            None => {
                let capsule =
                    self.native.bind(py).call_method1(intern!(py, "_to_dlpack"), (object,))?;
                view_of_capsule(name, &capsule)?
            }
        };
        // A slice of freed storage exports its offset from a null pointer. Storage that has only
        // shrunk shows no sign, and asking costs too much of a GPU call's few microseconds.
        if let Ok(tensor) = &view
            && (tensor.location() == Location::Host || tensor.address() < SUSPECT_ADDRESS)
            && !tensor.is_empty()
        {
            let storage = object.call_method0(intern!(py, "untyped_storage"))?;
            let bytes: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
            let offset: usize = object.call_method0(intern!(py, "storage_offset"))?.extract()?;
            if bytes < offset * tensor.dtype().size() + tensor.span().len() {
                return Ok(Err(super::call::no_storage(name)));
            }
        }
        Ok(view)
    }

    /// Whether the memory holds the values as they are, with no negation or conjugation pending.
    pub fn is_resolved(&self, object: &Bound<'_, PyAny>, dtype: DType) -> PyResult<bool> {
        let py = object.py();
        let pending = self.is_neg.bind(py).call1((object,))?.is_truthy()?
            || dtype == DType::C64 && object.call_method0(intern!(py, "is_conj"))?.is_truthy()?;
        Ok(!pending)
    }

    pub fn stream(&self, py: Python<'_>, vendor: Vendor, ordinal: usize) -> PyResult<usize> {
        // torch's table has its answer under `#ifdef USE_CUDA`, and else gives the null stream with
        // no error. On ROCm we ask what torch's own generated code asks.
        if let (Some(exchange), Vendor::Nvidia) = (self.exchange, vendor) {
            return exchange.stream(py, vendor, ordinal);
        }
        let getter = intern!(py, "_cuda_getCurrentRawStream");
        self.native.bind(py).call_method1(getter, (ordinal,))?.extract()
    }

    pub fn threads(&self, py: Python<'_>) -> PyResult<usize> {
        self.native.bind(py).call_method0(intern!(py, "get_num_threads"))?.extract()
    }

    /// Tells autograd that these tensors changed, so that it refuses a stale saved copy.
    pub fn bump_versions(&self, py: Python<'_>, tensors: &[Bound<'_, PyAny>]) -> PyResult<()> {
        let bump = self.increment_version.bind(py);
        if self.bumps_lists {
            return bump.call1((PyList::new(py, tensors)?,)).map(drop);
        }
        for tensor in tensors {
            if !tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
                bump.call1((tensor,))?;
            }
        }
        Ok(())
    }
}
