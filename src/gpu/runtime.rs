//! Opening a GPU. This build has no drivers, so every GPU is refused.

use super::{Device, Launch, Scratch};
use crate::error::{Error, Result};
use crate::operator::Value;
use crate::tensor::Vendor;

pub enum Gpu {}

impl Gpu {
    pub fn device(&self) -> &Device {
        match *self {}
    }

    pub fn launch(&self, _launches: &[Launch], _stream: usize) -> Result<()> {
        match *self {}
    }
}

pub fn open(vendor: Vendor, _ordinal: usize) -> Result<&'static Gpu> {
    Err(Error::Runtime(format!("this build has no driver for {vendor:?} GPUs")))
}

pub fn host_backend() -> Result<Option<Vendor>> {
    Ok(None)
}

pub fn run_staged(
    vendor: Vendor,
    _values: &[Value],
    _plan: impl Fn(&[Value], &Device, &mut dyn Scratch) -> Result<Vec<Launch>>,
) -> Result<()> {
    open(vendor, 0).map(drop)
}
