//! Compares what the site's nodes and device classes offer with what each quota counts.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{PAUSE, Reconciler};
use crate::catalog::Catalog;
use crate::cluster::{Change, Follower};
use crate::sync::lock;
use crate::view::{self, Finding};
use crate::workload::{Hardware, Node, device_classes};

/// Device classes are few and seldom change, so they are not watched.
const CLASS_INTERVAL: Duration = Duration::from_secs(10);

/// A part is absent until it has been read.
#[derive(Clone, Default, PartialEq)]
struct Offers {
    resources: Option<Arc<BTreeMap<String, Vec<String>>>>,
    classes: Option<Result<Vec<String>, String>>,
}

impl Reconciler {
    pub(super) async fn survey_devices(&self) -> Infallible {
        let (offers, follower) = (Mutex::new(Offers::default()), Follower::new(&self.client));
        let keep = |node: Node| Some((node.metadata.name.clone(), node.resources()));
        let nodes = follower.follow_path(Node::PATH, false, keep, |change| {
            lock(&offers).apply(change)
        });
        let classes = async {
            loop {
                let listed = device_classes(&self.client).await;
                // After a passing failure, the last list stands.
                if listed
                    .as_ref()
                    .err()
                    .is_none_or(|error| error.has_code(403))
                    || lock(&offers).classes.is_none()
                {
                    lock(&offers).classes = Some(listed.map_err(|error| error.to_string()));
                }
                tokio::time::sleep(CLASS_INTERVAL).await;
            }
        };
        let compare = async {
            let mut compared: Option<(Offers, Arc<Catalog>)> = None;
            let mut interception = self.interception.subscribe();
            loop {
                let (offers, catalog) = (lock(&offers).clone(), self.catalog.borrow().clone());
                let is_same = compared.as_ref().is_some_and(|(old_offers, old)| {
                    let same_specs = catalog
                        .quotas
                        .keys()
                        .all(|name| catalog.has_same_spec(old, name));
                    *old_offers == offers && Arc::ptr_eq(&old.nodes, &catalog.nodes) && same_specs
                });
                if interception.borrow_and_update().has_changed() || !is_same {
                    self.compare(&offers, &catalog);
                    compared = Some((offers, catalog));
                }
                tokio::time::sleep(PAUSE / 2).await;
            }
        };
        tokio::select! { never = nodes => never, never = classes => never, never = compare => never }
    }

    fn compare(&self, offers: &Offers, catalog: &Catalog) {
        let Offers {
            resources: Some(resources),
            classes: Some(classes),
        } = offers
        else {
            return;
        };
        let hardware = Hardware {
            nodes: catalog.nodes.clone(),
            resources: BTreeMap::clone(resources),
            classes: classes.clone().unwrap_or_default(),
        };
        let (site, interception) = (
            self.member.site.as_str(),
            self.interception.borrow().clone().ok().flatten(),
        );
        let mut findings = BTreeMap::new();
        for (name, quota) in &catalog.quotas {
            let known = view::devices_known(&view::device_gaps(
                Some(&quota.spec),
                site,
                &hardware,
                interception.as_ref(),
            ));
            // The role of an earlier release has no right to them, and it still counts every claim.
            let finding = match (known, classes) {
                (Ok(_), Err(problem)) => Ok(Finding::new(
                    "NodesOnly",
                    format!(
                        "It has a rate for all that nodes offer here. DeviceClasses cannot be listed: {problem}."
                    ),
                )),
                (known, _) => known,
            };
            if lock(&self.devices).get(name) != Some(&finding) {
                self.changes.mark(name);
            }
            findings.insert(name.clone(), finding);
        }
        *lock(&self.devices) = findings;
    }
}

impl Offers {
    fn apply(&mut self, change: Change<(String, Vec<String>)>) {
        let (node, offered) = match change {
            Change::Listed { items, .. } => {
                self.resources = Some(Arc::new(
                    items
                        .into_iter()
                        .filter(|(_, offered)| !offered.is_empty())
                        .collect(),
                ));
                return;
            }
            Change::Applied((node, offered)) => {
                (node, Some(offered).filter(|offered| !offered.is_empty()))
            }
            Change::Deleted((node, _)) => (node, None),
            Change::Lost => return,
        };
        if let Some(resources) = self
            .resources
            .as_mut()
            .filter(|known| known.get(&node) != offered.as_ref())
        {
            match offered {
                Some(offered) => Arc::make_mut(resources).insert(node, offered),
                None => Arc::make_mut(resources).remove(&node),
            };
        }
    }
}
