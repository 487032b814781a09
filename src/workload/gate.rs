//! Scheduling gates, and groups of pods that are let go together.

use serde_json::{Value, json};

use super::Metadata;
use crate::protocol::PodUid;

pub const GATE: &str = "gpupact.internal/quota";
/// A group's pods are all reserved for at once, so it must fit in a ledger.
const LARGEST_GROUP: usize = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gates {
    pub ours: bool,
    pub others: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: String,
    pub size: usize,
    /// The Job, or whatever else made the pod.
    pub owner: Option<PodUid>,
}

impl Gates {
    pub fn any(self) -> bool {
        self.ours || self.others
    }
}

impl Group {
    pub(super) fn of(metadata: &Metadata) -> Result<Option<Self>, String> {
        let expected = format!("a whole number from 1 to {LARGEST_GROUP}");
        match (&metadata.labels.group, &metadata.annotations.group_size) {
            (None, None) => Ok(None),
            (None, Some(_)) => Err(
                "the annotation gpupact.internal/group-size needs the label gpupact.internal/group"
                    .to_owned(),
            ),
            (Some(name), size) => {
                let size = size
                    .as_ref()
                    .and_then(|size| size.parse().ok())
                    .filter(|size| (1..=LARGEST_GROUP).contains(size));
                let size = size.ok_or(format!(
                    "the label gpupact.internal/group needs the annotation gpupact.internal/group-size, with {expected}"
                ))?;
                Ok(Some(Self {
                    name: name.clone(),
                    size,
                    owner: metadata.controller().map(|owner| owner.uid.as_str().into()),
                }))
            }
        }
    }
}

/// A strategic merge patch that takes our gate, and no other, off the pod with this UID.
pub fn gate_removal(uid: &str) -> Value {
    json!({"metadata": {"uid": uid}, "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]}})
}
