//! What a create costs, and what an idle fleet does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use harness::{Action, LinkState, Site, gpu_pod};
use serde_json::json;

use crate::load::{QUOTA, SITES, ample, call_directly, create_many, latencies, millis_since};
use crate::{fleet, median, report, report_times};

const BASELINE: &str = "baseline";

pub async fn against_resource_quota() {
    for replicas in [1, 2] {
        let fleet = ample(fleet().replicas(replicas)).await;
        compare(&fleet["shelf"], &format!("replicas: {replicas}")).await;
    }
}

/// With no quota the webhook allows at once, so this is what the call alone costs.
pub async fn floor() {
    let fleet = fleet().start(&SITES).await;
    let site = &fleet["shelf"];
    site.create_namespace(QUOTA, json!({})).await;
    call_directly(site).await;
    compare(site, "no quota").await;
}

async fn compare(site: &Site, what: &str) {
    site.create_namespace(BASELINE, json!({"gpupact.internal/bypass": "true"}))
        .await;
    let (quotas, gpus) = (
        "/api/v1/namespaces/baseline/resourcequotas",
        "requests.nvidia.com/gpu",
    );
    site.post(
        quotas,
        &json!({"metadata": {"name": "gpus"}, "spec": {"hard": {gpus: "100k"}}}),
    )
    .await
    .expect("a quota");
    // No controller manager runs, so the baseline is spared its work.
    site.patch(
        &format!("{quotas}/gpus/status"),
        json!({"status": {"hard": {gpus: "100k"}, "used": {gpus: "0"}}}),
    )
    .await;

    let targets = [(site, QUOTA), (site, BASELINE)];
    for (named, how) in [(false, "generated names"), (true, "given names")] {
        let [ours, theirs] = latencies(targets, named).await;
        report_times(
            &format!("one create, p50, {how}, {what}"),
            ours,
            theirs,
            "ResourceQuota",
        );
    }
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..5 {
        for ((site, namespace), rates) in targets.iter().zip(&mut rates) {
            rates.push(create_many(site, namespace, &gpu_pod("train-", 1), 800, 32).await);
        }
    }
    let [ours, theirs] = rates.map(median);
    let figure = format!("{ours:.0} = {:.2}x", ours / theirs);
    report(
        &format!("creates a second, 32 clients, {what}"),
        figure,
        format!("ResourceQuota: {theirs:.0}"),
    );
}

/// Each create takes the quota's one GPU from the other site.
pub async fn borrowing() {
    let fleet = fleet().start(&SITES[..2]).await;
    fleet
        .add_quota(
            QUOTA,
            json!({"limit": 1, "sites": [{"name": "desk", "restingShare": 1}]}),
        )
        .await;
    fleet.set_links("*", "*", LinkState::Delayed(Duration::from_millis(25)));
    let (site, mut times) = (&fleet["shelf"], Vec::new());
    for _ in 0..21 {
        fleet.wait_for_shares(QUOTA, &[0, 1], 0).await;
        let began = Instant::now();
        let pod = site
            .plane
            .admin
            .create_pod(QUOTA, &gpu_pod("train-", 1))
            .await
            .expect("a pod");
        times.push(millis_since(began));
        fleet.wait_for_shares(QUOTA, &[1, 0], 1).await;
        site.remove_pod(&pod).await;
    }
    let time = median(times);
    report(
        "a create that must borrow, p50",
        format!("{time:.1} ms = + {:.1} ms", time - 50.0),
        "one round trip: 50 ms",
    );
}

pub async fn idle_writes() {
    let fleet = fleet().replicas(2).api_proxy().start(&SITES).await;
    fleet.add_quota(QUOTA, json!({"limit": 7})).await;
    for site in &fleet.sites {
        site.wait_for_new_ledgers().await;
    }
    // The views follow within their longest interval, which is the only sign that they are done.
    tokio::time::sleep(Duration::from_secs(6)).await;
    let writes = Arc::new(AtomicUsize::new(0));
    for site in &fleet.sites {
        let writes = writes.clone();
        site.api_proxy().set_rule(move |call| {
            writes.fetch_add(
                usize::from(!call.starts_with("GET ") && !call.contains("/leases")),
                Ordering::Relaxed,
            );
            Action::Pass
        });
    }
    tokio::time::sleep(Duration::from_secs(65)).await;
    report(
        "API writes of an idle fleet in 65 s, Leases aside",
        writes.load(Ordering::Relaxed),
        "",
    );
}
