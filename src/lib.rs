//! Mamba kernels for AMD, NVIDIA and CPU.
//!
//! A call flows one way: [`operator::Value`]s, a checked [`operator::Problem`], and then either
//! the CPU path or a pure plan of [`gpu::Launch`]es.

mod check;
pub mod cpu;
pub mod error;
pub mod gpu;
pub mod operator;
pub mod ops;
mod overlap;
#[cfg(feature = "python")]
mod python;
pub mod tensor;
