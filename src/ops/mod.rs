//! The operators. Each has its checks in `mod.rs`, its CPU path in `cpu` and its plans in `gpu`.

use crate::gpu::Unit;
use crate::operator::Entry;

/// Every operator that Python can launch.
#[rustfmt::skip]
pub static OPERATORS: &[Entry] = &[
];

/// Every translation unit of device code.
#[rustfmt::skip]
pub static UNITS: &[&Unit] = &[
];
