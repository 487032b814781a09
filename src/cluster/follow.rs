//! A complete, consistent list, and the watch that follows it.
//!
//! kube's own watcher resumes from its last version after an error or a stall. After an etcd
//! restore that version lies in the future, and the watch would miss changes for good. It also
//! cannot say when a list began, or make a new one on demand, and the accountant's fence needs both.

use std::convert::Infallible;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use kube::api::{ListParams, WatchParams};
use kube::core::{Request, Status};
use kube::{Client, Resource};
use tokio::sync::watch;

use super::decode::{self, Object, Splitter, WatchEvent};
use super::read::{Body, list_with};
use super::{CallError, Outages};
use crate::clock;
use crate::protocol::Instant;

/// The server ends each watch after this long.
const WATCH_SECONDS: u32 = 10;
/// So one that is quiet for this long has stalled.
pub const STALL: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 3);
/// A restore behind a load balancer may break no connection, so list again now and then.
const RELIST_INTERVAL: Duration = Duration::from_secs(30 * 60);
/// How long a kind that the cluster does not serve is left alone. An upgrade may bring it.
const ABSENT_KIND_RETRY: Duration = Duration::from_secs(60);
/// How many deletions are kept while a list is under way.
const DELETIONS_KEPT: usize = 4096;

pub enum Change<T> {
    /// Everything there is. No part of it was read before `began`.
    Listed {
        began: Instant,
        items: Vec<T>,
    },
    Applied(T),
    Deleted(T),
    /// Changes go unseen from now until the next `Listed`. Some deletions may still come before it.
    Lost,
}

/// Asks those who follow for a list that begins after some moment.
#[derive(Clone, Default)]
pub struct Resync(watch::Sender<Instant>);

/// Follows kinds of objects.
#[derive(Clone)]
pub struct Follower {
    pub client: Client,
    pub resync: Resync,
    /// Where it says which kinds it cannot follow just now.
    pub outages: Outages,
}

impl Resync {
    pub fn after(&self, moment: Instant) {
        self.0
            .send_if_modified(|latest| moment > std::mem::replace(latest, moment.max(*latest)));
    }
}

