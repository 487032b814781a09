//! The devices that a site offers: its nodes' extended resources, and its device classes.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::Client;
use serde::Deserialize;

use super::pod_spec::whole_units;
use super::{Nodes, Stock};
use crate::cluster::decode::Metadata;
use crate::cluster::{self, CallError, Change, Labelled, Object};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    pub nodes: Arc<Nodes>,
    /// By node, for those that have any.
    pub resources: BTreeMap<String, Vec<String>>,
    pub classes: Vec<String>,
}

/// The extended resources of one node.
pub struct Offer {
    node: String,
    resources: Vec<String>,
}

/// The extended resources of each node that has any. It is cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offers(Arc<BTreeMap<String, Vec<String>>>);

/// The parts of a node that matter here.
#[derive(Debug, Deserialize)]
pub struct Node {
    pub metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    unschedulable: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    capacity: BTreeMap<String, String>,
    allocatable: BTreeMap<String, String>,
    conditions: Vec<Condition>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl Object for Node {
    fn key(&self) -> &str {
        &self.metadata.name
    }

    fn version(&self) -> &str {
        &self.metadata.resource_version
    }
}

impl Node {
    pub const PATH: &str = "/api/v1/nodes";

    /// Nothing, if it is cordoned or down. Taints are left out, as most GPU nodes have one that
    /// GPU pods tolerate.
    pub fn stock(self) -> Option<Stock> {
        let is_down = |it: &Condition| it.r#type == "Ready" && it.status != "True";
        if self.spec.unschedulable || self.status.conditions.iter().any(is_down) {
            return None;
        }
        let mut resources = Vec::new();
        for (name, amount) in self.status.allocatable {
            let units = whole_units(&amount).unwrap_or_default();
            if name.contains('/') && units > 0 {
                resources.push((name, units));
            }
        }
        Some(Stock {
            labels: self.metadata.labels,
            resources,
        })
    }

    pub fn offer(&self) -> Offer {
        let mut resources = Vec::new();
        for (name, amount) in &self.status.capacity {
            if name.contains('/') && amount != "0" {
                resources.push(name.clone());
            }
        }
        Offer {
            node: self.metadata.name.clone(),
            resources,
        }
    }
}

impl Hardware {
    pub fn new(nodes: Arc<Nodes>, offers: &Offers, classes: Vec<String>) -> Self {
        Self {
            nodes,
            resources: BTreeMap::clone(&offers.0),
            classes,
        }
    }

    /// From one list of nodes, for those who keep no watch.
    pub fn of_list(nodes: Vec<Node>, classes: Vec<String>) -> Self {
        let offers = nodes.iter().map(Node::offer).collect();
        let labels = |node: Node| (node.metadata.name, Arc::new(node.metadata.labels));
        Self::new(
            Arc::new(nodes.into_iter().map(labels).collect()),
            &offers,
            classes,
        )
    }
}

impl Offers {
    /// Keeps `offers` in step with a watch of nodes. They are absent until the first list.
    pub fn follow(offers: &mut Option<Self>, change: Change<Offer>) {
        match (change, offers) {
            (Change::Listed { items, .. }, offers) => *offers = Some(Self::from_iter(items)),
            (Change::Applied(offer), Some(offers)) => offers.set(offer),
            (Change::Deleted(offer), Some(offers)) => offers.remove(&offer.node),
            _ => {}
        }
    }

    /// Most changes of a node leave its offer as it was, and then the map is not copied.
    fn set(&mut self, offer: Offer) {
        if offer.resources.is_empty() {
            self.remove(&offer.node);
        } else if self.0.get(&offer.node) != Some(&offer.resources) {
            Arc::make_mut(&mut self.0).insert(offer.node, offer.resources);
        }
    }

    fn remove(&mut self, node: &str) {
        if self.0.contains_key(node) {
            Arc::make_mut(&mut self.0).remove(node);
        }
    }
}

impl FromIterator<Offer> for Offers {
    fn from_iter<I: IntoIterator<Item = Offer>>(listed: I) -> Self {
        let mut offers = Self::default();
        for offer in listed {
            offers.set(offer);
        }
        offers
    }
}

/// A cluster without DRA has none.
pub async fn device_classes(client: &Client) -> Result<Vec<String>, CallError> {
    let path = "/apis/resource.k8s.io/v1/deviceclasses";
    let classes = match cluster::list::<Labelled>(client, path).await {
        Err(error) if error.has_code(404) => Vec::new(),
        listed => listed?,
    };
    Ok(classes
        .into_iter()
        .map(|class| class.metadata.name)
        .collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::protocol::Instant;

    fn node(name: &str, gpus: &str) -> Node {
        let capacity = json!({"cpu": "8", "nvidia.com/gpu": gpus});
        from_value(json!({"metadata": {"name": name}, "status": {"capacity": capacity}})).unwrap()
    }

    #[test]
    fn a_watch_of_nodes_finds_what_a_list_does() {
        let mut offers = None;
        Offers::follow(&mut offers, Change::Applied(node("early", "1").offer()));
        assert_eq!(offers, None);

        let items = vec![node("a", "1").offer(), node("b", "1").offer()];
        for change in [
            Change::Listed {
                began: Instant::default(),
                items,
            },
            Change::Applied(node("a", "0").offer()),
            Change::Deleted(node("b", "1").offer()),
            Change::Applied(node("c", "2").offer()),
            Change::Lost,
        ] {
            Offers::follow(&mut offers, change);
        }
        let listed = Hardware::of_list(vec![node("a", "0"), node("c", "2")], Vec::new());
        let watched = Hardware::new(listed.nodes.clone(), &offers.unwrap(), Vec::new());
        assert_eq!(watched, listed);
        assert_eq!(
            listed.resources,
            [("c".to_owned(), vec!["nvidia.com/gpu".to_owned()])].into()
        );
    }
}
