//! Sites, quotas and nodes.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::ResourceExt;

use super::Doctor;
use super::install::Install;
use crate::api::{Condition, GpuQuota, GpuSite};
use crate::view::list;
use crate::workload::Rates;

/// A node's resource with one of these in its name is taken for a GPU, or a part of one.
const GPU_WORDS: [&str; 5] = ["gpu", "/mig-", "gaudi", "px_nps", "i915"];
/// Unless it has one of these: it then measures something else.
const OTHER_WORDS: [&str; 4] = ["mem", "cores", "monitoring", "tiles"];

impl Doctor<'_> {
    pub(super) fn check_sites(&mut self, install: &Install, sites: &[GpuSite]) {
        if let Some(name) = install
            .site
            .as_ref()
            .filter(|name| install.has_peers && !sites.iter().any(|site| site.name_any() == **name))
        {
            self.fail(
                "sites",
                format!("this site, {name}, has no GpuSite"),
                format!("kubectl gpupact site add {name} --peer, with its addresses, at every site"),
            );
        }
        let mut in_contact = Vec::new();
        for site in sites.iter().filter(|site| !site.spec.retired) {
            let (name, check) = (site.name_any(), format!("site {}", site.name_any()));
            let Some(Condition { reason, message, .. }) =
                site.status.as_ref().and_then(|status| status.conditions.first())
            else {
                self.fail(&check, "no controller has reported on it", "check that the controller runs");
                continue;
            };
            match reason.as_str() {
                "ThisSite" | "InContact" => in_contact.push(name),
                "NoPeerCertificate" => self.fail(&check, message, "set the chart's peers.enabled to true"),
                "Silent" if site.spec.addresses.is_empty() => {
                    self.fail(
                        &check,
                        format!("it is unreachable. {message}"),
                        format!("run doctor at {name}; it needs the GpuSite of a site with an address"),
                    );
                }
                "Silent" => {
                    let fix = format!(
                        "check that {} leads to port 7946 of its controller, and that it has this site's GpuSite and the same CA",
                        list(&site.spec.addresses, " or ")
                    );
                    self.fail(&check, format!("it is unreachable. {message}"), fix);
                }
                _ => self.fail(&check, message, format!("kubectl describe gpusite {name}")),
            }
        }
        if !in_contact.is_empty() {
            self.pass("sites", format!("in contact: {}", list(in_contact, ", ")));
        }
    }

    pub(super) async fn check_quotas(&mut self, install: &Install, sites: &[GpuSite], quotas: &[GpuQuota]) {
        let namespaces = self.list::<Namespace>("namespaces").await;
        let mut names: Vec<String> =
            sites.iter().filter(|site| !site.spec.retired).map(ResourceExt::name_any).collect();
        if names.is_empty() {
            names.extend(install.site.clone());
        }
        for quota in quotas {
            let (name, home, check) = (quota.name_any(), &quota.spec.home, format!("quota {}", quota.name_any()));
            let selected = namespaces.as_ref().map(|all| {
                all.iter().filter(|namespace| quota.spec.namespace_selector.matches(namespace.labels())).count()
            });
            let conditions = quota.status.as_ref().map(|status| status.conditions.as_slice()).unwrap_or_default();
            let before = self.report.checks.len();
            if !names.is_empty() && !names.contains(home) {
                self.fail(
                    &check,
                    format!("its home, {home}, is no site"),
                    format!("set spec.home to one of {}, at every site", list(&names, ", ")),
                );
            } else if let Some(condition) = conditions.iter().find(|condition| condition.status != "True") {
                self.fail(
                    &check,
                    format!("{}: {}", condition.reason, condition.message),
                    format!("as it says; kubectl describe gpuquota {name} has the rest"),
                );
            } else if conditions.is_empty() {
                self.fail(&check, "no controller has reported on it", "check that the controller runs");
            }
            if selected == Some(0) {
                let labels: Vec<String> = quota
                    .spec
                    .namespace_selector
                    .match_labels
                    .iter()
                    .map(|(key, value)| format!("{key}={value}"))
                    .collect();
                let label = if labels.is_empty() {
                    "label a namespace".to_owned()
                } else {
                    format!("kubectl label namespace NAME {}", labels.join(" "))
                };
                self.fail(
                    &check,
                    "it selects no namespace, so it limits nothing here",
                    format!("{label}, or correct spec.namespaceSelector"),
                );
            }
            if self.report.checks.len() == before {
                self.pass(
                    &check,
                    format!(
                        "in effect; namespaces selected: {}",
                        selected.map_or("unknown".to_owned(), |count| count.to_string())
                    ),
                );
            }
        }
    }

    pub(super) async fn check_nodes(&mut self, install: &Install, quotas: &[GpuQuota]) {
        let (Some(nodes), Some(interception)) = (self.list::<Node>("nodes").await, &install.interception) else {
            return;
        };
        let rates: Vec<Rates> = quotas.iter().map(|quota| Rates::of(&quota.spec)).chain([Rates::default()]).collect();
        let is_counted = |resource: &str| rates.iter().any(|rates| rates.counts(resource));
        let has_any = |resource: &str, words: &[&str]| words.iter().any(|word| resource.contains(word));
        let capacities = nodes.iter().filter_map(|node| node.status.as_ref()?.capacity.as_ref()).flatten();
        let offered = capacities.filter(|(_, amount)| amount.0 != "0").map(|(resource, _)| resource.as_str());
        let gpus: BTreeSet<&str> = offered
            .filter(|resource| {
                is_counted(resource) || (has_any(resource, &GPU_WORDS) && !has_any(resource, &OTHER_WORDS))
            })
            .collect();
        for resource in &gpus {
            let count = format!("give it a rate in each GpuQuota's spec.resources, such as {resource}: 1");
            match (interception.covers(resource), is_counted(resource)) {
                (true, true) => self.pass("nodes", format!("{resource} is counted and intercepted")),
                (true, false) => self.fail("nodes", format!("they offer {resource}, which no quota counts"), count),
                (false, counted) => {
                    let fix = format!(
                        "add it to the chart's webhook.resourcePrefixes{}",
                        if counted { String::new() } else { format!(", and {count}") }
                    );
                    self.fail(
                        "nodes",
                        format!("they offer {resource}, which is not intercepted, so its pods are never refused"),
                        fix,
                    );
                }
            }
        }
        if gpus.is_empty() {
            self.note("nodes", "none offers a GPU", "if some have one, check its device plugin");
        }
    }
}
