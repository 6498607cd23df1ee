//! The chunk scan's GPU plans.

use super::{Backward, Forward};
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};

pub fn forward(_: &Forward, _: &Device, _: &mut dyn Scratch) -> Result<Vec<Launch>> {
    Err(Error::Runtime("the chunk scan has no GPU kernels yet".into()))
}

pub fn backward(_: &Backward, _: &Device, _: &mut dyn Scratch) -> Result<Vec<Launch>> {
    Err(Error::Runtime("the chunk scan has no GPU kernels yet".into()))
}
