//! What the PodDisruptionBudgets allow. The API server would refuse only the eviction that passes
//! one, and by then those before it would have been in vain.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use kube::Client;
use serde::Deserialize;

use crate::api::LabelSelector;
use crate::cluster::{self, CallError, Labelled, Object};
use crate::protocol::PodUid;
use crate::protocol::teams::Budgets;
use crate::workload::Metadata;

#[derive(Default)]
pub(super) struct Protection {
    pub allowed: Budgets,
    /// The budgets that select each pod.
    pub budgets_of: HashMap<PodUid, Vec<usize>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Budget {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    /// One that has none selects no pod.
    selector: Option<LabelSelector>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    disruptions_allowed: usize,
}

impl Object for Budget {
    fn key(&self) -> &str {
        &self.metadata.uid
    }

    fn version(&self) -> &str {
        self.metadata.version()
    }

    /// The dry run of each eviction still heeds one that cannot be read.
    fn stand_in(_: cluster::Identity, _: &str) -> Option<Self> {
        Some(Self::default())
    }
}

impl Protection {
    pub async fn read(client: &Client, namespaces: &BTreeSet<String>) -> Result<Self, CallError> {
        let budgets: Vec<Budget> =
            cluster::list(client, "/apis/policy/v1/poddisruptionbudgets").await?;
        let mut protection = Self::default();
        let mut selectors = BTreeMap::<&String, Vec<(usize, &LabelSelector)>>::new();
        for (
            number,
            Budget {
                metadata,
                spec,
                status,
            },
        ) in budgets.iter().enumerate()
        {
            if let Some(selector) = &spec.selector
                && namespaces.contains(&metadata.namespace)
            {
                protection
                    .allowed
                    .insert(number, status.disruptions_allowed);
                selectors
                    .entry(&metadata.namespace)
                    .or_default()
                    .push((number, selector));
            }
        }
        for (namespace, selectors) in selectors {
            let path = format!("/api/v1/namespaces/{namespace}/pods");
            for Labelled { metadata } in cluster::list(client, &path).await? {
                let selecting = selectors
                    .iter()
                    .filter(|(_, it)| it.matches(&metadata.labels));
                let numbers = selecting.map(|(number, _)| *number).collect();
                protection
                    .budgets_of
                    .insert(metadata.uid.as_str().into(), numbers);
            }
        }
        Ok(protection)
    }
}
