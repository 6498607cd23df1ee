//! One call from Python: take the arguments in, check them, and run on their device.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use numpy::PyUntypedArray;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::array;
use super::dlpack::Exchange;
use super::torch::Torch;
use crate::cpu::pages;
use crate::error::{Error, Result};
use crate::gpu::{self, Scratch};
use crate::operator::{Entry, Kind, Parameter, Problem, Value};
use crate::ops::OPERATORS;
use crate::tensor::{Location, Tensor, Vendor};

pub fn unsupported_dtype(name: &str, got: impl Display) -> Error {
    let expected = "be float32, float16 or bfloat16 (int32 or int64 if it holds indices)";
    Error::kind(name, expected, got)
}

pub fn no_storage(name: &str) -> Error {
    Error::value(
        name,
        "have memory of its own",
        "a tensor whose storage is freed, shrunk or not real",
    )
}

/// Why a call did not run.
pub enum Stop {
    /// A tensor needs torch's dispatcher: a subclass, a meta tensor or a lazily negated view.
    Indirect(Error),
    Refused(Error),
    /// Python's own exception, such as torch's out-of-memory error, which must keep its type.
    Raised(PyErr),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

type Step<T> = std::result::Result<T, Stop>;

/// The arguments of one call. Their views are valid because the caller's tuple holds the objects.
pub struct Call<'py> {
    py: Python<'py>,
    entry: &'static Entry,
    torch: Option<&'static Torch>,
    /// Whether torch's dispatcher has already seen this call.
    dispatched: bool,
    values: Vec<Value>,
    written: Vec<Bound<'py, PyAny>>,
}

impl<'py> Call<'py> {
    /// Makes a call of `operator` by `steps`; errors speak of the public function `caller`.
    ///
    /// Unless `dispatched`, returns `None`, having done nothing, if the call must go through
    /// torch's dispatcher.
    pub fn guarded<T>(
        py: Python<'py>,
        operator: &str,
        caller: &str,
        dispatched: bool,
        steps: impl FnOnce(Self) -> Step<T>,
    ) -> PyResult<Option<T>> {
        let Some(entry) = OPERATORS.iter().find(|entry| entry.name == operator) else {
            return Err(Error::value("operator", "be one of `operators()`", operator).into());
        };
        let (torch, values) = (Torch::imported(py)?, Vec::with_capacity(entry.parameters.len()));
        if let Some(torch) = torch.filter(|_| !dispatched)
            && torch.is_observed(py)?
        {
            return Ok(None);
        }
        let call = Self { py, entry, torch, dispatched, values, written: Vec::new() };
        let outcome = catch_unwind(AssertUnwindSafe(|| steps(call))).unwrap_or_else(|_| {
            Err(Error::Runtime("internal error; please report it with the message above".into())
                .into())
        });
        match outcome {
            Ok(result) => Ok(Some(result)),
            Err(Stop::Indirect(_)) if !dispatched => Ok(None),
            Err(Stop::Indirect(error) | Stop::Refused(error)) => Err(error.within(caller).into()),
            Err(Stop::Raised(error)) => Err(error),
        }
    }

    /// Takes `arguments`, which are all the operator's but the last `left`.
    pub fn take_all(&mut self, arguments: &Bound<'py, PyTuple>, left: usize) -> Step<()> {
        let Entry { name, parameters, .. } = self.entry;
        if arguments.len() + left != parameters.len() {
            let expected = format!("get {} arguments", parameters.len() - left);
            return Err(Error::kind(name, expected, arguments.len()).into());
        }
        for (parameter, object) in parameters.iter().zip(arguments.iter_borrowed()) {
            let value = self.take(parameter, &object)?;
            self.values.push(value);
        }
        Ok(())
    }

    /// The view of the first argument.
    pub fn first(&self) -> &Tensor {
        self.values[0].tensor().expect("an operator's first argument is a tensor")
    }

    /// Takes the next output, a torch tensor that was just made, and that autograd has not saved.
    pub fn take_new(&mut self, out: &Bound<'py, PyAny>) -> Step<()> {
        let name = self.entry.parameters[self.values.len()].name;
        let torch = self.torch.expect("torch made the output");
        self.values.push(Value::Out(torch.view(name, out)??));
        Ok(())
    }

    fn take(&mut self, parameter: &Parameter, object: &Bound<'py, PyAny>) -> Step<Value> {
        if parameter.optional && object.is_none() {
            return Ok(Value::None);
        }
        let wrong = |expected| Error::kind(parameter.name, expected, type_name(object));
        Ok(match parameter.kind {
            Kind::In => Value::In(self.view(parameter.name, object, false)?),
            Kind::Out => Value::Out(self.view(parameter.name, object, true)?),
            Kind::Bool => Value::Bool(object.is_truthy().map_err(|_| wrong("be a bool"))?),
            Kind::Int => Value::Int(object.extract().map_err(|_| wrong("be an int"))?),
            Kind::Float => Value::Float(object.extract().map_err(|_| wrong("be a float"))?),
        })
    }

