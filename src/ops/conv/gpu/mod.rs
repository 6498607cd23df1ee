//! The convolution's plans.

use super::update::Update;
use super::{Backward, Forward};
use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};

fn missing() -> Result<Vec<Launch>> {
    Err(Error::Runtime("the convolution has no GPU kernels in this build".into()))
}

pub(super) fn forward(_: &Forward, _: &Device) -> Result<Vec<Launch>> {
    missing()
}

pub(super) fn backward(_: &Backward, _: &Device, _: &mut dyn Scratch) -> Result<Vec<Launch>> {
    missing()
}

pub(super) fn update(_: &Update, _: &Device) -> Result<Vec<Launch>> {
    missing()
}
