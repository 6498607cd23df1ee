//! The selective scan on the CPU.

use super::{Backward, Forward};
use crate::error::{Error, Result};

pub fn forward(_: &Forward, _: usize) -> Result<()> {
    Err(Error::Runtime("the selective scan has no CPU path yet".into()))
}

pub fn backward(_: &Backward, _: usize) -> Result<()> {
    Err(Error::Runtime("the selective scan has no CPU path yet".into()))
}
