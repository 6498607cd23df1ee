//! The selective scan's plans.

use super::{Backward, Forward};
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};

pub fn forward(_: &Forward, _: &Device) -> Result<Launch> {
    Err(Error::Runtime("the selective scan has no GPU kernel yet".into()))
}

pub fn backward(_: &Backward, _: &Device, _: &mut dyn Scratch) -> Result<Vec<Launch>> {
    Err(Error::Runtime("the selective scan has no GPU kernel yet".into()))
}