impl Follower {
    /// One that no one prompts, and whose outages only show in the log.
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            resync: Resync::default(),
            outages: Outages::default(),
        }
    }

    /// Follows all objects of kind `K`, read as `V` and kept as `T`.
    pub async fn follow<K: Resource<DynamicType = ()>, V: Object, T>(
        &self,
        keep: impl Fn(V) -> Option<T>,
        on: impl FnMut(Change<T>),
    ) -> Infallible {
        self.follow_path(&K::url_path(&(), None), false, keep, on)
            .await
    }

    /// If the kind is `optional`, a cluster that does not serve it has none.
    pub async fn follow_path<V: Object, T>(
        &self,
        path: &str,
        optional: bool,
        keep: impl Fn(V) -> Option<T>,
        mut on: impl FnMut(Change<T>),
    ) -> Infallible {
        let resource = path.rsplit('/').next().unwrap_or_default();
        let outage = self.outages.begin(resource);
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(2));
        let mut backoff = pauses.with_jitter().without_max_times().build();
        let mut wanted = self.resync.0.subscribe();
        // The sound watch that a list on demand takes over from.
        let mut last_watch: Option<Watch> = None;
        loop {
            let began = clock::mono();
            let error = match self.list(path, last_watch.take(), &keep, &mut on).await {
                Err(error) if optional && error.has_code(404) => {
                    outage.end();
                    on(Change::Listed {
                        began,
                        items: Vec::new(),
                    });
                    _ = tokio::time::timeout(
                        ABSENT_KIND_RETRY,
                        wanted.wait_for(|after| *after >= began),
                    )
                    .await;
                    None
                }
                Err(error) => Some(error),
                Ok((items, version)) => {
                    on(Change::Listed { began, items });
                    let mut watch = Watch {
                        request: Request::new(path),
                        version,
                        call: None,
                    };
                    let pass_on = async {
                        if let Err(error) = watch.open::<V>(&self.client).await {
                            return error;
                        }
                        outage.end();
                        loop {
                            let change = match watch.next::<V>(&self.client).await {
                                Ok(Watched::Applied(object)) => keep(object).map(Change::Applied),
                                Ok(Watched::Deleted(object)) => keep(object).map(Change::Deleted),
                                Err(error) => return error,
                            };
                            if let Some(change) = change {
                                on(change);
                            }
                        }
                    };
                    let error = tokio::select! {
                        error = pass_on => Some(error),
                        () = async { _ = wanted.wait_for(|after| *after >= began).await } => None,
                        () = tokio::time::sleep(RELIST_INTERVAL) => None,
                    };
                    last_watch = error.is_none().then_some(watch);
                    outage.resume();
                    on(Change::Lost);
                    if clock::mono().since(began) > Duration::from_secs(5) {
                        backoff = pauses.with_jitter().without_max_times().build();
                    }
                    error
                }
            };
            if let Some(error) = error {
                tracing::warn!(resource, %error, "lost the list or its watch; listing again");
                outage.blame(error.to_string());
                tokio::time::sleep(backoff.next().unwrap_or_default()).await;
            }
        }
    }

    /// An object that comes and goes between a watch and the next list is in neither. So `last_watch` runs
    /// on beside the list, and passes on the deletions that the list's own watch will not show.
    async fn list<V: Object, T>(
        &self,
        path: &str,
        last_watch: Option<Watch>,
        keep: &impl Fn(V) -> Option<T>,
        on: &mut impl FnMut(Change<T>),
    ) -> Result<(Vec<T>, String), CallError> {
        let mut deletions = Vec::new();
        let gather = async {
            if let Some(mut watch) = last_watch {
                while deletions.len() < DELETIONS_KEPT
                    && let Ok(event) = watch.next::<V>(&self.client).await
                {
                    if let Watched::Deleted(object) = event
                        && let Ok(version) = object.version().parse::<u64>()
                        && object.is_worth_listing()
                    {
                        deletions.extend(keep(object).map(|kept| (version, kept)));
                    }
                }
            }
            std::future::pending::<Infallible>().await
        };
        let (items, version) = tokio::select! {
            biased;
            never = gather => match never {},
            listed = list_with(&self.client, path, ListParams::default(), keep) => listed?,
        };
        for (deleted_at, object) in deletions {
            if version
                .parse()
                .is_ok_and(|listed_at: u64| deleted_at <= listed_at)
            {
                on(Change::Deleted(object));
            }
        }
        Ok((items, version))
    }
}

/// The changes after some version, over as many calls as it takes.
struct Watch {
    request: Request,
    version: String,
    /// The call under way, and when it was made.
    call: Option<(Body, Instant)>,
}

enum Watched<V> {
    Applied(V),
    Deleted(V),
}

impl Watch {
    async fn open<V: Object>(&mut self, client: &Client) -> Result<(), CallError> {
        let (params, opened) = (WatchParams::default().timeout(WATCH_SECONDS), clock::mono());
        let get = match V::METADATA_ONLY {
            true => self.request.watch_metadata(&params, &self.version),
            false => self.request.watch(&params, &self.version),
        };
        self.call = Some((
            Body::open(client, get, Splitter::sequence(), STALL).await?,
            opened,
        ));
        Ok(())
    }

    /// No change is lost if the caller stops waiting for it.
    async fn next<V: Object>(&mut self, client: &Client) -> Result<Watched<V>, CallError> {
        loop {
            let Some((body, opened)) = &mut self.call else {
                self.open::<V>(client).await?;
                continue;
            };
            let Some(text) = body.next().await? else {
                // A watch that ends early means a server that is stopping, and perhaps being restored.
                if clock::mono().since(*opened) < Duration::from_secs(u64::from(WATCH_SECONDS) - 1)
                {
                    return Err(CallError::Refused(
                        Status::failure("the watch has ended early", "Expired").boxed(),
                    ));
                }
                self.call = None;
                continue;
            };
            match decode::watch_event::<V>(&text)? {
                WatchEvent::Applied(object) => {
                    object.version().clone_into(&mut self.version);
                    return Ok(Watched::Applied(object));
                }
                WatchEvent::Deleted(object) => {
                    object.version().clone_into(&mut self.version);
                    return Ok(Watched::Deleted(object));
                }
                WatchEvent::Bookmark(version) => self.version = version,
                WatchEvent::Error(status) => return Err(CallError::Refused(status)),
            }
        }
    }
}
