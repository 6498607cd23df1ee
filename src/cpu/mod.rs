//! What the CPU kernels share: vectors, activations, tile copies, working memory and threads.
//!
//! Kernels compute in `f32` alone. They copy a tile of each input into a small buffer, work there,
//! and round the result on its way out, so dtypes and strides never reach an inner loop.

mod buffer;
pub mod convert;
pub mod math;
pub mod matmul;
pub mod pages;
mod partials;
pub mod prefetch;
pub mod simd;
mod square;
pub mod threads;
pub mod tiles;

pub use buffer::Buffer;
pub use partials::Partials;
