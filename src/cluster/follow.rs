//! A complete, consistent list, and the watch that follows it.
//!
//! kube's own watcher resumes from its last version after an error or a stall. After an etcd
//! restore that version lies in the future, and the watch would miss changes for good. It also
//! cannot say when a list began, or make a new one on demand, and the accountant's fence needs both.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::core::Request;
use kube::{Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{CallError, call, call_within};
use crate::clock;
use crate::protocol::Instant;

/// A page is held whole, as text and parsed.
const PAGE_SIZE: u32 = 250;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// The server ends each watch after this long, so one that is quiet for longer has stalled.
const WATCH_SECONDS: u32 = 10;
const STALL: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 3);
/// A restore behind a load balancer may break no connection, so list again now and then.
const RELIST_INTERVAL: Duration = Duration::from_secs(30 * 60);
/// How long a kind that the cluster does not serve is left alone. An upgrade may bring it.
const ABSENT_KIND_RETRY: Duration = Duration::from_secs(60);

pub enum Change<T> {
    /// Everything there is. No part of it was read before `began`.
    Listed {
        began: Instant,
        items: Vec<T>,
    },
    Applied(T),
    Deleted(T),
    /// Changes go unseen from now until the next `Listed`.
    Lost,
}

/// What is followed: its type may read as little of the object as it needs.
pub trait Versioned: Clone + DeserializeOwned {
    const METADATA_ONLY: bool = false;
    fn version(&self) -> &str;

    /// Others are dropped from a list page by page, so they cost no memory. The watch still shows them.
    fn is_worth_listing(&self) -> bool {
        true
    }
}

/// Any object, by its name and labels alone.
#[derive(Clone, Debug, Deserialize)]
pub struct Labelled {
    pub metadata: Metadata,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Metadata {
    pub name: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    #[serde(rename = "continue")]
    next_page: String,
}

/// Asks those who follow for a list that begins after some moment.
#[derive(Clone, Default)]
pub struct Resync(watch::Sender<Instant>);

#[derive(Deserialize)]
struct Page<T> {
    metadata: Metadata,
    items: Option<Vec<T>>,
}

impl Resync {
    pub fn after(&self, moment: Instant) {
        self.0.send_if_modified(|latest| moment > std::mem::replace(latest, moment.max(*latest)));
    }
}

impl Versioned for Labelled {
    const METADATA_ONLY: bool = true;
    fn version(&self) -> &str {
        &self.metadata.resource_version
    }
}

impl Versioned for serde_json::Value {
    fn version(&self) -> &str {
        self["metadata"]["resourceVersion"].as_str().unwrap_or_default()
    }
}

/// Follows all objects of kind `K`, read as `V` and kept as `T`.
pub async fn follow<K: Resource<DynamicType = ()>, V: Versioned, T>(
    client: &Client,
    resync: &Resync,
    keep: impl Fn(V) -> Option<T>,
    on: impl FnMut(Change<T>),
) -> Infallible {
    follow_path(client, &K::url_path(&(), None), false, resync, keep, on).await
}

/// If the kind is `optional`, a cluster that does not serve it has none.
pub async fn follow_path<V: Versioned, T>(
    client: &Client,
    path: &str,
    optional: bool,
    resync: &Resync,
    keep: impl Fn(V) -> Option<T>,
    mut on: impl FnMut(Change<T>),
) -> Infallible {
    let (request, resource) = (Request::new(path), path.rsplit('/').next());
    let pauses =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_delay(Duration::from_secs(2));
    let mut backoff = pauses.with_jitter().without_max_times().build();
    let mut wanted = resync.0.subscribe();
    loop {
        let began = clock::mono();
        let error = match list(client, &request, &keep).await {
            Err(error) if optional && error.has_code(404) => {
                on(Change::Listed { began, items: Vec::new() });
                _ = tokio::time::timeout(ABSENT_KIND_RETRY, wanted.wait_for(|after| *after >= began)).await;
                None
            }
            Err(error) => Some(error),
            Ok((items, version)) => {
                on(Change::Listed { began, items });
                let error = tokio::select! {
                    Err(error) = watch(client, &request, version, &keep, &mut on) => Some(error),
                    () = async { _ = wanted.wait_for(|after| *after >= began).await } => None,
                    () = tokio::time::sleep(RELIST_INTERVAL) => None,
                };
                on(Change::Lost);
                if clock::mono().since(began) > Duration::from_secs(5) {
                    backoff = pauses.with_jitter().without_max_times().build();
                }
                error
            }
        };
        if let Some(error) = error {
            tracing::warn!(resource, %error, "lost the list or its watch; listing again");
            tokio::time::sleep(backoff.next().unwrap_or_default()).await;
        }
    }
}

async fn list<V: Versioned, T>(
    client: &Client,
    request: &Request,
    keep: impl Fn(V) -> Option<T>,
) -> Result<(Vec<T>, String), CallError> {
    let mut params = ListParams::default().limit(PAGE_SIZE);
    let mut items = Vec::new();
    loop {
        let get = if V::METADATA_ONLY { request.list_metadata(&params) } else { request.list(&params) };
        let page: Page<V> = call_within(PAGE_TIMEOUT, client.request(get.map_err(kube::Error::BuildRequest)?)).await?;
        items.extend(page.items.into_iter().flatten().filter(V::is_worth_listing).filter_map(&keep));
        if page.metadata.next_page.is_empty() {
            return Ok((items, page.metadata.resource_version));
        }
        params.continue_token = Some(page.metadata.next_page);
    }
}

async fn watch<V: Versioned, T>(
    client: &Client,
    request: &Request,
    mut version: String,
    keep: impl Fn(V) -> Option<T>,
    on: &mut impl FnMut(Change<T>),
) -> Result<Infallible, CallError> {
    let params = WatchParams::default().timeout(WATCH_SECONDS);
    loop {
        let opened = clock::mono();
        let get =
            if V::METADATA_ONLY { request.watch_metadata(&params, &version) } else { request.watch(&params, &version) };
        let mut events = pin!(call(client.request_events::<V>(get.map_err(kube::Error::BuildRequest)?)).await?);
        while let Some(event) = call_within(STALL, events.try_next()).await? {
            let (object, change): (V, fn(T) -> Change<T>) = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, Change::Applied),
                WatchEvent::Deleted(object) => (object, Change::Deleted),
                WatchEvent::Bookmark(mark) => {
                    version = mark.metadata.resource_version;
                    continue;
                }
                WatchEvent::Error(status) => return Err(CallError::Refused(status)),
            };
            object.version().clone_into(&mut version);
            keep(object).map(change).into_iter().for_each(&mut *on);
        }
        // A watch that ends early means a server that is stopping, and perhaps being restored.
        if clock::mono().since(opened) < Duration::from_secs(u64::from(WATCH_SECONDS) - 1) {
            return Err(CallError::Refused(
                kube::core::Status::failure("the watch has ended early", "Expired").boxed(),
            ));
        }
    }
}
