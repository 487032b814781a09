//! What a pod or a claim costs, where it may run, and for how long.

mod claim;
mod fraction;
mod gate;
mod interception;
mod name;
mod object;
mod placement;
mod pod;
mod rates;

pub use claim::{Claim, DeviceClaim};
pub use gate::{GATE, Gates, Group, gate_removal};
pub use interception::{
    CONFIGURATION, Interception, can_spare_runtime_classes, spare_no_runtime_class, spare_runtime_classes_but,
    webhook_path,
};
pub use name::{Kind, ObjectName};
pub use object::Metadata;
pub use placement::{Labels, Nodes};
pub use pod::{Holder, Pod};
pub use rates::{GPU_RESOURCES, MAX_COST, Rates, resource_name};

/// The webhook is not called for a namespace with this label.
pub const BYPASS: &str = "gpupact.internal/bypass";
