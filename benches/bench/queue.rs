//! How soon a queued pod starts, and what a long queue costs the rest.

use std::time::Instant;

use futures::StreamExt;
use harness::{gpu_pod, wait_until};
use serde_json::json;

use crate::load::{QUOTA, ample, create_many, latencies, memory, millis_since};
use crate::{fleet, median, report, report_times};

const QUEUED: &str = "queued";
const WAITING: usize = 5000;

pub async fn run() {
    let (fleet, idle) = tokio::join!(ample(fleet()), ample(fleet()));
    for fleet in [&fleet, &idle] {
        fleet
            .add_quota(QUEUED, json!({"limit": 1, "enforcement": "Queue"}))
            .await;
        for site in &fleet.sites {
            wait_until("gating", true, async || {
                site.plane
                    .admin
                    .dry_run(QUEUED, &gpu_pod("probe-", 2))
                    .await
                    .is_ok()
            })
            .await;
        }
    }
    let (pod, mut times) = (gpu_pod("train-", 1), Vec::new());
    let mut running = (
        &fleet["shelf"],
        fleet["shelf"]
            .plane
            .admin
            .create_pod(QUEUED, &pod)
            .await
            .expect("a pod"),
    );
    for name in ["desk", "shelf"].into_iter().cycle().take(21) {
        let site = &fleet[name];
        running
            .0
            .wait_for_row(QUEUED, json!({"inUse": "1", "queue": null}))
            .await;
        let waiting = site
            .plane
            .admin
            .create_pod(QUEUED, &pod)
            .await
            .expect("a pod");
        wait_until("the queue", 1, async || {
            running.0.usage(QUEUED).await["queued"].take()
        })
        .await;
        let mut changes = std::pin::pin!(site.watch(&waiting).await);
        let began = Instant::now();
        running.0.remove_pod(&running.1).await;
        while changes.next().await.expect("a watch")["spec"]["schedulingGates"].is_array() {}
        times.push(millis_since(began));
        running = (site, waiting);
    }
    report(
        "from a delete at one site to a gate's removal at another, p50",
        format!("{:.1} ms", median(times)),
        "",
    );

    let (site, idle) = (&fleet["shelf"], &idle["shelf"]);
    create_many(site, QUEUED, &pod, WAITING, 16).await;
    wait_until("the queue", WAITING, async || {
        site.usage(QUEUED).await["queued"].take()
    })
    .await;
    let [ours, theirs] = latencies([(site, QUOTA), (idle, QUOTA)], false).await;
    report_times(
        "one create under another quota, p50, with 5,000 waiting",
        ours,
        theirs,
        "with none",
    );
    let (ours, theirs) = (memory(site, "VmRSS"), memory(idle, "VmRSS"));
    report(
        "memory with 5,000 waiting",
        format!("{ours:.1} MiB = {:.2}x", ours / theirs),
        format!("with none: {theirs:.1} MiB"),
    );
    let [ours, theirs] = latencies([(site, QUEUED), (idle, QUEUED)], false).await;
    report_times(
        "one create that joins the queue, p50, with 5,000 waiting",
        ours,
        theirs,
        "with 400 at most",
    );
}
