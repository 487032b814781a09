//! The custom resources. A field's comment is its documentation in `kubectl explain`.

mod condition;
mod ledger;
mod quantity;
mod quota;
mod selector;
mod site;
mod usage;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub use condition::{Condition, carry_transition_times};
pub use ledger::{GpuLedger, GpuLedgerSpec};
pub use quantity::{InvalidQuantity, Quantity, parse_quantity};
pub use quota::{
    Budget, Enforcement, GpuQuota, GpuQuotaSpec, GpuQuotaStatus, MAX_LIMIT, SitePolicy,
};
pub use selector::LabelSelector;
pub use site::{GpuSite, GpuSiteSpec, GpuSiteStatus};
pub use usage::{
    FoldedUsage, GpuUsage, GpuUsageStatus, LocalUsage, MonthUsage, QueueUsage, SiteUsage,
};

pub fn crds() -> [CustomResourceDefinition; 4] {
    [
        site::crd(),
        GpuQuota::crd(),
        GpuUsage::crd(),
        GpuLedger::crd(),
    ]
}
