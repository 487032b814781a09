//! Sites and quotas.

use kube::ResourceExt;

use super::Doctor;
use super::install::Install;
use crate::api::{Condition, GpuQuota, GpuSite, LabelSelector};
use crate::cluster::{self, Labelled};
use crate::view::list;

const UNREPORTED: &str = "no controller has reported on it";
const CHECK_CONTROLLER: &str = "check that the controller runs";

impl Doctor<'_> {
    pub(super) fn check_sites(&mut self, install: &Install, sites: &[GpuSite]) {
        if install.has_peers
            && let Some(name) = &install.site
            && !sites.iter().any(|site| site.name_any() == *name)
        {
            let fix = format!(
                "kubectl gpupact site add {name} --peer, with its addresses, at every site"
            );
            self.fail("sites", format!("this site, {name}, has no GpuSite"), fix);
        }
        let mut in_contact = Vec::new();
        for site in sites {
            if !site.spec.retired && self.check_site(site) {
                in_contact.push(site.name_any());
            }
        }
        if !in_contact.is_empty() {
            self.pass("sites", format!("in contact: {}", list(in_contact, ", ")));
        }
    }

    /// Returns whether it is in contact.
    fn check_site(&mut self, site: &GpuSite) -> bool {
        let name = site.name_any();
        let check = format!("site {name}");
        let conditions = site
            .status
            .as_ref()
            .map_or(&[][..], |status| &status.conditions);
        let Some(Condition {
            reason, message, ..
        }) = conditions.first()
        else {
            self.fail(&check, UNREPORTED, CHECK_CONTROLLER);
            return false;
        };
        // A site has this condition only while it is false.
        if conditions
            .iter()
            .any(|condition| condition.type_ == "Counted")
        {
            self.fail(
                &check,
                "it is not counting its pods",
                format!("run doctor at {name}"),
            );
        }
        match reason.as_str() {
            "ThisSite" | "InContact" => return true,
            "NoPeerCertificate" => {
                self.fail(&check, message, "set the chart's peers.enabled to true");
            }
            "Silent" => {
                let fix = if site.spec.addresses.is_empty() {
                    format!("run doctor at {name}; it needs the GpuSite of a site with an address")
                } else {
                    format!(
                        "check that {} leads to port 7946 of its controller, \
                         and that it has this site's GpuSite and the same CA",
                        list(&site.spec.addresses, " or ")
                    )
                };
                self.fail(&check, format!("it is unreachable. {message}"), fix);
            }
            _ => self.fail(&check, message, format!("kubectl describe gpusite {name}")),
        }
        false
    }

    pub(super) async fn check_quotas(
        &mut self,
        install: &Install,
        sites: &[GpuSite],
        quotas: &[GpuQuota],
    ) {
        let namespaces = cluster::list::<Labelled>(&self.client, "/api/v1/namespaces").await;
        let namespaces = self.answer_or_unknown("namespaces", namespaces);
        let mut site_names: Vec<String> = sites
            .iter()
            .filter(|site| !site.spec.retired)
            .map(ResourceExt::name_any)
            .collect();
        if site_names.is_empty()
            && let Some(own) = &install.site
        {
            site_names.push(own.clone());
        }
        for quota in quotas {
            self.check_quota(quota, &site_names, namespaces.as_deref());
        }
    }

    /// `namespaces` is absent if they could not be listed.
    fn check_quota(&mut self, quota: &GpuQuota, sites: &[String], namespaces: Option<&[Labelled]>) {
        let name = quota.name_any();
        let check = format!("quota {name}");
        let checks_before = self.report.checks.len();

        let home = &quota.spec.home;
        let conditions = quota
            .status
            .as_ref()
            .map_or(&[][..], |status| &status.conditions);
        if !sites.is_empty() && !sites.contains(home) {
            let fix = format!(
                "set spec.home to one of {}, at every site",
                list(sites, ", ")
            );
            self.fail(&check, format!("its home, {home}, is no site"), fix);
        } else if let Some(condition) = conditions.iter().find(|condition| is_failure(condition)) {
            let detail = format!("{}: {}", condition.reason, condition.message);
            let fix = format!("as it says; kubectl describe gpuquota {name} has the rest");
            self.fail(&check, detail, fix);
        } else if conditions.is_empty() {
            self.fail(&check, UNREPORTED, CHECK_CONTROLLER);
        }

        let selector = &quota.spec.namespace_selector;
        let is_selected = |namespace: &&Labelled| selector.matches(&namespace.metadata.labels);
        let selected = namespaces.map(|all| all.iter().filter(is_selected).count());
        if selected == Some(0) {
            let detail = "it selects no namespace, so it limits nothing here";
            let fix = format!(
                "{}, or correct spec.namespaceSelector",
                how_to_label(selector)
            );
            self.fail(&check, detail, fix);
        }

        if self.report.checks.len() == checks_before {
            let count = selected.map_or("unknown".to_owned(), |count| count.to_string());
            self.pass(&check, format!("in effect; namespaces selected: {count}"));
        }
    }
}

/// `Counted` and `DevicesKnown` have checks of their own, which work with no controller running.
fn is_failure(condition: &Condition) -> bool {
    condition.status != "True" && !["Counted", "DevicesKnown"].contains(&condition.type_.as_str())
}

fn how_to_label(selector: &LabelSelector) -> String {
    if selector.match_labels.is_empty() {
        return "label a namespace".to_owned();
    }
    let mut command = "kubectl label namespace NAME".to_owned();
    for (key, value) in &selector.match_labels {
        command += &format!(" {key}={value}");
    }
    command
}
