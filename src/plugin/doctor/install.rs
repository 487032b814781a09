//! The CRDs, the controller, and the path from the API server to the webhook.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::Api;
use kube::api::PostParams;
use serde_json::json;

use super::Doctor;
use crate::cluster::{self, CallError, call, call_within};
use crate::registration::has_secret;
use crate::view::list;
use crate::workload::{CONFIGURATION, GPU_RESOURCES, Interception, webhook_path};

/// Longer than the API server waits for the webhook, so that its own verdict comes first.
const PROBE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(35);

/// What the other checks need to know of the install.
pub(super) struct Install {
    /// The site's name, by the Deployment.
    pub site: Option<String>,
    pub has_peers: bool,
    pub interception: Option<Interception>,
}

impl Doctor<'_> {
    /// Returns whether they are all there.
    pub(super) async fn check_crds(&mut self) -> Result<bool, CallError> {
        let missing = cluster::missing_crds(&self.client).await?;
        if missing.is_empty() {
            self.pass("CRDs", "all four are installed");
        } else {
            self.fail(
                "CRDs",
                format!("missing: {}", list(&missing, ", ")),
                "kubectl apply -f crds/",
            );
        }
        Ok(missing.is_empty())
    }

    pub(super) async fn check_install(&mut self) -> Install {
        let namespace = self.namespace;
        let found =
            call(Api::<Deployment>::namespaced(self.client.clone(), namespace).get_opt("gpupact"))
                .await;
        let deployment = self.learn("controller", found);
        let pod = deployment
            .iter()
            .flatten()
            .filter_map(|deployment| deployment.spec.as_ref()?.template.spec.as_ref());
        let variables: Vec<_> = pod
            .flat_map(|pod| &pod.containers)
            .flat_map(|container| container.env.iter().flatten())
            .collect();
        let variable = |name: &str| {
            variables
                .iter()
                .find(|variable| variable.name == name)
                .and_then(|variable| variable.value.clone())
        };
        let (site, has_peers, checks_callers) = (
            variable("GPUPACT_SITE"),
            variable("GPUPACT_PEER_TLS_DIR").is_some(),
            variable("GPUPACT_WEBHOOK_CLIENT_CA").is_some(),
        );
        // A controller can run outside the cluster, so it is the webhook's answer that decides.
        match deployment.as_ref().map(|found| {
            found.as_ref().map(|deployment| {
                deployment
                    .status
                    .as_ref()
                    .and_then(|status| status.ready_replicas)
            })
        }) {
            Some(Some(Some(ready @ 1..))) => self.pass(
                "controller",
                format!(
                    "site {}, ready replicas: {ready}",
                    site.as_deref().unwrap_or("unknown")
                ),
            ),
            Some(Some(_)) => self.note(
                "controller",
                "no replica of the Deployment is ready",
                format!("kubectl -n {namespace} describe pods"),
            ),
            Some(None) => self.note(
                "controller",
                format!("there is no Deployment gpupact in {namespace}"),
                "install the chart, or give --namespace",
            ),
            None => {}
        }

        let found = call(
            Api::<ValidatingWebhookConfiguration>::all(self.client.clone()).get_opt(CONFIGURATION),
        )
        .await;
        let configuration = self.learn("webhook", found);
        let interception = configuration.iter().flatten().map(Interception::of).next();
        match (&configuration, &interception) {
            (Some(None), _) => self.fail(
                "webhook",
                "it has no configuration, so no pod is ever refused",
                "install the chart, or kubectl apply -k deploy",
            ),
            (_, Some(interception)) => self.probe_webhook(interception).await,
            _ => {}
        }
        if let Some(Some(configuration)) = &configuration {
            self.check_guard(configuration, checks_callers).await;
        }
        Install {
            site,
            has_peers,
            interception,
        }
    }

    /// Whether anything keeps a pod from calling the webhook as if it were the API server.
    async fn check_guard(
        &mut self,
        configuration: &ValidatingWebhookConfiguration,
        checks_callers: bool,
    ) {
        let mut webhooks = configuration.webhooks.iter().flatten();
        if checks_callers {
            return self.pass(
                "guard",
                "the webhook takes only calls with the API server's certificate",
            );
        } else if webhooks.all(|webhook| has_secret(&webhook_path(&webhook.client_config))) {
            return self.pass(
                "guard",
                "the webhook takes only calls with the secret in its path",
            );
        }
        let policies = Api::<NetworkPolicy>::namespaced(self.client.clone(), self.namespace);
        if let Ok(Some(_)) = call(policies.get_opt("gpupact")).await {
            return self.pass("guard", "a NetworkPolicy keeps other pods from the webhook");
        }
        self.note(
            "guard",
            "any pod can call the webhook and hold a team's share",
            "install this release's chart or manifests, with webhook.secretPath on, and let every older pod end; \
             see docs/security.md",
        );
    }

    /// A dry run of a GPU pod takes the whole path, and holds no share.
    async fn probe_webhook(&mut self, interception: &Interception) {
        let resource = GPU_RESOURCES
            .into_iter()
            .find(|resource| interception.covers(resource))
            .unwrap_or(GPU_RESOURCES[0]);
        let security = json!({"allowPrivilegeEscalation": false, "runAsNonRoot": true, "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}});
        let container = json!({"name": "probe", "image": "probe", "resources": {"limits": {resource: "1"}}, "securityContext": security});
        let pod: Pod = serde_json::from_value(
            json!({"metadata": {"generateName": "gpupact-doctor-"}, "spec": {"containers": [container]}}),
        )
        .unwrap_or_default();
        let params = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        let result = call_within(
            PROBE_TIMEOUT,
            Api::<Pod>::namespaced(self.client.clone(), "default").create(&params, &pod),
        )
        .await;
        let message = result
            .as_ref()
            .err()
            .map(ToString::to_string)
            .unwrap_or_default();
        let cause = message
            .rsplit_once("\": ")
            .map_or(message.as_str(), |(_, cause)| cause);
        let namespace = self.namespace;
        if result.is_ok() || message.contains("\"quota.gpupact.internal\" denied the request") {
            self.pass("webhook", "a dry run of a GPU pod gets its verdict");
        } else if !message.contains("failed calling webhook \"quota.gpupact.internal\"") {
            self.learn("webhook", result);
        } else if ["x509", "root certificates", "verify certificate"]
            .iter()
            .any(|sign| message.contains(sign))
        {
            let fix = "the caBundle of the ValidatingWebhookConfiguration gpupact must hold the CA of the webhook's certificate. \
                       The controller puts its own there: stop whatever overwrites it. With cert-manager, check its cainjector";
            self.fail(
                "webhook",
                format!("the API server does not trust it, as the CA bundle is wrong: {cause}"),
                fix,
            );
        } else {
            let fix = format!(
                "kubectl -n {namespace} logs deployment/gpupact; if it runs, let the API server reach its port (ports.webhook, 9443 by default), in the NetworkPolicy too"
            );
            self.fail(
                "webhook",
                format!("the API server cannot reach it, so every GPU pod is refused: {cause}"),
                fix,
            );
        }
    }
}
