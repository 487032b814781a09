//! Kubernetes events, sent off the caller's path and dropped rather than queued without end.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Client, Resource};
use tokio::sync::mpsc;

use super::call;
use crate::clock;
use crate::protocol::Instant;

const QUEUE: usize = 256;
/// One object gets at most one event for one reason in this time.
const REPEAT_AFTER: Duration = Duration::from_secs(10);
/// The API server refuses a longer note.
const NOTE_BYTES: usize = 1000;

#[derive(Clone)]
pub struct Events(mpsc::Sender<(ObjectReference, Event)>);

impl Events {
    /// Also returns the task that sends them.
    pub fn new(client: Client, instance: String) -> (Self, impl Future<Output = Infallible>) {
        let (sender, mut queue) = mpsc::channel::<(ObjectReference, Event)>(QUEUE);
        let reporter = Reporter { controller: "gpupact".to_owned(), instance: Some(instance) };
        let send = async move {
            let mut recent = HashMap::<(Option<String>, String), Instant>::new();
            while let Some((object, event)) = queue.recv().await {
                let now = clock::mono();
                recent.retain(|_, sent| now.since(*sent) < REPEAT_AFTER);
                let key = (object.uid.clone(), event.reason.clone());
                if recent.contains_key(&key) {
                    continue;
                }
                recent.insert(key, now);
                // A recorder that is kept would fold a new note into the series of an old one.
                if let Err(error) = call(Recorder::new(client.clone(), reporter.clone()).publish(&event, &object)).await
                {
                    tracing::warn!(%error, reason = event.reason, "cannot record an event");
                }
            }
            std::future::pending().await
        };
        (Self(sender), send)
    }

    pub fn record(&self, object: &impl Resource<DynamicType = ()>, warning: bool, reason: &str, note: &str) {
        let event = Event {
            type_: if warning { EventType::Warning } else { EventType::Normal },
            reason: reason.to_owned(),
            note: Some(note[..note.floor_char_boundary(NOTE_BYTES)].to_owned()),
            action: "Report".to_owned(),
            secondary: None,
        };
        _ = self.0.try_send((object.object_ref(&()), event));
    }
}