    fn view(
        &mut self,
        name: &'static str,
        object: &Bound<'py, PyAny>,
        written: bool,
    ) -> Step<Tensor> {
        if let Some(torch) = self.torch
            && torch.is_tensor(object)?
        {
            let indirect =
                |got: String| Stop::Indirect(Error::kind(name, "be a dense tensor", got));
            if !self.dispatched && !torch.is_plain(object) {
                return Err(indirect(type_name(object)));
            }
            let tensor =
                torch.view(name, object).map_err(|error| indirect(error.to_string()))??;
            if !torch.is_resolved(object, tensor.dtype())? {
                return Err(indirect("a lazily negated or conjugated view".into()));
            }
            if written {
                self.written.push(object.clone());
            }
            Ok(tensor)
        } else if let Ok(array) = object.cast::<PyUntypedArray>() {
            Ok(array::view(name, array, written)?)
        } else if let Some(exchange) = Exchange::of(&object.get_type()) {
            // SAFETY: the table is that of the object's own class.
            Ok(unsafe { exchange.view(name, object) }??)
        } else {
            Err(Error::kind(name, "be a torch tensor or a NumPy array", type_name(object)).into())
        }
    }

    /// Checks and runs the call, whose first values were taken from `arguments`.
    pub fn run(self, arguments: &Bound<'py, PyTuple>) -> Step<()> {
        let entry = self.entry;
        match entry.check(&self.values)? {
            (problem, Location::Host) => self.run_on_host(entry, &*problem)?,
            (problem, Location::Gpu(vendor, ordinal)) => {
                let mut owners = arguments.iter().zip(&self.values);
                let owner = owners.find_map(|(object, value)| Some((object, *value.tensor()?)));
                let (object, tensor) = owner.expect("only a tensor puts a call on a GPU");
                let allocator = Allocator { object, tensor, buffers: Vec::new(), raised: None };
                self.run_on_gpu(&*problem, vendor, ordinal.into(), allocator)?;
            }
        }
        match self.torch {
            Some(torch) => Ok(torch.bump_versions(self.py, &self.written)?),
            None => Ok(()),
        }
    }

    fn run_on_host(&self, entry: &Entry, problem: &dyn Problem) -> Step<()> {
        if let Some(vendor) = gpu::host_backend()? {
            let values = &self.values;
            return Ok(self.py.detach(|| {
                gpu::run_staged(vendor, values, |staged, device, scratch| {
                    entry.check(staged)?.0.plan(device, scratch)
                })
            })?);
        }
        let threads = match self.torch {
            Some(torch) => torch.threads(self.py)?,
            None => threads_without_torch(),
        };
        for value in &self.values {
            if let Value::Out(tensor) = value
                && tensor.span().len()
                    == tensor.shape().iter().product::<usize>() * tensor.dtype().size()
            {
                pages::expect_writes(tensor.span());
            }
        }
        Ok(self.py.detach(|| problem.cpu(threads.max(1)))?)
    }

    fn run_on_gpu(
        &self,
        problem: &dyn Problem,
        vendor: Vendor,
        ordinal: usize,
        mut allocator: Allocator<'py>,
    ) -> Step<()> {
        let gpu = gpu::open(vendor, ordinal)?;
        let stream = match self.torch {
            Some(torch) if torch.is_tensor(&allocator.object)? => {
                torch.stream(self.py, vendor, ordinal)?
            }
            _ => Exchange::of(&allocator.object.get_type())
                .expect("any other GPU tensor came through its exchange table")
                .stream(self.py, vendor, ordinal)?,
        };
        let launches = problem.plan(gpu.device(), &mut allocator);
        if let Some(error) = allocator.raised {
            return Err(error.into());
        }
        Ok(gpu.launch(&launches?, stream)?)
    }
}

/// Scratch memory from the framework that owns `object`, by way of `object.new_empty`. Its caching
/// allocator frees in stream order, so the buffers may be dropped once the launches are queued.
struct Allocator<'py> {
    object: Bound<'py, PyAny>,
    tensor: Tensor,
    buffers: Vec<Bound<'py, PyAny>>,
    raised: Option<PyErr>,
}

impl Scratch for Allocator<'_> {
    fn allocate(&mut self, bytes: usize) -> Result<(usize, Location)> {
        let py = self.object.py();
        let elements = bytes.div_ceil(self.tensor.dtype().size());
        let address =
            self.object.call_method1(intern!(py, "new_empty"), (elements,)).and_then(|buffer| {
                self.buffers.push(buffer.clone());
                buffer.call_method0(intern!(py, "data_ptr"))?.extract()
            });
        address.map(|address| (address, self.tensor.location())).map_err(|error| {
            self.raised = Some(error);
            Error::Memory(format!("could not allocate {bytes} bytes"))
        })
    }
}

fn type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "another type".into(), |name| name.to_string())
}

fn threads_without_torch() -> usize {
    let asked = std::env::var("OMP_NUM_THREADS").ok().and_then(|text| text.parse().ok());
    asked.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// Runs `operator` on `arguments`, and says whether it did: see [`Call::guarded`].
#[pyfunction]
pub fn run(
    operator: &str,
    caller: &str,
    arguments: &Bound<'_, PyTuple>,
    dispatched: bool,
) -> PyResult<bool> {
    let done = Call::guarded(arguments.py(), operator, caller, dispatched, |mut call| {
        call.take_all(arguments, 0)?;
        call.run(arguments)
    });
    done.map(|done| done.is_some())
}
