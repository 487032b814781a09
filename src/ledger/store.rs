//! One `GpuLedger`, read consistently and written by compare-and-swap.

use std::collections::VecDeque;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};

use crate::api::GpuLedger;
use crate::cluster::{self, CallError, call};
use crate::format::stored::{self, Unreadable};
use crate::protocol::{Found, Ledger, QuotaName};

/// How many of its own versions a store remembers, to tell its writes from others' in the watch.
const KNOWN_VERSIONS: usize = 64;

pub(super) struct Store {
    api: Api<GpuLedger>,
    name: QuotaName,
    /// Of the object as last read or written; it has the version that the next write requires.
    metadata: Option<ObjectMeta>,
    known_versions: VecDeque<String>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum StoreError {
    #[error("its GpuLedger was changed by someone else")]
    Conflict,
    #[error("its GpuLedger cannot be read or written: {0}")]
    Call(#[from] CallError),
    #[error(transparent)]
    Newer(Unreadable),
}

impl Store {
    pub fn new(client: Client, name: QuotaName) -> Self {
        Self { api: Api::all(client), name, metadata: None, known_versions: VecDeque::new() }
    }

    pub fn knows(&self, version: &String) -> bool {
        self.known_versions.contains(version)
    }

    pub async fn read(&mut self) -> Result<Found, StoreError> {
        let Some(object) = call(self.api.get_opt(self.name.as_str())).await? else {
            self.metadata = None;
            return Ok(Found::Nothing);
        };
        let found = match stored::decode(&object.spec, &object.uid().unwrap_or_default()) {
            Ok(found) => found,
            Err(newer @ Unreadable::Newer(_)) => return Err(StoreError::Newer(newer)),
            Err(problem) => {
                tracing::error!(quota = %self.name, %problem, "treating the ledger as lost");
                Found::Nothing
            }
        };
        self.remember(object.metadata);
        Ok(found)
    }

    pub async fn write(&mut self, ledger: &Ledger) -> Result<(), StoreError> {
        let params = PostParams::default();
        let metadata = match self.metadata.clone() {
            Some(metadata) => metadata,
            None => {
                let created = swapped(
                    call(self.api.create(&params, &GpuLedger::new(self.name.as_str(), stored::empty()))).await,
                )?;
                self.remember(created.metadata.clone());
                created.metadata
            }
        };
        let spec = stored::encode(ledger, metadata.uid.as_deref().unwrap_or_default());
        // An empty entry clears the managed fields, and the API server then stops tracking them.
        let managed_fields = metadata.managed_fields.as_ref().map(|_| vec![ManagedFieldsEntry::default()]);
        let object = GpuLedger { metadata: ObjectMeta { managed_fields, ..metadata }, spec };
        let written = swapped(call(cluster::replace(&self.api, self.name.as_str(), None, &object)).await)?;
        self.remember(written);
        Ok(())
    }

    fn remember(&mut self, metadata: ObjectMeta) {
        self.known_versions.truncate(KNOWN_VERSIONS - 1);
        self.known_versions.push_front(metadata.resource_version.clone().unwrap_or_default());
        self.metadata = Some(metadata);
    }
}

fn swapped<T>(result: Result<T, CallError>) -> Result<T, StoreError> {
    result.map_err(|error| if error.has_code(409) || error.has_code(404) { StoreError::Conflict } else { error.into() })
}
