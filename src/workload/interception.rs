//! Which pods and claims the webhook is sent. Its CEL cannot be read back, so the chart also writes
//! its lists in annotations.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::ResourceExt;

use super::rates::CLASS_AS_RESOURCE;

/// The name of both webhook configurations.
pub const CONFIGURATION: &str = "gpupact";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interception {
    resource_prefixes: Vec<String>,
    device_class_prefixes: Vec<String>,
    runtime_classes: Vec<String>,
}

impl Interception {
    pub fn of(configuration: &ValidatingWebhookConfiguration) -> Self {
        let list = |name: &str| {
            let listed = configuration.annotations().get(&format!("gpupact.internal/{name}"));
            let items = listed.into_iter().flat_map(|text| text.split(',')).map(str::trim);
            items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
        };
        Self {
            resource_prefixes: list("resource-prefixes"),
            device_class_prefixes: list("device-class-prefixes"),
            runtime_classes: list("runtime-classes"),
        }
    }

    pub fn covers(&self, resource: &str) -> bool {
        self.resource_prefixes.iter().any(|prefix| resource.starts_with(prefix))
            || resource.strip_prefix(CLASS_AS_RESOURCE).is_some_and(|class| self.covers_device_class(class))
    }

    pub fn covers_device_class(&self, class: &str) -> bool {
        self.device_class_prefixes.iter().any(|prefix| class.starts_with(prefix))
    }

    pub fn covers_runtime_class(&self, class: &str) -> bool {
        self.runtime_classes.iter().any(|listed| listed == class)
    }
}
