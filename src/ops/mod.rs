//! The operators. Each has its checks in `mod.rs`, its CPU path in `cpu` and its plans in `gpu`.

pub mod conv;
pub mod decode_attention;
pub mod norm;
pub mod reduce;
pub mod scan;
pub mod skinny_linear;
pub mod ssd;
pub mod state_update;

use crate::gpu::Unit;
use crate::operator::Entry;

/// Every operator that Python can launch.
#[rustfmt::skip]
pub static OPERATORS: &[Entry] = &[
    Entry::of::<conv::ConvForward>(),
    Entry::of::<conv::ConvBackward>(),
    Entry::of::<conv::ConvUpdate>(),
    Entry::of::<conv::ConvVarlenStates>(),
    Entry::of::<conv::ConvServePrefill>(),
    Entry::of::<conv::ConvServeDecode>(),
    Entry::of::<decode_attention::DecodeAttention>(),
    Entry::of::<skinny_linear::SkinnyLinear>(),
    Entry::of::<norm::NormForward>(),
    Entry::of::<norm::NormBackward>(),
    Entry::of::<state_update::StateUpdate>(),
    Entry::of::<scan::ScanForward>(),
    Entry::of::<scan::ScanServe>(),
    Entry::of::<scan::ScanBackward>(),
    Entry::of::<ssd::SsdForward>(),
    Entry::of::<ssd::SsdBackward>(),
];

/// Every translation unit of device code.
#[rustfmt::skip]
pub static UNITS: &[&Unit] = &[
    &conv::UNIT,
    &decode_attention::gpu::UNIT,
    &skinny_linear::gpu::UNIT,
    &norm::UNIT,
    &state_update::UNIT,
    &scan::FORWARD_UNIT,
    &scan::BACKWARD_UNIT,
    &scan::DENSE_UNIT,
    &scan::LEAN_UNIT,
    &ssd::STEPS_UNIT,
    &ssd::FORWARD_UNIT,
    &ssd::RELAY_UNIT,
    &ssd::DUET_UNIT,
    &ssd::BACKWARD_UNIT,
    &reduce::UNIT,
];
