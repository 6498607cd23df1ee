//! The chunk scan's plans. Its kernels are in `kernels-common/ssd`.

mod backward;
mod duet;
mod engine;
mod forward;
mod instances;
mod params;
mod steps;
mod walk;

pub use backward::backward;
pub use forward::forward;
pub use instances::{BACKWARD_UNIT, DUET_UNIT, FORWARD_UNIT, RELAY_UNIT};
pub use steps::UNIT as STEPS_UNIT;
