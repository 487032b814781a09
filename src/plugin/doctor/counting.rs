//! Whether the site's pods are being counted, and whether all of its GPUs would be.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt};

use super::Doctor;
use super::install::Install;
use crate::api::GpuQuota;
use crate::cluster::{self, LEASE, Progress, call};
use crate::view::{self, Gap, list};
use crate::workload::{Hardware, Node, Nodes, Rates, device_classes};

/// A Lease that has not been renewed for this long has outlasted any change of accountant.
const ABANDONED: Duration = Duration::from_secs(20);

impl Doctor<'_> {
    pub(super) async fn check_counting(&mut self, quotas: &[GpuQuota]) {
        const CHECK: &str = "counting";
        let namespace = self.namespace;
        let found =
            call(Api::<Lease>::namespaced(self.client.clone(), namespace).get_opt(LEASE)).await;
        let Some(lease) = self.learn(CHECK, found) else {
            return;
        };
        let fix = format!(
            "mend what it names; kubectl -n {namespace} logs deployment/gpupact has the rest"
        );
        let mut counted = Vec::new();
        for quota in quotas {
            let conditions = quota.status.iter().flat_map(|status| &status.conditions);
            counted.extend(
                conditions
                    .filter(|condition| condition.type_ == "Counted")
                    .map(|found| (quota, found)),
            );
        }
        let renewed = lease
            .as_ref()
            .and_then(|lease| lease.spec.as_ref()?.renew_time.as_ref());
        let age = renewed.map(|time| {
            Duration::try_from(jiff::Timestamp::now().duration_since(time.0)).unwrap_or_default()
        });
        let written = counted
            .iter()
            .find(|(_, condition)| condition.status != "True");
        let written =
            written.map(|(_, condition)| format!("{}: {}", condition.reason, condition.message));
        let lapse = match age {
            Some(age) if age <= ABANDONED => {
                let Progress { counted_until, lapse } = lease.as_ref().map(Progress::read).unwrap_or_default();
                let lag = renewed.zip(counted_until).map(|(time, until)| time.0.as_second().saturating_sub(until));
                let lag = lag.map(|seconds| Duration::from_secs(seconds.max(0).unsigned_abs()));
                let restarting = lag.filter(|lag| *lag > ABANDONED).map(|lag| {
                    format!("the accountant has just started, and no pod has been counted for {}", view::span(lag))
                });
                lapse.map(|lapse| format!("{}: {}", lapse.reason, lapse.message)).or(written).or(restarting)
            }
            Some(age) => written.or(Some(format!(
                "no replica has been the accountant for {}, by this machine's clock, so nothing is freed or billed",
                view::span(age)
            ))),
            None => written.or(Some(format!("no replica has been the accountant in the namespace {namespace}"))),
        };
        match lapse {
            Some(lapse) => self.fail(CHECK, lapse, fix),
            None => self.pass(CHECK, "this site's pods are being counted"),
        }
        for (quota, condition) in counted
            .iter()
            .filter(|(_, condition)| condition.reason == "ChargedAtWorst")
        {
            self.note(
                &format!("quota {}", quota.name_any()),
                &condition.message,
                "upgrade gpupact, or delete that",
            );
        }
    }

    pub(super) async fn check_nodes(&mut self, install: &Install, quotas: &[GpuQuota]) {
        const CHECK: &str = "nodes";
        let (nodes, classes) = tokio::join!(
            cluster::list::<Node>(&self.client, Node::PATH),
            device_classes(&self.client)
        );
        let (Some(nodes), Some(interception)) = (self.learn(CHECK, nodes), &install.interception)
        else {
            return;
        };
        let hardware = Hardware {
            resources: nodes
                .iter()
                .map(|node| (node.metadata.name.clone(), node.resources()))
                .collect(),
            nodes: Arc::new(Nodes::from_iter(
                nodes
                    .into_iter()
                    .map(|node| (node.metadata.name, node.metadata.labels.into())),
            )),
            classes: self.learn("device classes", classes).unwrap_or_default(),
        };
        let mut gaps = BTreeMap::<Gap, Vec<String>>::new();
        let mut rates = vec![Rates::default()];
        for quota in quotas {
            let site = quota
                .status
                .as_ref()
                .and_then(|status| status.site.as_deref())
                .or(install.site.as_deref());
            let site = site.unwrap_or_default();
            rates.push(Rates::of(&quota.spec, site));
            for gap in view::device_gaps(Some(&quota.spec), site, &hardware, Some(interception)) {
                gaps.entry(gap).or_default().push(quota.name_any());
            }
        }
        if quotas.is_empty() {
            gaps.extend(
                view::device_gaps(None, "", &hardware, Some(interception))
                    .into_iter()
                    .map(|gap| (gap, Vec::new())),
            );
        }
        let offered: BTreeSet<&String> = hardware.resources.values().flatten().collect();
        let mut sound: Vec<&String> = offered
            .into_iter()
            .filter(|resource| {
                interception.covers(resource) && rates.iter().any(|rates| rates.counts(resource))
            })
            .collect();
        sound.extend(hardware.classes.iter().filter(|class| {
            interception.covers_device_class(class)
                && rates.iter().any(|rates| rates.counts_class(class))
        }));
        if sound.is_empty() && gaps.is_empty() {
            self.note(
                CHECK,
                "none offers a GPU",
                "if some have one, check its device plugin",
            );
        }
        for name in sound {
            self.pass(CHECK, format!("{name} is counted and intercepted"));
        }
        for (Gap { detail, fix, .. }, quotas) in gaps {
            let of = if quotas.is_empty() {
                String::new()
            } else {
                format!(" (quota {})", list(quotas, ", "))
            };
            self.fail(CHECK, format!("{detail}{of}"), fix);
        }
    }
}
