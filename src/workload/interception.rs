//! Which pods the webhook is sent. Its CEL cannot be read back, so the chart also writes the list
//! of prefixes in an annotation.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::ResourceExt;

/// The name of the webhook configuration.
pub const CONFIGURATION: &str = "gpupact";
const PREFIXES: &str = "gpupact.internal/resource-prefixes";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interception {
    prefixes: Vec<String>,
}

impl Interception {
    pub fn of(configuration: &ValidatingWebhookConfiguration) -> Self {
        let listed = configuration.annotations().get(PREFIXES).map(String::as_str).unwrap_or_default();
        Self {
            prefixes: listed.split(',').map(str::trim).filter(|prefix| !prefix.is_empty()).map(str::to_owned).collect(),
        }
    }

    pub fn covers(&self, resource: &str) -> bool {
        self.prefixes.iter().any(|prefix| resource.starts_with(prefix))
    }
}
