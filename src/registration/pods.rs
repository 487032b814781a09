//! Whether every pod of the controller serves secret paths.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use tokio::sync::watch;

use crate::cluster::{CallError, call};
use crate::controller::READINESS_PATH;

/// As the webhook's Service selects them.
const LABELS: &str = "app.kubernetes.io/name=gpupact";
const NOT_ENDED: &str = "status.phase!=Succeeded,status.phase!=Failed";

pub(super) struct Pods {
    client: Client,
    namespace: String,
}

impl Pods {
    pub(super) fn new(client: Client, namespace: &str) -> Self {
        Self {
            client,
            namespace: namespace.to_owned(),
        }
    }

    /// Whether no pod can be of release 0.1.0. An image's name does not tell that, but the
    /// readiness probe does. That release does not answer at `READINESS_PATH`, so a pod that is
    /// probed there is either of a later release, or never ready and never called.
    pub(super) async fn are_all_current(&self) -> Result<bool, CallError> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        let pods = call(pods.list(&ListParams::default().labels(LABELS).fields(NOT_ENDED))).await?;
        Ok(pods.iter().all(|pod| {
            let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
            let mut probes = containers
                .filter_map(|container| container.readiness_probe.as_ref()?.http_get.as_ref());
            probes.any(|probe| probe.path.as_deref() == Some(READINESS_PATH))
        }))
    }

    /// Changes whenever one of the pods does. In a rollback, an older pod is ready within seconds.
    pub(super) fn changes(&self) -> watch::Receiver<()> {
        let pods = Api::<PartialObjectMeta<Pod>>::namespaced(self.client.clone(), &self.namespace);
        let events = watcher(pods, watcher::Config::default().labels(LABELS)).default_backoff();
        let (sender, receiver) = watch::channel(());
        tokio::spawn(async move {
            let mut events = std::pin::pin!(events);
            while events.next().await.is_some() {
                sender.send_replace(());
            }
        });
        receiver
    }
}
