//! Scheduling gates, and groups of pods that are let go together.

use serde_json::{Value, json};

use super::Metadata;
pub use crate::protocol::queue::{Gates, Group};

pub const GATE: &str = "gpupact.internal/quota";
const GROUP: &str = "gpupact.internal/group";
pub(super) const GROUP_SIZE: &str = "gpupact.internal/group-size";
/// A group's pods are all reserved for at once, so it must fit in a ledger.
const LARGEST_GROUP: usize = 1000;

impl Group {
    pub(super) fn of(metadata: &Metadata) -> Result<Option<Self>, String> {
        let size = metadata.annotations.group_size.as_deref();
        let Some(name) = &metadata.labels.group else {
            return match size {
                None => Ok(None),
                Some(_) => Err(format!(
                    "the annotation {GROUP_SIZE} needs the label {GROUP}"
                )),
            };
        };
        let Some(size @ 1..=LARGEST_GROUP) = size.and_then(|size| size.parse().ok()) else {
            return Err(format!(
                "the label {GROUP} needs the annotation {GROUP_SIZE}, \
                 with a whole number from 1 to {LARGEST_GROUP}"
            ));
        };
        Ok(Some(Self {
            name: name.clone(),
            size,
            owner: metadata.controller().map(|owner| owner.uid.as_str().into()),
        }))
    }
}

/// A strategic merge patch that takes our gate, and no other, off the pod with this UID.
pub fn gate_removal(uid: &str) -> Value {
    json!({
        "metadata": {"uid": uid},
        "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]},
    })
}
