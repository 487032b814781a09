//! An `AdmissionReview`, of which only what is needed is parsed.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::protocol::PodName;
use crate::workload::Pod;

/// What the API server waits by default.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Review {
    /// Of this call, not of the pod.
    pub uid: String,
    pub namespace: String,
    pub operation: String,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(rename = "object")]
    pub pod: Pod,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidReview {
    #[error("not an AdmissionReview of a pod: {0}")]
    Json(#[from] serde_json::Error),
    #[error("the pod's {0} is missing, too long or has characters that Kubernetes does not allow")]
    Field(&'static str),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    Allow { warnings: Vec<String> },
    Refuse { code: u16, reason: &'static str, message: String },
}

impl Review {
    pub fn decode(body: &[u8]) -> Result<Self, InvalidReview> {
        #[derive(Deserialize)]
        struct Envelope {
            request: Review,
        }
        let review = serde_json::from_slice::<Envelope>(body)?.request;
        // These go into the ledger and into URLs.
        let metadata = &review.pod.metadata;
        for (field, text, longest) in
            [("namespace", &review.namespace, 63), ("name", &metadata.name, 253), ("UID", &metadata.uid, 64)]
        {
            let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'.');
            if !plain || text.len() > longest || !text.starts_with(|first: char| first.is_ascii_alphanumeric()) {
                return Err(InvalidReview::Field(field));
            }
        }
        Ok(review)
    }

    pub fn pod_name(&self) -> PodName {
        format!("{}/{}", self.namespace, self.pod.metadata.name).as_str().into()
    }

    pub fn respond(&self, answer: Answer) -> Value {
        let response = match answer {
            Answer::Allow { warnings } => json!({"uid": self.uid, "allowed": true, "warnings": warnings}),
            Answer::Refuse { code, reason, message } => {
                json!({"uid": self.uid, "allowed": false, "status": {"code": code, "reason": reason, "message": message}})
            }
        };
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}

/// How long the API server will wait, from a query such as `timeout=10s`.
pub fn time_allowed(query: Option<&str>) -> Duration {
    let value = query.unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("timeout="));
    let parsed = value.and_then(|text| text.parse::<jiff::SignedDuration>().ok()).map(|span| span.unsigned_abs());
    parsed.unwrap_or(DEFAULT_TIMEOUT).min(Duration::from_secs(30))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn review(name: &str) -> Vec<u8> {
        let pod = json!({"metadata": {"name": name, "uid": "u-1", "creationTimestamp": null}});
        json!({"request": {"uid": "call", "namespace": "lab", "operation": "CREATE", "object": pod}})
            .to_string()
            .into_bytes()
    }

    #[test]
    fn a_name_that_could_not_be_a_pods_is_refused() {
        assert!(Review::decode(&review("train-1.a")).is_ok());
        for name in ["", "..", "a/b", "a?watch=1", &"a".repeat(254)] {
            assert!(matches!(Review::decode(&review(name)), Err(InvalidReview::Field("name"))), "{name}");
        }
    }

    #[test]
    fn the_time_allowed_comes_from_the_query() {
        let allowed = [Some("timeout=3s"), Some("a=b&timeout=1500ms"), Some("timeout=soon"), None]
            .map(|query| time_allowed(query).as_millis());
        assert_eq!(allowed, [3000, 1500, 10_000, 10_000]);
    }
}
