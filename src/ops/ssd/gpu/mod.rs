//! The chunk scan's plans. Its kernels are in `kernels-common/ssd`.

mod backward;
mod engine;
mod forward;
mod params;
mod steps;
mod walk;

pub use backward::backward;
pub use engine::{BACKWARD_UNIT, FORWARD_UNIT, RELAY_UNIT};
pub use forward::forward;
pub use steps::UNIT as STEPS_UNIT;
