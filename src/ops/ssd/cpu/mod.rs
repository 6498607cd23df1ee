//! The chunk scan on the CPU.

use super::{Backward, Forward};
use crate::error::{Error, Result};

pub fn forward(_: &Forward, _threads: usize) -> Result<()> {
    Err(Error::Runtime("the chunk scan has no CPU path yet".into()))
}

pub fn backward(_: &Backward, _threads: usize) -> Result<()> {
    Err(Error::Runtime("the chunk scan has no CPU path yet".into()))
}
