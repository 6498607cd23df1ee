//! NumPy arrays as tensors.

use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::tensor::{DType, Location, Tensor};

fn dtype(name: &str, array: &Bound<'_, PyUntypedArray>) -> Result<DType> {
    let dtype = array.dtype();
    if dtype.is_native_byteorder() == Some(false) {
        return Err(Error::kind(name, "have the machine's byte order", dtype));
    }
    Ok(match (dtype.kind(), dtype.itemsize()) {
        (b'f', 4) => DType::F32,
        (b'f', 2) => DType::F16,
        (b'c', 8) => DType::C64,
        (b'i', 4) => DType::I32,
        (b'i', 8) => DType::I64,
        (b'b' | b'i' | b'u', 1) => DType::Bool,
        // The ml_dtypes package adds this one.
        (_, 2) if dtype.to_string() == "bfloat16" => DType::BF16,
        _ => return Err(super::call::unsupported_dtype(name, dtype)),
    })
}

/// A view of `array`, valid while the caller holds the array.
pub fn view(
    name: &'static str,
    array: &Bound<'_, PyUntypedArray>,
    written: bool,
) -> Result<Tensor> {
    let dtype = dtype(name, array)?;
    // SAFETY: `array` is a live NumPy array, so its object has these fields.
    let (address, flags) = unsafe {
        let object = &(*array.as_array_ptr()).fields;
        (object.data as usize, object.flags)
    };
    if written && flags & NPY_ARRAY_WRITEABLE == 0 {
        return Err(Error::value(name, "be writable", "a read-only array"));
    }
    let element = dtype.size() as isize;
    let axes = array.shape().iter().zip(array.strides());
    if axes.clone().any(|(&size, &stride)| size > 1 && stride % element != 0) {
        let got = format!("strides of {:?} bytes", array.strides());
        return Err(Error::value(name, "step by whole elements", got));
    }
    let axes = axes.map(|(&size, &stride)| (size, stride / element));
    // SAFETY: these are the array's own address, shape and strides, and the caller holds it.
    unsafe { Tensor::new(name, address, dtype, Location::Host, axes) }
}
