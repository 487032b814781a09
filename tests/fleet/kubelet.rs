//! The little of a kubelet that controllers need to go on.

use crate::*;

pub fn path(pod: &Value) -> String {
    let text = |field: &str| pod["metadata"][field].as_str().unwrap();
    format!(
        "/api/v1/namespaces/{}/pods/{}",
        text("namespace"),
        text("name")
    )
}

pub fn is_bound(pod: &Value) -> bool {
    pod["spec"]["nodeName"].is_string()
}

pub fn is_deleted(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

pub fn has_ended(pod: &Value) -> bool {
    pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed"
}

/// It may be gone already.
pub async fn remove(site: &Site, pod: &Value) {
    _ = site
        .try_delete(&format!("{}?gracePeriodSeconds=0", path(pod)))
        .await;
}

/// Makes the pods that have a node ready, and stops those that are deleted.
pub async fn tend(site: &Site, namespace: &str) {
    let pods = site
        .list(&format!("/api/v1/namespaces/{namespace}/pods"))
        .await;
    for pod in pods.iter().filter(|pod| is_bound(pod)) {
        if is_deleted(pod) {
            remove(site, pod).await;
        } else if pod["status"]["phase"] == "Pending" {
            let ready = json!({"type": "Ready", "status": "True"});
            let status = json!({"phase": "Running", "conditions": [ready]});
            // A StatefulSet's next pod has the same name.
            let patch = json!({"metadata": {"uid": pod["metadata"]["uid"]}, "status": status});
            _ = site
                .try_patch(&format!("{}/status", path(pod)), &patch)
                .await;
        }
    }
}
