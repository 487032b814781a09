//! The metadata of a pod or a claim. Only what matters here is parsed.

use jiff::Timestamp;
use serde::Deserialize;

use crate::protocol::Second;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Metadata {
    pub name: String,
    pub generate_name: String,
    pub namespace: String,
    pub uid: String,
    pub(super) resource_version: String,
    pub(super) creation_timestamp: Time,
    pub(super) deletion_timestamp: Time,
    pub(super) deletion_grace_period_seconds: Option<i64>,
    pub(super) labels: Labels,
    pub(super) annotations: Annotations,
    owner_references: Vec<Owner>,
    managed_fields: Vec<Manager>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Labels {
    #[serde(rename = "gpupact.internal/group")]
    pub group: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub(super) struct Annotations {
    pub gpu_fraction: Option<String>,
    pub gpu_memory: Option<String>,
    pub gpu_fraction_num_devices: Option<String>,
    #[serde(rename = "gpupact.internal/group-size")]
    pub group_size: Option<String>,
    #[serde(rename = "resource.kubernetes.io/extended-resource-claim")]
    pub extended_resource_claim: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Owner {
    pub kind: String,
    pub name: String,
    pub uid: String,
    controller: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Manager {
    subresource: Option<String>,
    time: Time,
}

/// Kubernetes takes times that jiff does not. One pod with such a time must not fail a whole list.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(from = "Option<String>")]
pub(super) struct Time(pub Option<Second>);

impl From<Option<String>> for Time {
    fn from(text: Option<String>) -> Self {
        Self(text.and_then(|text| text.parse().ok()).map(Timestamp::as_second))
    }
}

impl Metadata {
    pub(super) fn controller(&self) -> Option<&Owner> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }

    /// When the status was last written, by the API server's clock.
    pub(super) fn status_written(&self) -> Option<Second> {
        let writers = self.managed_fields.iter().filter(|manager| manager.subresource.as_deref() == Some("status"));
        writers.filter_map(|manager| manager.time.0).max()
    }

    /// A generated name is all but never taken.
    pub fn has_generated_name(&self) -> bool {
        !self.generate_name.is_empty() && self.name.starts_with(&self.generate_name)
    }
}
