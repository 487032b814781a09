//! What 50 teams cost, with 5,000 pods waiting at two sites.

use std::time::Instant;

use futures::{StreamExt, stream};
use harness::{Fleet, gpu_pod, wait_until};
use serde_json::{Value, json};

use crate::load::{call_directly, latencies, millis_since};
use crate::{fleet, median, report_times};

const QUOTA: &str = "company";
const TEAMS: usize = 50;
const WAITING: usize = 5000;
const HAND_OVERS: usize = 41;

/// A fleet, and the site and path of the one pod that runs in it.
struct Busy {
    fleet: Fleet,
    running: (usize, String),
}

pub async fn run() {
    let mut fleets = [Busy::start(true).await, Busy::start(false).await];
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..HAND_OVERS {
        for (busy, times) in fleets.iter_mut().zip(&mut times) {
            times.push(busy.hand_over().await);
        }
    }
    let [ours, theirs] = times.map(median);
    let what = "hand-over of a GPU, p50, with 50 teams and 5,000 waiting";
    report_times(what, ours, theirs, "with no teams");
    let [with, without] = fleets
        .each_ref()
        .map(|busy| (&busy.fleet["shelf"], "team-0"));
    let [ours, theirs] = latencies([with, without], false).await;
    report_times(
        "one create that joins that queue, p50",
        ours,
        theirs,
        "with no teams",
    );
}

impl Busy {
    async fn start(has_teams: bool) -> Self {
        let fleet = fleet().start(&["shelf", "desk"]).await;
        let names: Vec<String> = (0..TEAMS).map(|number| format!("team-{number}")).collect();
        let team = |name: &String| json!({"name": name, "namespaceSelector": {"matchLabels": {"team": name}}});
        let teams: Value = names.iter().filter(|_| has_teams).map(team).collect();
        let everyone = json!({"matchExpressions": [{"key": "team", "operator": "Exists"}]});
        let spec = json!({"limit": 1, "enforcement": "Queue", "namespaceSelector": everyone, "teams": teams});
        fleet.add_quota(QUOTA, spec).await;
        for site in &fleet.sites {
            call_directly(site).await;
            for name in &names {
                site.create_namespace(name, json!({"team": name})).await;
            }
            let probe = gpu_pod("probe-", 2);
            let is_gated = async || site.plane.admin.dry_run(QUOTA, &probe).await.is_ok();
            wait_until("gating", true, is_gated).await;
        }
        let pod = gpu_pod("train-", 1);
        let create = async |site: usize, namespace: &str| {
            let admin = &fleet.sites[site].plane.admin;
            admin.create_pod(namespace, &pod).await.expect("a pod")
        };
        let running = (0, create(0, QUOTA).await);
        fleet.sites[0]
            .wait_for_row(QUOTA, json!({"inUse": "1"}))
            .await;
        let waits = async |number: usize| _ = create(number % 2, &names[number / 2 % TEAMS]).await;
        stream::iter(0..WAITING)
            .for_each_concurrent(16, waits)
            .await;
        Self { fleet, running }
    }

    /// From the running pod's deletion until the next, at either site, has lost its gate.
    async fn hand_over(&mut self) -> f64 {
        let sites = &self.fleet.sites;
        let (at, pod) = &self.running;
        sites[*at]
            .wait_for_row(QUOTA, json!({"inUse": "1", "reserved": "0"}))
            .await;
        // So that no round from the last hand-over is still in the way.
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        let mut watches = Vec::new();
        for (at, site) in sites.iter().enumerate() {
            watches.push(
                site.watch_all("/api/v1/pods")
                    .await
                    .map(move |pod| (at, pod))
                    .boxed_local(),
            );
        }
        let mut changes = stream::select_all(watches);
        let began = Instant::now();
        sites[*at].remove_pod(pod).await;
        loop {
            let (at, pod) = changes.next().await.expect("a watch");
            let metadata = &pod["metadata"];
            if pod["spec"]["schedulingGates"].is_null() && metadata["deletionTimestamp"].is_null() {
                let text = |field: &str| metadata[field].as_str().expect("a name");
                let path = format!(
                    "/api/v1/namespaces/{}/pods/{}",
                    text("namespace"),
                    text("name")
                );
                self.running = (at, path);
                return millis_since(began);
            }
        }
    }
}
