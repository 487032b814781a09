//! Jobs, Deployments and StatefulSets for the queue's tests, and ways to follow their pods.

use harness::{wait_for, wait_until};
use jiff::Timestamp;

use crate::queue::{is_gated, starts};
use crate::*;

pub const CONTROLLERS: &str = "job,deployment,replicaset,statefulset";
const KINDS: [&str; 4] = [
    "batch/v1/namespaces/vision/jobs",
    "apps/v1/namespaces/vision/deployments",
    "apps/v1/namespaces/vision/statefulsets",
    "apps/v1/namespaces/vision/replicasets",
];

/// A workload whose pods have its name as their label `app`.
#[derive(Clone, Debug)]
pub struct Workload {
    pub namespace: &'static str,
    pub name: String,
    pub object: Value,
}

impl Workload {
    pub fn job(name: &str, completions: u64, parallelism: u64) -> Self {
        let spec = json!({"completions": completions, "parallelism": parallelism});
        Self::new("batch/v1", "Job", name, spec).with_pods("restartPolicy", json!("Never"))
    }

    pub fn deployment(name: &str, replicas: u64) -> Self {
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}});
        Self::new("apps/v1", "Deployment", name, spec)
    }

    pub fn stateful_set(name: &str, replicas: u64, policy: &str) -> Self {
        let selector = json!({"matchLabels": {"app": name}});
        let spec =
            json!({"replicas": replicas, "selector": selector, "podManagementPolicy": policy});
        Self::new("apps/v1", "StatefulSet", name, spec)
    }

    fn new(api_version: &str, kind: &str, name: &str, mut spec: Value) -> Self {
        spec["template"] =
            json!({"metadata": {"labels": {"app": name}}, "spec": gpu_pod("", 1)["spec"]});
        let object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        let workload = Self {
            namespace: QUOTA,
            name: name.to_owned(),
            object,
        };
        // So that only a test ends a pod that has a node.
        workload.with_pods("terminationGracePeriodSeconds", json!(600))
    }

    /// Sets a field of its pods' spec.
    pub fn with_pods(mut self, field: &str, value: Value) -> Self {
        self.object["spec"]["template"]["spec"][field] = value;
        self
    }

    pub fn with_gpus(self, gpus: u64) -> Self {
        self.with_pods("containers", gpu_pod("", gpus)["spec"]["containers"].take())
    }

    /// Its pods get their GPUs from a claim template instead.
    pub fn with_template(self, template: &str) -> Self {
        let mut pod = claims::using("resourceClaimTemplateName", template);
        self.with_pods("containers", pod["spec"]["containers"].take())
            .with_pods("resourceClaims", pod["spec"]["resourceClaims"].take())
    }

    pub fn in_group(mut self, group: &str, size: u64) -> Self {
        join(&mut self.object["spec"]["template"], group, size);
        self
    }

    pub fn is_job(&self) -> bool {
        self.object["kind"] == "Job"
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.collection(), self.name)
    }

    fn collection(&self) -> String {
        let text = |field: &str| self.object[field].as_str().unwrap().to_lowercase();
        let (api_version, kind) = (text("apiVersion"), text("kind"));
        format!("/apis/{api_version}/namespaces/{}/{kind}s", self.namespace)
    }

    pub async fn submit(self, site: &Site) -> Self {
        let tenant = site.tenant(self.namespace).await;
        tenant.post(&self.collection(), &self.object).await.unwrap();
        self
    }

    /// With kubectl, for what that prints.
    pub async fn apply(&self, fleet: &Fleet, site: &Site) -> String {
        let file = (fleet.sandbox).write(&format!("{}.json", self.name), self.object.to_string());
        let create = format!("{AS_TENANT} -n {QUOTA} create -f {}", file.display());
        site.kubectl(&create).await.ok()
    }

    /// As `kubectl rollout restart` does.
    pub async fn restart(&self, site: &Site) {
        let annotations = json!({"restartedAt": Timestamp::now().to_string()});
        let template = json!({"metadata": {"annotations": annotations}});
        site.patch(&self.path(), json!({"spec": {"template": template}}))
            .await;
    }

    pub async fn scale(&self, site: &Site, replicas: u64) {
        site.patch(&self.path(), json!({"spec": {"replicas": replicas}}))
            .await;
    }

    /// Those that have not ended or been deleted.
    pub async fn pods(&self, site: &Site) -> Vec<Value> {
        let (namespace, name) = (self.namespace, &self.name);
        let query = format!("/api/v1/namespaces/{namespace}/pods?labelSelector=app={name}");
        let mut pods = site.list(&query).await;
        pods.retain(|pod| !kubelet::has_ended(pod) && !kubelet::is_deleted(pod));
        pods
    }

    /// Waits until so many of its pods have a node, and just so many others are gated. Returns the
    /// paths of both.
    pub async fn has(&self, site: &Site, bound: usize, gated: usize) -> [Vec<String>; 2] {
        let what = format!("{} to have {bound} bound and {gated} gated pods", self.name);
        wait_for(&what, async || {
            let pods = self.pods(site).await;
            let paths = [kubelet::is_bound, is_gated]
                .map(|test| Vec::from_iter(pods.iter().filter(|pod| test(pod)).map(kubelet::path)));
            let counts = (paths[0].len(), paths[1].len(), pods.len());
            if counts == (bound, gated, bound + gated) {
                Ok(paths)
            } else {
                Err(counts)
            }
        })
        .await
    }

    /// Whether a Job is complete, or a rollout is over and all of its pods are ready.
    pub async fn is_done(&self, site: &Site) -> bool {
        let object = site.get(&self.path()).await;
        let (spec, status) = (&object["spec"], &object["status"]);
        if self.is_job() {
            return status["completionTime"].is_string();
        }
        let counts = ["replicas", "updatedReplicas", "readyReplicas"];
        status["observedGeneration"] == object["metadata"]["generation"]
            && counts.iter().all(|count| status[count] == spec["replicas"])
    }

    /// Plays the kubelet until it is done.
    pub async fn rolls_out(&self, site: &Site) {
        wait_until(
            &format!("whether {} is done", self.name),
            true,
            async || {
                kubelet::tend(site, self.namespace).await;
                self.is_done(site).await
            },
        )
        .await;
    }

    /// The note of its own latest event with this reason.
    pub async fn is_told(&self, site: &Site, reason: &str) -> String {
        let uid = site.get(&self.path()).await["metadata"]["uid"].take();
        wait_for(
            &format!("the event {reason} of {}", self.name),
            async || {
                let mut events = site.list("/apis/events.k8s.io/v1/events").await;
                events.retain(|it| it["regarding"]["uid"] == uid && it["reason"] == reason);
                let event = events.pop().ok_or("none")?;
                Ok::<_, &str>(event["note"].as_str().unwrap().to_owned())
            },
        )
        .await
    }
}

/// Puts a pod, or a template, in one of our groups.
pub fn join(pod: &mut Value, group: &str, size: u64) {
    pod["metadata"]["labels"]["gpupact.internal/group"] = json!(group);
    pod["metadata"]["annotations"]["gpupact.internal/group-size"] = json!(size.to_string());
}

pub async fn start_one(site: &Site, gpus: u64) -> String {
    let pod = run(site, gpus).await.unwrap();
    starts(site, &pod).await;
    pod
}

/// Leaves the quota empty at a site, for the next story.
pub async fn clear(site: &Site) {
    wait_until("the number of workloads and pods", 0, async || {
        let mut left = 0;
        for kind in KINDS {
            left += site.list(&format!("/apis/{kind}")).await.len();
            site.delete(&format!("/apis/{kind}?propagationPolicy=Background"))
                .await;
        }
        let mut pods = site.list(PODS).await;
        // Gated pods go first, so that none starts meanwhile.
        pods.sort_by_key(|pod| !is_gated(pod));
        for pod in &pods {
            kubelet::remove(site, pod).await;
        }
        left + pods.len()
    })
    .await;
    holds(site, "0").await;
}
