//! DLPack descriptions as tensors, and DLPack's C exchange API.

use std::mem::MaybeUninit;
use std::slice;

use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDeviceType, DLManagedTensor, DLPACK_MAJOR_VERSION,
    DLPackExchangeAPI, DLTensor,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use crate::error::{Error, Result};
use crate::tensor::{DType, Location, Tensor, Vendor};

fn dtype(name: &str, dtype: DLDataType) -> Result<DType> {
    let unsupported =
        |family| super::call::unsupported_dtype(name, format!("{family}{}", dtype.bits));
    match (dtype.code, dtype.bits, dtype.lanes) {
        (DLDataTypeCode::FLOAT, 32, 1) => Ok(DType::F32),
        (DLDataTypeCode::FLOAT, 16, 1) => Ok(DType::F16),
        (DLDataTypeCode::BFLOAT, 16, 1) => Ok(DType::BF16),
        (DLDataTypeCode::COMPLEX, 64, 1) => Ok(DType::C64),
        (DLDataTypeCode::INT, 32, 1) => Ok(DType::I32),
        (DLDataTypeCode::INT, 64, 1) => Ok(DType::I64),
        (DLDataTypeCode::BOOL | DLDataTypeCode::INT | DLDataTypeCode::UINT, 8, 1) => {
            Ok(DType::Bool)
        }
        (DLDataTypeCode::INT, ..) => Err(unsupported("int")),
        (DLDataTypeCode::UINT, ..) => Err(unsupported("uint")),
        (DLDataTypeCode::COMPLEX, ..) => Err(unsupported("complex")),
        _ => Err(unsupported("float")),
    }
}

/// # Safety
/// `tensor` must be a valid description of memory that outlives the returned view's use.
unsafe fn view(name: &'static str, tensor: &DLTensor) -> Result<Tensor> {
    // No driver has a GPU of the last number, so such a tensor is refused when that is opened.
    let ordinal = tensor.device.device_id.try_into().unwrap_or(u16::MAX);
    let location = match tensor.device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => Location::Host,
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Location::Gpu(Vendor::Nvidia, ordinal),
        DLDeviceType::ROCM => Location::Gpu(Vendor::Amd, ordinal),
        DLDeviceType(other) => {
            let got = format!("DLPack device type {other}");
            return Err(Error::value(name, "be on the CPU or on a CUDA or ROCm GPU", got));
        }
    };
    let dtype = dtype(name, tensor.dtype)?;
    let array = |values: *mut i64| match values.is_null() {
        true => &[][..],
        // SAFETY: a valid description's shape and strides hold `ndim` values each.
        false => unsafe { slice::from_raw_parts(values, tensor.ndim as usize) },
    };
    let (shape, strides) = (array(tensor.shape), array(tensor.strides));
    if tensor.data.is_null() && !shape.contains(&0) {
        return Err(super::call::no_storage(name));
    }
    // Absent strides mean row-major order.
    let stride =
        |axis| strides.get(axis).copied().unwrap_or_else(|| shape[axis + 1..].iter().product());
    let axes = (0..shape.len()).map(|axis| (shape[axis] as usize, stride(axis) as isize));
    let address = tensor.data as usize + tensor.byte_offset as usize;
    // SAFETY: the caller vouches for the description that these come from.
    unsafe { Tensor::new(name, address, dtype, location, axes) }
}

/// A view of the tensor in an unconsumed `dltensor` capsule, valid while the caller holds the
/// object that exported it.
pub fn view_of_capsule(name: &'static str, capsule: &Bound<'_, PyAny>) -> PyResult<Result<Tensor>> {
    let pointer = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dltensor"))?;
    // SAFETY: a capsule of this name holds a `DLManagedTensor`, which describes the exporter's memory.
    Ok(unsafe { view(name, &pointer.cast::<DLManagedTensor>().as_ref().dl_tensor) })
}

/// A producer's table of C functions, which exports a tensor without allocating or waiting.
#[derive(Clone, Copy)]
pub struct Exchange {
    describe: <DescribeSlot as IntoIterator>::Item,
    stream: <StreamSlot as IntoIterator>::Item,
}

type DescribeSlot = dlpark::ffi::DLPackDLTensorFromPyObjectNoSync;
type StreamSlot = dlpark::ffi::DLPackCurrentWorkStream;

impl Exchange {
    /// The table that `class` publishes, if it is of the major version that we know.
    pub fn of(class: &Bound<'_, PyType>) -> Option<Self> {
        let capsule = class.getattr(intern!(class.py(), "__dlpack_c_exchange_api__")).ok()?;
        let capsule = capsule.cast::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        let table = table.cast::<DLPackExchangeAPI>().as_ptr();
        // SAFETY: a capsule of this name holds a table that lives as long as the process. Its
        // header is the same in every version, and the rest is read only for ours.
        unsafe {
            if (*table).header.version.major != DLPACK_MAJOR_VERSION {
                return None;
            }
            Some(Self {
                describe: (*table).dltensor_from_py_object_no_sync?,
                stream: (*table).current_work_stream?,
            })
        }
    }

    /// A view of `object`, valid while the caller holds it.
    ///
    /// # Safety
    /// `object` must be an instance of the class that published this table.
    pub unsafe fn view(
        &self,
        name: &'static str,
        object: &Bound<'_, PyAny>,
    ) -> PyResult<Result<Tensor>> {
        let mut tensor = MaybeUninit::<DLTensor>::uninit();
        // SAFETY: the object is of the table's class; on success the description is filled in.
        unsafe {
            if (self.describe)(object.as_ptr().cast(), tensor.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(view(name, tensor.assume_init_ref()))
        }
    }

    /// The producer's current stream on a GPU.
    pub fn stream(&self, py: Python<'_>, vendor: Vendor, ordinal: usize) -> PyResult<usize> {
        let device_type = match vendor {
            Vendor::Amd => DLDeviceType::ROCM,
            Vendor::Nvidia => DLDeviceType::CUDA,
        };
        let mut stream = std::ptr::null_mut();
        // SAFETY: the function only writes `stream`, or sets a Python error; we are attached.
        match unsafe { (self.stream)(device_type, ordinal as i32, &mut stream) } {
            0 => Ok(stream as usize),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
