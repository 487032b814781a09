//! The paths in a webhook configuration of either kind.

use std::collections::HashMap;
use std::fmt::Debug;

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, RuleWithOperations, ValidatingWebhookConfiguration,
    WebhookClientConfig,
};
use kube::api::PostParams;
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::routes::{Route, has_secret};
use crate::cluster::{CallError, call};
use crate::workload::{CONFIGURATION, webhook_path};

/// By this annotation, manifests leave the paths to the controller.
const SECRET_PATH: &str = "gpupact.internal/secret-path";
const FIELD_MANAGER: &str = "gpupact-registration";

/// What to make of the paths in a configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Paths {
    AsTheyAre,
    /// Those of release 0.1.0, with no secret.
    Open,
    /// Those that have a secret keep it, and the others get one.
    Secret,
    /// All get a new secret.
    NewSecret,
}

pub(super) trait Configuration:
    Resource + Clone + Debug + PartialEq + Serialize + DeserializeOwned
{
    /// What each of its webhooks is for, and where that is called.
    fn targets(&mut self) -> Vec<(Route, &mut WebhookClientConfig)>;

    fn asks_for_secret(&self) -> bool {
        self.annotations()
            .get(SECRET_PATH)
            .is_some_and(|value| value == "true")
    }

    fn set_paths(&mut self, paths: Paths) {
        if !self.asks_for_secret() {
            return;
        }
        for (route, target) in self.targets() {
            match paths {
                Paths::AsTheyAre => {}
                Paths::Secret if has_secret(&webhook_path(target)) => {}
                Paths::Secret | Paths::NewSecret => set_path(target, route.new_secret_path()),
                Paths::Open => set_path(target, route.open_path().to_owned()),
            }
        }
    }
}

impl Configuration for ValidatingWebhookConfiguration {
    fn targets(&mut self) -> Vec<(Route, &mut WebhookClientConfig)> {
        let mut targets = Vec::new();
        for webhook in self.webhooks.iter_mut().flatten() {
            let route = if takes(&webhook.rules, "resourceclaims/status") {
                Route::ValidateClaimGates
            } else if takes(&webhook.rules, "resourceclaims") {
                Route::ValidateClaims
            } else if takes(&webhook.rules, "jobs") {
                Route::ValidateGroups
            } else {
                Route::ValidatePods
            };
            targets.push((route, &mut webhook.client_config));
        }
        targets
    }
}

impl Configuration for MutatingWebhookConfiguration {
    fn targets(&mut self) -> Vec<(Route, &mut WebhookClientConfig)> {
        let mut targets = Vec::new();
        for webhook in self.webhooks.iter_mut().flatten() {
            let route = if takes(&webhook.rules, "resourceclaims") {
                Route::MutateClaims
            } else {
                Route::MutatePods
            };
            targets.push((route, &mut webhook.client_config));
        }
        targets
    }
}

fn takes(rules: &Option<Vec<RuleWithOperations>>, resource: &str) -> bool {
    let rules = rules.iter().flatten();
    let mut resources = rules.flat_map(|rule| rule.resources.iter().flatten());
    resources.any(|named| named == resource)
}

/// The paths to serve. Unless a secret was asked for, the open ones are among them: the calls may
/// come through a proxy, or by a configuration of another name.
pub(super) fn named_paths(
    validating: &mut Option<ValidatingWebhookConfiguration>,
    mutating: &mut Option<MutatingWebhookConfiguration>,
) -> HashMap<String, Route> {
    let mut named = HashMap::new();
    if !validating
        .as_ref()
        .is_some_and(Configuration::asks_for_secret)
    {
        named.extend(Route::open_paths());
    }
    let validators = validating.iter_mut().flat_map(Configuration::targets);
    let mutators = mutating.iter_mut().flat_map(Configuration::targets);
    for (route, target) in validators.chain(mutators) {
        let path = webhook_path(target);
        let route = if path == "/" { Route::Any } else { route };
        named.insert(path, route);
    }
    named
}

/// Writes the configuration if it differs from `before`, and then gives up the fields that it
/// wrote.
///
/// Whoever changes a field becomes its owner, and a server-side apply of another value is then a
/// conflict. So a rollback to manifests that have the open paths would fail. A field with no owner
/// is left alone by manifests that lack it, and taken over by those that have it.
pub(super) async fn store<C: Configuration>(
    api: &Api<C>,
    configuration: &mut C,
    before: &C,
) -> Result<(), CallError> {
    let params = PostParams {
        field_manager: Some(FIELD_MANAGER.to_owned()),
        ..PostParams::default()
    };
    if configuration != before {
        *configuration = call(api.replace(CONFIGURATION, &params, configuration)).await?;
    }
    let owners = configuration.managed_fields_mut();
    let owners_before = owners.len();
    owners.retain(|owner| owner.manager.as_deref() != Some(FIELD_MANAGER));
    // The API server reads an empty list as no change, so that is not worth a write.
    if owners.len() < owners_before && !owners.is_empty() {
        *configuration = call(api.replace(CONFIGURATION, &params, configuration)).await?;
    }
    Ok(())
}

fn set_path(target: &mut WebhookClientConfig, path: String) {
    let before = webhook_path(target);
    if let Some(service) = &mut target.service {
        service.path = Some(path);
    } else if let Some(url) = &mut target.url {
        let origin = url.strip_suffix(&before).unwrap_or(url);
        *url = format!("{origin}{path}");
    }
}
