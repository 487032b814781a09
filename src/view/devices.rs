//! What a site offers that looks like a GPU, and that a quota would miss or charge wrongly.

use std::collections::BTreeSet;

use super::{Finding, list};
use crate::api::GpuQuotaSpec;
use crate::workload::{Hardware, Interception, Labels, Rates, vendors};

const PRODUCT: &str = "nvidia.com/gpu.product";

/// It names no node, so that it does not change as nodes come and go.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    pub reason: &'static str,
    pub detail: String,
    pub fix: String,
}

/// The condition `DevicesKnown`.
pub fn devices_known(gaps: &BTreeSet<Gap>) -> Result<Finding, Finding> {
    let Some(first) = gaps.first() else {
        return Ok(Finding::new(
            "AllCounted",
            "It has a rate for all that looks like a GPU here.".to_owned(),
        ));
    };
    let sentences = gaps
        .iter()
        .map(|gap| format!("{}: {}.", gap.detail, gap.fix));
    Err(Finding::new(
        first.reason,
        format!("At this site, {}", list(sentences, " Also, ")),
    ))
}

/// Without a `spec`, those of a quota that has only the built-in rates. A rate of the quota's own, be it 0,
/// shows that someone has thought of the name, and closes its gap.
pub fn device_gaps(
    spec: Option<&GpuQuotaSpec>,
    site: &str,
    hardware: &Hardware,
    interception: Option<&Interception>,
) -> BTreeSet<Gap> {
    let rates = spec.map(|spec| Rates::of(spec, site)).unwrap_or_default();
    let (mut gaps, mut offered) = (BTreeSet::new(), BTreeSet::new());
    let mut has_gpu_nodes = false;
    for (node, resources) in &hardware.resources {
        let Some(labels) = hardware.nodes.get(node) else {
            continue;
        };
        let has_counted = resources
            .iter()
            .any(|name| rates.counts(name) || Rates::default().counts(name));
        let is_gpu = |name: &&String| {
            rates.counts(name)
                || (vendors::looks_like_gpu(name) && !(has_counted && vendors::is_measure(name)))
        };
        for resource in resources.iter().filter(is_gpu) {
            has_gpu_nodes = true;
            if rates.selects(labels) {
                offered.insert(resource.as_str());
                gaps.extend(parts_as_whole(resource, labels, &rates));
            } else {
                gaps.extend(missed_model(labels, &rates));
            }
        }
    }
    for resource in offered
        .into_iter()
        .filter(|resource| !rates.overrides(resource))
    {
        let is_sent = interception.is_none_or(|sent| sent.covers(resource));
        let places = ["resources", "resourcePrefixes"];
        gaps.extend(missed_name(
            &format!("nodes offer {resource}"),
            resource,
            rates.counts(resource),
            is_sent,
            places,
        ));
    }
    let classes = Vec::from_iter(
        hardware
            .classes
            .iter()
            .filter(|class| vendors::looks_like_gpu(class)),
    );
    for class in classes.iter().filter(|class| !rates.overrides_class(class)) {
        let is_sent = interception.is_none_or(|sent| sent.covers_device_class(class));
        let (what, places) = (
            format!("there is the DeviceClass {class}"),
            ["deviceClasses", "deviceClassPrefixes"],
        );
        gaps.extend(missed_name(
            &what,
            class,
            rates.counts_class(class),
            is_sent,
            places,
        ));
    }
    let is_decided = spec
        .and_then(|spec| spec.site(site))
        .is_some_and(|entry| entry.scales_from_zero.is_some());
    let has_own_nodes = hardware.nodes.values().any(|labels| rates.selects(labels));
    if rates.selects_nodes()
        && !has_gpu_nodes
        && classes.is_empty()
        && !has_own_nodes
        && !is_decided
    {
        gaps.insert(Gap {
            reason: "NoGpuNode",
            detail: "no node has a GPU now, so a pod that names no model counts only once it is bound".to_owned(),
            fix: format!(
                "in spec.sites, give {site} scalesFromZero: true if an autoscaler brings such nodes, else false"
            ),
        });
    }
    gaps
}

/// `field` is the quota's map of rates, and `value` the chart's list of what the webhook is sent.
fn missed_name(
    what: &str,
    name: &str,
    is_counted: bool,
    is_sent: bool,
    [field, value]: [&str; 2],
) -> Option<Gap> {
    let rate = format!(
        "give it a rate in the GpuQuota's spec.{field}, such as {name}: 1, or 0 if it is no GPU"
    );
    let send = format!("add it to the chart's webhook.{value}");
    let (reason, problem, fix) = match (is_counted, is_sent) {
        (true, true) => return None,
        (true, false) => (
            "DeviceNotIntercepted",
            "not intercepted, so its pods are never refused",
            send,
        ),
        (false, true) => ("DeviceNotCounted", "not counted", rate),
        (false, false) => (
            "DeviceNotCounted",
            "not intercepted or counted",
            format!("{send}, and {rate}"),
        ),
    };
    Some(Gap {
        reason,
        detail: format!("{what}, which is {problem}"),
        fix,
    })
}

fn parts_as_whole(resource: &str, node: &Labels, rates: &Rates) -> Option<Gap> {
    let label = vendors::label_of_parts(resource, node).filter(|_| !rates.overrides(resource))?;
    Some(Gap {
        reason: "PartsChargedAsWhole",
        detail: format!(
            "on nodes with {label}, each {resource} is a part of a GPU and is charged as a whole one"
        ),
        fix: format!(
            "say what it is worth in the GpuQuota's spec.resources, such as {resource}: 250m, or 1"
        ),
    })
}

/// For a node that the quota does not select, but would if its card were not shared or cut.
fn missed_model(node: &Labels, rates: &Rates) -> Option<Gap> {
    let product = node
        .get(PRODUCT)
        .filter(|product| vendors::whole_product(product) != *product)?;
    let mut whole = node.clone();
    whole.insert(
        PRODUCT.to_owned(),
        vendors::whole_product(product).to_owned(),
    );
    rates.selects(&whole).then(|| Gap {
        reason: "ModelNotSelected",
        detail: format!(
            "nodes with {PRODUCT}={product} have the quota's model and are not counted"
        ),
        fix: format!("select {product} too in spec.nodeLabelSelector, with the operator In"),
    })
}
