//! The chunk scan's plans. Its kernels are in `kernels-common/ssd`.

mod backward;
mod engine;
mod forward;
mod params;
mod steps;

pub use backward::backward;
pub use engine::{BACKWARD_UNIT, FORWARD_UNIT};
pub use forward::forward;
pub use steps::UNIT as STEPS_UNIT;
