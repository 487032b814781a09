//! Compares what the site's nodes and device classes offer with what each quota counts.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{PAUSE, Reconciler};
use crate::catalog::Catalog;
use crate::cluster::Follower;
use crate::sync::lock;
use crate::view::{self, Finding};
use crate::workload::{Hardware, Node, Offers, device_classes};

/// Device classes are few and seldom change, so they are not watched.
const CLASS_INTERVAL: Duration = Duration::from_secs(10);

/// A part is absent until it has been read.
#[derive(Clone, Default, PartialEq)]
struct Survey {
    resources: Option<Offers>,
    classes: Option<Result<Vec<String>, String>>,
}

impl Reconciler {
    pub(super) async fn survey_devices(&self) -> Infallible {
        let (offers, follower) = (Mutex::new(Survey::default()), Follower::new(&self.client));
        let keep = |node: Node| Some(node.offer());
        let nodes = follower.follow_path(Node::PATH, false, keep, |change| {
            Offers::follow(&mut lock(&offers).resources, change)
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
            let mut compared: Option<(Survey, Arc<Catalog>)> = None;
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

    fn compare(&self, offers: &Survey, catalog: &Catalog) {
        let Survey {
            resources: Some(resources),
            classes: Some(classes),
        } = offers
        else {
            return;
        };
        let listed_classes = classes.clone().unwrap_or_default();
        let hardware = Hardware::new(catalog.nodes.clone(), resources, listed_classes);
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
