//! Random mixes of Jobs, rollouts, groups and claims, with evictions and scaling, through the real
//! controllers and scheduler. Two sites share a team's quota, its department's, and one for a model.
//!
//! `MIX_SEEDS=1,2,3` picks the seeds. A seed fixes what is submitted and done, but not its timing.

use std::collections::BTreeMap;

use harness::{kubernetes_minor, wait_for, wait_until};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::claims::{CLASS, add_template, exactly, offer_devices};
use crate::queue::{is_gated, wait_for_gating};
use crate::workloads::{CONTROLLERS, Workload};
use crate::*;

const NAMESPACES: [&str; 2] = [QUOTA, "department"];
const LIMITS: [(&str, u64); 3] = [(QUOTA, 6), ("department", 8), ("h100", 5)];
/// Each has at most two pods of one GPU. So whatever they hold, one of them has room to surge.
const SERVICES: usize = 2;
const TENANTS_PODS: &str = "/api/v1/pods?fieldSelector=metadata.namespace!=gpupact-system";
const STEPS: usize = 30;

struct Mix<'a> {
    fleet: &'a Fleet,
    rng: SmallRng,
    has_dra: bool,
    submitted: Vec<Submitted<'a>>,
    /// The most that each quota's pods held at once.
    peaks: BTreeMap<&'static str, u64>,
    done: BTreeMap<&'static str, usize>,
}

struct Submitted<'a> {
    site: &'a Site,
    workload: Workload,
    was_evicted: bool,
}

#[tokio::test]
async fn in_random_mixes_of_workloads_the_cap_holds_and_all_that_can_finish_does() {
    let has_dra = kubernetes_minor() >= 34;
    let fleet = found(has_dra).await;
    let seeds = std::env::var("MIX_SEEDS").unwrap_or_else(|_| "1".to_owned());
    for seed in seeds.split(',') {
        let mut mix = Mix {
            fleet: &fleet,
            rng: SmallRng::seed_from_u64(seed.parse().expect("a number")),
            has_dra,
            submitted: Vec::new(),
            peaks: BTreeMap::new(),
            done: BTreeMap::new(),
        };
        println!("seed {seed}");
        for step in 0..STEPS {
            mix.act(&format!("s{seed}-{step}")).await;
            mix.tend(0.1).await;
        }
        mix.finish().await;
        println!("seed {seed}: {:?}, with peaks of {:?}", mix.done, mix.peaks);
        let was_full = |(quota, limit): &(&str, u64)| mix.peaks[quota] + 1 >= *limit;
        assert!(LIMITS.iter().any(was_full), "no quota was ever near full");
    }
}

async fn found(has_dra: bool) -> Fleet {
    let fleet = fleet().start(&["shelf", "desk"]).await;
    for site in &fleet.sites {
        let claims = if has_dra {
            ",resource-claim-controller"
        } else {
            ""
        };
        let controllers = format!("{CONTROLLERS},garbage-collector-controller{claims}");
        site.plane.start_controllers(&controllers);
        site.plane.start_scheduler();
        for model in ["h100", "l4"] {
            site.add_node(model, json!({"model": model}), 16).await;
        }
    }
    let everyone = json!({"matchExpressions": [{"key": "team", "operator": "Exists"}]});
    for (quota, limit) in LIMITS {
        let mut spec = json!({"limit": limit, "enforcement": "Queue"});
        if quota != QUOTA {
            spec["namespaceSelector"] = everyone.clone();
        }
        if quota == "h100" {
            spec["nodeLabelSelector"] = json!({"matchLabels": {"model": "h100"}});
            spec["home"] = json!("desk");
        }
        fleet.add_quota(quota, spec).await;
    }
    for site in &fleet.sites {
        wait_for_gating(site).await;
        if has_dra {
            offer_devices(site, "h100", 16).await;
            for namespace in NAMESPACES {
                add_template(site, namespace, "one", exactly(CLASS, 1)).await;
            }
        }
    }
    fleet
}

