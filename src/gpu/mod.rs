//! Planning and launching kernels on the GPUs of both vendors.

mod params;
mod plan;
mod runtime;
mod unit;

pub use params::{Field, View, cpp_struct};
pub use plan::{Device, Launch, Matrix, Scratch, to_i32};
pub use runtime::{Gpu, host_backend, open, run_staged};
pub use unit::{Kernel, Unit};
