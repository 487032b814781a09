//! Talking to this site's API server.

mod events;
mod follow;
mod lease;

use std::time::Duration;

pub use events::Events;
pub use follow::{Change, Labelled, Resync, Versioned, follow, follow_path};
use hyper::header::{ACCEPT, HeaderValue};
use kube::api::{GetParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::{Api, Client, Resource};
pub use lease::{Election, LEASE, Leadership};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The client has no timeout of its own, so every call gets this one.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the API server did not answer within {}s", .0.as_secs())]
    TimedOut(Duration),
    #[error("the API server said: {}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("the API server could not be reached: {}", root_cause(.0))]
    Failed(Box<kube::Error>),
}

impl From<kube::Error> for CallError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(mut status) => {
                // It quotes the path of a webhook that it could not call, and this goes into logs and events.
                status.message = crate::registration::redact(&status.message);
                Self::Refused(status)
            }
            other => Self::Failed(Box::new(other)),
        }
    }
}

impl CallError {
    pub fn has_code(&self, code: u16) -> bool {
        matches!(self, Self::Refused(status) if status.code == code)
    }
}

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    call_within(CALL_TIMEOUT, request).await
}

pub async fn call_within<T>(limit: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    Ok(tokio::time::timeout(limit, request).await.map_err(|_| CallError::TimedOut(limit))??)
}

/// The names of our CRDs that the API server does not serve.
pub async fn missing_crds(client: &Client) -> Result<Vec<String>, CallError> {
    let served = match call(client.list_api_group_resources("gpupact.internal/v1alpha1")).await {
        Err(error) if error.has_code(404) => Vec::new(),
        result => result?.resources,
    };
    let missing = crate::api::crds()
        .into_iter()
        .filter(|crd| !served.iter().any(|resource| resource.name == crd.spec.names.plural));
    Ok(missing.filter_map(|crd| crd.metadata.name).collect())
}

/// One object of the collection at `path`, by a consistent read, as any type that can read it.
pub async fn get<T: DeserializeOwned>(
    client: &Client,
    path: &str,
    name: &str,
    limit: Duration,
) -> Result<Option<T>, CallError> {
    let request = Request::new(path).get(name, &GetParams::default()).map_err(kube::Error::BuildRequest)?;
    match call_within(limit, client.request(request)).await {
        Err(error) if error.has_code(404) => Ok(None),
        answer => answer.map(Some),
    }
}

/// Replaces an object, or its `subresource`, and asks for only its metadata back.
pub async fn replace<K: Resource + Serialize + Clone>(
    api: &Api<K>,
    name: &str,
    subresource: Option<&str>,
    object: &K,
) -> kube::Result<ObjectMeta> {
    #[derive(serde::Deserialize)]
    struct Answer {
        metadata: ObjectMeta,
    }
    let (collection, params) = (Request::new(api.resource_url()), PostParams::default());
    let body = serde_json::to_vec(object).map_err(kube::Error::SerdeError)?;
    let request = match subresource {
        Some(subresource) => collection.replace_subresource(subresource, name, &params, body),
        None => collection.replace(name, &params, body),
    };
    let mut request = request.map_err(kube::Error::BuildRequest)?;
    let metadata_only = HeaderValue::from_static("application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
    request.headers_mut().insert(ACCEPT, metadata_only);
    Ok(api.clone().into_client().request::<Answer>(request).await?.metadata)
}

/// Replaces an object's whole status, whoever wrote the one before.
pub async fn set_status<K: DeserializeOwned>(
    api: &Api<K>,
    name: &str,
    status: &impl Serialize,
) -> Result<K, CallError> {
    let patch = serde_json::from_value(serde_json::json!([{"op": "add", "path": "/status", "value": status}]));
    let patch = Patch::<()>::Json(patch.map_err(kube::Error::SerdeError)?);
    call(api.patch_status(name, &PatchParams::default(), &patch)).await
}

fn root_cause(error: &kube::Error) -> String {
    let chain = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}
