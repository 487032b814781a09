//! Kubernetes events, sent off the caller's path and dropped rather than queued without end.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, Resource};
use tokio::sync::mpsc;

use super::call;
use crate::clock;
use crate::protocol::Instant;

const QUEUE: usize = 256;
/// One object gets at most one event for one reason in this time.
const REPEAT_AFTER: Duration = Duration::from_secs(10);
/// The API server refuses a longer note.
const NOTE_BYTES: usize = 1000;
/// An event's name is its object's and a suffix, and may have 253 characters in all.
const NAME_BYTES: usize = 200;
const INSTANCE_BYTES: usize = 128;

#[derive(Clone)]
pub struct Events {
    queue: mpsc::Sender<Event>,
    instance: String,
}

impl Events {
    /// Also returns the task that sends them.
    pub fn new(client: Client, instance: &str) -> (Self, impl Future<Output = Infallible> + use<>) {
        let (sender, mut queue) = mpsc::channel::<Event>(QUEUE);
        let send = async move {
            let mut recent = HashMap::<(Option<String>, Option<String>), Instant>::new();
            while let Some(event) = queue.recv().await {
                let now = clock::mono();
                recent.retain(|_, sent| now.since(*sent) < REPEAT_AFTER);
                let key = (
                    event
                        .regarding
                        .as_ref()
                        .and_then(|object| object.uid.clone()),
                    event.reason.clone(),
                );
                if recent.contains_key(&key) {
                    continue;
                }
                recent.insert(key, now);
                let api = Api::namespaced(
                    client.clone(),
                    event.metadata.namespace.as_deref().unwrap_or("default"),
                );
                if let Err(error) = call(api.create(&PostParams::default(), &event)).await {
                    tracing::warn!(%error, reason = event.reason, "cannot record an event");
                }
            }
            std::future::pending().await
        };
        (
            Self {
                queue: sender,
                instance: cut(instance, INSTANCE_BYTES).to_owned(),
            },
            send,
        )
    }

    pub fn record(
        &self,
        object: &impl Resource<DynamicType = ()>,
        warning: bool,
        reason: &str,
        note: &str,
    ) {
        let (regarding, now) = (object.object_ref(&()), jiff::Timestamp::now());
        let stem = cut(regarding.name.as_deref().unwrap_or_default(), NAME_BYTES)
            .trim_end_matches(['-', '.']);
        let metadata = ObjectMeta {
            name: Some(format!("{stem}.{:x}", now.as_nanosecond())),
            namespace: regarding.namespace.clone(),
            ..ObjectMeta::default()
        };
        _ = self.queue.try_send(Event {
            metadata,
            regarding: Some(regarding),
            event_time: Some(MicroTime(now)),
            type_: Some(if warning { "Warning" } else { "Normal" }.to_owned()),
            action: Some("Report".to_owned()),
            reason: Some(reason.to_owned()),
            note: Some(cut(note, NOTE_BYTES).to_owned()),
            reporting_controller: Some("gpupact".to_owned()),
            reporting_instance: Some(self.instance.clone()),
            ..Event::default()
        });
    }
}

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
