//! What a pod costs, and for how long.

mod interception;
mod pod;
mod rates;

pub use interception::{CONFIGURATION, Interception};
pub use pod::{Holder, Pod};
pub use rates::{GPU_RESOURCES, MAX_COST, Rates, resource_name};
