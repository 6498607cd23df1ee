//! Planning and launching kernels on the GPUs of both vendors.

mod backend;
mod cuda;
mod divisor;
mod driver;
mod hip;
mod host_backend;
mod launcher;
mod packs;
mod params;
mod plan;
mod staging;
mod targets;
mod unit;

pub use backend::{Backend, open};
pub use divisor::Divisor;
pub use driver::{Card, Runtime};
pub use host_backend::{
    backend_name, host_backend, host_device, parse_backend, set_host_backend, set_host_device,
};
pub use launcher::Gpu;
pub use packs::{read_pack, set_pack_dir};
pub use params::{Array, Field, View, cpp_struct};
pub use plan::{Device, Launch, Matrix, Scratch, to_i32};
pub use staging::run_staged;
pub use targets::{TARGETS, Target};
pub use unit::{Kernel, Unit};
