//! A month's itemised report in a fleet of 200 sites, and the writes for 2,000 namespaces.

#[path = "../../tests/page/large.rs"]
mod large;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use harness::{Action, gpu_pod, wait_until};
use serde_json::json;

use crate::{fleet, median, report};

const NAMESPACES: usize = 2000;

pub async fn reports() {
    let fleet = fleet().without_peers().install(&["shelf"]).await;
    let largest = large::fill(&fleet["shelf"], 10, 25).await;
    report(
        "largest sheet: 200 sites, 50 namespaces each, 25 months",
        format!("{:.1} KiB", largest as f64 / 1024.0),
        "",
    );
    for keys in [
        "namespace",
        "quota,namespace,model,day",
        "site,namespace,day",
    ] {
        let mut times = Vec::new();
        let mut lines = 0;
        for _ in 0..5 {
            let mut command = fleet.sandbox.command(env!("CARGO_BIN_EXE_kubectl-gpupact"));
            command.env("KUBECONFIG", fleet.kubeconfig());
            command.args([
                "report",
                "--context=shelf",
                "--month=last",
                "-o=csv",
                "--by",
                keys,
            ]);
            let began = Instant::now();
            lines = fleet.sandbox.run(command).await.ok().lines().count();
            times.push(began.elapsed().as_secs_f64());
        }
        report(
            &format!("a month's report by {keys}"),
            format!("{:.2} s", median(times)),
            format!("{lines} lines"),
        );
    }
}

pub async fn namespaces() {
    let fleet = fleet().without_peers().api_proxy().start(&["shelf"]).await;
    let site = &fleet["shelf"];
    for number in 1..NAMESPACES {
        let namespace = json!({"metadata": {"name": format!("project-{number}"), "labels": {"team": "vision"}}});
        site.post("/api/v1/namespaces", &namespace).await.unwrap();
    }
    let writes = Arc::new(AtomicUsize::new(0));
    let counter = writes.clone();
    site.api_proxy().set_rule(move |call| {
        let is_ours = !call.starts_with("GET ") && call.contains("appliedgpuquotas");
        counter.fetch_add(is_ours.into(), Ordering::Relaxed);
        Action::Pass
    });
    let began = Instant::now();
    fleet.add_quota("vision", json!({"limit": 1000})).await;
    while writes.load(Ordering::Relaxed) < NAMESPACES {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    report(
        "until 2,000 namespaces have their AppliedGpuQuota",
        format!("{:.0} s", began.elapsed().as_secs_f64()),
        "",
    );

    let own = "/apis/gpupact.internal/v1alpha1/namespaces/vision/appliedgpuquotas/vision";
    let (began, before) = (Instant::now(), writes.load(Ordering::Relaxed));
    let mut lags = Vec::new();
    while began.elapsed() < Duration::from_secs(30) {
        site.create_pod("vision", &gpu_pod("train-", 1))
            .await
            .unwrap();
        let created = Instant::now();
        let held = (lags.len() + 1).to_string();
        wait_until("its own figure", held, async || {
            site.get(own).await["status"]["inUseHere"].take()
        })
        .await;
        lags.push(created.elapsed().as_secs_f64());
    }
    let rate = (writes.load(Ordering::Relaxed) - before) as f64 / began.elapsed().as_secs_f64();
    report(
        "  their writes while pods keep starting",
        format!("{rate:.1} a second"),
        "",
    );
    report(
        "  from a create until its own namespace shows it",
        format!("{:.1} s", median(lags)),
        "",
    );
}
