//! Sites and quotas.

use kube::ResourceExt;

use super::Doctor;
use super::install::Install;
use crate::api::{Condition, GpuQuota, GpuSite};
use crate::cluster::{self, Labelled};
use crate::view::list;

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
                format!(
                    "kubectl gpupact site add {name} --peer, with its addresses, at every site"
                ),
            );
        }
        let mut in_contact = Vec::new();
        for site in sites.iter().filter(|site| !site.spec.retired) {
            let (name, check) = (site.name_any(), format!("site {}", site.name_any()));
            let Some(Condition {
                reason, message, ..
            }) = site
                .status
                .as_ref()
                .and_then(|status| status.conditions.first())
            else {
                self.fail(
                    &check,
                    "no controller has reported on it",
                    "check that the controller runs",
                );
                continue;
            };
            if site
                .status
                .iter()
                .flat_map(|status| &status.conditions)
                .any(|condition| condition.type_ == "Counted")
            {
                self.fail(
                    &check,
                    "it is not counting its pods",
                    format!("run doctor at {name}"),
                );
            }
            match reason.as_str() {
                "ThisSite" | "InContact" => in_contact.push(name),
                "NoPeerCertificate" => {
                    self.fail(&check, message, "set the chart's peers.enabled to true")
                }
                "Silent" if site.spec.addresses.is_empty() => {
                    self.fail(
                        &check,
                        format!("it is unreachable. {message}"),
                        format!(
                            "run doctor at {name}; it needs the GpuSite of a site with an address"
                        ),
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

    pub(super) async fn check_quotas(
        &mut self,
        install: &Install,
        sites: &[GpuSite],
        quotas: &[GpuQuota],
    ) {
        let namespaces = cluster::list::<Labelled>(&self.client, "/api/v1/namespaces").await;
        let namespaces = self.learn("namespaces", namespaces);
        let mut names: Vec<String> = sites
            .iter()
            .filter(|site| !site.spec.retired)
            .map(ResourceExt::name_any)
            .collect();
        if names.is_empty() {
            names.extend(install.site.clone());
        }
        // The other two have checks of their own, which need no controller to have written them.
        let is_failure = |condition: &&Condition| {
            condition.status != "True"
                && !["Counted", "DevicesKnown"].contains(&condition.type_.as_str())
        };
        for quota in quotas {
            let (name, home, check) = (
                quota.name_any(),
                &quota.spec.home,
                format!("quota {}", quota.name_any()),
            );
            let selected = namespaces.as_ref().map(|all| {
                all.iter()
                    .filter(|namespace| {
                        quota
                            .spec
                            .namespace_selector
                            .matches(&namespace.metadata.labels)
                    })
                    .count()
            });
            let conditions = quota
                .status
                .as_ref()
                .map(|status| status.conditions.as_slice())
                .unwrap_or_default();
            let before = self.report.checks.len();
            if !names.is_empty() && !names.contains(home) {
                self.fail(
                    &check,
                    format!("its home, {home}, is no site"),
                    format!(
                        "set spec.home to one of {}, at every site",
                        list(&names, ", ")
                    ),
                );
            } else if let Some(condition) = conditions.iter().find(is_failure) {
                self.fail(
                    &check,
                    format!("{}: {}", condition.reason, condition.message),
                    format!("as it says; kubectl describe gpuquota {name} has the rest"),
                );
            } else if conditions.is_empty() {
                self.fail(
                    &check,
                    "no controller has reported on it",
                    "check that the controller runs",
                );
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
}
