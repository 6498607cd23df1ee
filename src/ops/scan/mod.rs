//! Mamba-1's selective scan, forward and backward.
//!
//! ```text
//! step  = softplus(delta + delta_bias)
//! state = exp(step * A) * state + step * u * B
//! out   = (state . C + D * u) * silu(z)
//! ```
//!
//! With a complex `A`, `state . C` is twice the real part of that sum.
//!
//! A sequence is a batch row, or a range of `cu_seqlens` over the positions `row * seqlen + t`,
//! clamped to those that exist. Each has a start state and an end state. Positions before the first
//! offset or past the last are padding. Without `cu_seqlens`, `seq_idx` divides a row into runs of
//! equal ids: the state restarts from zero at each, and a run with a negative id is padding. The
//! inputs of padding are not used, and its outputs, gradients and state are zero.

mod backward;
mod cpu;
mod forward;
mod gpu;
mod inputs;
mod pool;

pub use backward::{Backward, ScanBackward};
pub use forward::{Forward, ScanForward, ScanServe};
pub use gpu::{BACKWARD_UNIT, DENSE_UNIT, FORWARD_UNIT, LEAN_UNIT, prefer_lean};
pub use inputs::{CHECKPOINT_STEPS, Coefficients, Inputs};
pub use pool::{Pool, PrefixCache};