impl Mix<'_> {
    async fn act(&mut self, name: &str) {
        let mut services = Vec::new();
        for (place, submitted) in self.submitted.iter().enumerate() {
            if !submitted.workload.is_job() {
                services.push(place);
            }
        }
        let service = services
            .choose(&mut self.rng)
            .map(|it| &self.submitted[*it]);
        let deed = match (self.rng.random_range(0..10), service) {
            (0 | 1, Some(Submitted { site, workload, .. })) => {
                workload.restart(site).await;
                "rollouts"
            }
            (2, Some(Submitted { site, workload, .. })) => {
                workload.scale(site, self.rng.random_range(1..=2)).await;
                "scalings"
            }
            (0..=3, _) if services.len() < SERVICES => {
                let workload = match self.rng.random_range(0..3) {
                    0 => Workload::deployment(name, 2),
                    1 => Workload::deployment(name, 2).in_group(name, 2),
                    _ => Workload::stateful_set(name, 2, "Parallel").in_group(name, 2),
                };
                self.submit(workload).await;
                "services"
            }
            (4 | 5, _) => self.evict().await,
            _ => {
                let width = self.rng.random_range(1..=4);
                let job = Workload::job(name, width + self.rng.random_range(0..=2), width);
                let job = match width {
                    1 => job.with_gpus(self.rng.random_range(1..=4)),
                    // Jobs share their label, and are groups of their own all the same.
                    _ if self.rng.random_bool(0.7) => job.in_group("ring", width),
                    _ => job,
                };
                self.submit(job).await;
                "jobs"
            }
        };
        *self.done.entry(deed).or_default() += 1;
    }

    async fn submit(&mut self, mut workload: Workload) {
        workload.namespace = NAMESPACES[self.rng.random_range(0..2)];
        let workload = match self.rng.random_range(0..3) {
            0 if self.has_dra => workload.with_template("one"),
            1 => workload.with_pods("nodeSelector", json!({"model": "h100"})),
            _ => workload.with_pods("nodeSelector", json!({"model": "l4"})),
        };
        let site = &self.fleet.sites[self.rng.random_range(0..2)];
        self.submitted.push(Submitted {
            site,
            workload: workload.submit(site).await,
            was_evicted: false,
        });
    }

    /// Once for each workload, as a Job's back-off doubles.
    async fn evict(&mut self) -> &'static str {
        let first = self.rng.random_range(0..STEPS);
        for step in 0..self.submitted.len() {
            let place = (first + step) % self.submitted.len();
            let Submitted {
                site,
                workload,
                was_evicted,
            } = &mut self.submitted[place];
            let pods = workload.pods(site).await;
            if let Some(pod) = pods
                .iter()
                .find(|pod| kubelet::is_bound(pod) && !*was_evicted)
            {
                let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}});
                _ = site
                    .post(&format!("{}/eviction", kubelet::path(pod)), &eviction)
                    .await;
                *was_evicted = true;
                return "evictions";
            }
        }
        "pauses"
    }

    /// Checks the cap and plays the kubelets. Each Job's pods succeed with this chance.
    async fn tend(&mut self, chance: f64) {
        self.check_cap().await;
        for site in &self.fleet.sites {
            for namespace in NAMESPACES {
                kubelet::tend(site, namespace).await;
            }
        }
        for Submitted { site, workload, .. } in &self.submitted {
            if workload.is_job() && self.rng.random_bool(chance) {
                succeed(site, workload).await;
            }
        }
    }

    /// Only this test ends a pod that has a node, so what it sees at one site is still there when it
    /// has looked at the next.
    async fn check_cap(&mut self) {
        let mut held = BTreeMap::from(LIMITS.map(|(quota, _)| (quota, 0)));
        for site in &self.fleet.sites {
            for pod in site.list(TENANTS_PODS).await {
                // A Job's finalizer keeps a pod for a moment after it has been stopped.
                let is_stopped = pod["metadata"]["deletionGracePeriodSeconds"] == 0;
                if !kubelet::is_bound(&pod) || kubelet::has_ended(&pod) || is_stopped {
                    continue;
                }
                let limits = &pod["spec"]["containers"][0]["resources"]["limits"];
                let gpus = limits["nvidia.com/gpu"]
                    .as_str()
                    .map_or(1, |it| it.parse().unwrap());
                let is_under = [
                    pod["metadata"]["namespace"] == QUOTA,
                    true,
                    pod["spec"]["nodeName"] == "h100",
                ];
                for ((quota, _), is_under) in LIMITS.into_iter().zip(is_under) {
                    *held.entry(quota).or_default() += if is_under { gpus } else { 0 };
                }
            }
        }
        for (quota, limit) in LIMITS {
            assert!(held[quota] <= limit, "pods hold {held:?}");
            let peak = self.peaks.entry(quota).or_default();
            *peak = held[quota].max(*peak);
        }
    }

    /// Each pod that has not ended, with what it was last told.
    async fn describe_waiting(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for site in &self.fleet.sites {
            let events = site
                .list("/apis/events.k8s.io/v1/events?fieldSelector=reportingController=gpupact")
                .await;
            for pod in site
                .list(TENANTS_PODS)
                .await
                .iter()
                .filter(|pod| !kubelet::has_ended(pod))
            {
                let told = events
                    .iter()
                    .rfind(|it| it["regarding"]["uid"] == pod["metadata"]["uid"]);
                let note = told
                    .filter(|_| is_gated(pod))
                    .and_then(|it| it["note"].as_str());
                lines.push(format!(
                    "{} at {}: {}",
                    kubelet::path(pod),
                    site.name,
                    note.unwrap_or("-")
                ));
            }
        }
        lines
    }

    /// Each workload is deleted once it is done. Nothing else helps the rest along.
    async fn finish(&mut self) {
        while !self.submitted.is_empty() {
            let place = wait_for("one more workload to be done", async || {
                self.tend(1.0).await;
                for (place, Submitted { site, workload, .. }) in self.submitted.iter().enumerate() {
                    if workload.is_done(site).await {
                        return Ok(place);
                    }
                }
                Err(self.describe_waiting().await)
            })
            .await;
            let Submitted { site, workload, .. } = self.submitted.remove(place);
            site.delete(&format!("{}?propagationPolicy=Background", workload.path()))
                .await;
        }
        for (quota, _) in LIMITS {
            wait_until(&format!("the use of {quota}"), "0", async || {
                self.tend(1.0).await;
                self.fleet.sites[0].usage(quota).await["inUse"].take()
            })
            .await;
        }
    }
}

/// A group's pods can succeed only together, so half a group would run for ever.
async fn succeed(site: &Site, job: &Workload) {
    let spec = &job.object["spec"];
    let mut running = job.pods(site).await;
    running.retain(|pod| pod["status"]["phase"] == "Running");
    if spec["template"]["metadata"]["annotations"].is_object() {
        let (namespace, name) = (job.namespace, &job.name);
        let succeeded = format!(
            "/api/v1/namespaces/{namespace}/pods?labelSelector=app={name}&fieldSelector=status.phase=Succeeded"
        );
        let left = spec["completions"].as_u64().unwrap() - site.list(&succeeded).await.len() as u64;
        if (running.len() as u64) < left.min(spec["parallelism"].as_u64().unwrap()) {
            return;
        }
    }
    for pod in &running {
        site.set_phase(&kubelet::path(pod), "Succeeded").await;
    }
}
