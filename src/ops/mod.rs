//! The operators. Each has its checks in `mod.rs`, its CPU path in `cpu` and its plans in `gpu`.

pub mod ssd;

use crate::gpu::Unit;
use crate::operator::Entry;

/// Every operator that Python can launch.
#[rustfmt::skip]
pub static OPERATORS: &[Entry] = &[
    Entry::of::<ssd::SsdForward>(),
    Entry::of::<ssd::SsdBackward>(),
];

/// Every translation unit of device code.
#[rustfmt::skip]
pub static UNITS: &[&Unit] = &[
];
