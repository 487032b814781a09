//! The devices that a site offers: its nodes' extended resources, and its device classes.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::Client;
use serde::Deserialize;

use super::Nodes;
use crate::cluster::decode::Metadata;
use crate::cluster::{self, CallError, Labelled, Object};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    pub nodes: Arc<Nodes>,
    /// By node, for those that have any.
    pub resources: BTreeMap<String, Vec<String>>,
    pub classes: Vec<String>,
}

/// The parts of a node that matter here.
#[derive(Debug, Deserialize)]
pub struct Node {
    pub metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    capacity: BTreeMap<String, String>,
}

impl Object for Node {
    fn version(&self) -> &str {
        &self.metadata.resource_version
    }
}

impl Node {
    pub const PATH: &str = "/api/v1/nodes";

    /// The extended resources that it has any of.
    pub fn resources(&self) -> Vec<String> {
        let offered = self
            .status
            .capacity
            .iter()
            .filter(|(name, amount)| name.contains('/') && *amount != "0");
        offered.map(|(name, _)| name.clone()).collect()
    }
}

/// A cluster without DRA has none.
pub async fn device_classes(client: &Client) -> Result<Vec<String>, CallError> {
    match cluster::list::<Labelled>(client, "/apis/resource.k8s.io/v1/deviceclasses").await {
        Err(error) if error.has_code(404) => Ok(Vec::new()),
        listed => Ok(listed?
            .into_iter()
            .map(|class| class.metadata.name)
            .collect()),
    }
}
