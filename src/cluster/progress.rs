//! How far the accountant has counted, as it says in its Lease.
//!
//! The Lease is renewed every few seconds anyway, so this costs no write. The other replicas, the next
//! accountant and the plugin all read it there.

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::protocol::Second;

const ANNOTATION: &str = "gpupact.internal/progress";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// The last moment at which every quota was being counted, a watch that has stalled unnoticed aside.
    pub counted_until: Option<Second>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lapse: Option<Lapse>,
}

/// Why pods are not being counted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lapse {
    pub reason: String,
    pub message: String,
}

#[derive(Serialize, Deserialize)]
struct Note {
    /// The renewal that wrote it. An earlier release renews the Lease and leaves the note as it found it.
    renewed: Option<Second>,
    #[serde(flatten)]
    progress: Progress,
}

impl Progress {
    /// An accountant that does not say is taken to have counted for as long as it renewed.
    pub fn read(lease: &Lease) -> Self {
        let renewed = renewed(lease);
        match lease
            .annotations()
            .get(ANNOTATION)
            .and_then(|text| serde_json::from_str::<Note>(text).ok())
        {
            Some(note) if note.renewed == renewed => note.progress,
            _ => Self {
                counted_until: renewed,
                lapse: None,
            },
        }
    }

    pub(super) fn write(self, lease: &mut Lease) {
        let note = Note {
            renewed: renewed(lease),
            progress: self,
        };
        lease.annotations_mut().insert(
            ANNOTATION.to_owned(),
            serde_json::to_string(&note).unwrap_or_default(),
        );
    }
}

fn renewed(lease: &Lease) -> Option<Second> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0.as_second())
}
