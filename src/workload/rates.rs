//! How many GPUs each unit of a resource is, for one quota.

use std::collections::BTreeMap;

use super::Holder;
use crate::api::Quantity;
use crate::protocol::{self, Gpus};

/// Each unit of these is one whole GPU, unless a quota says otherwise.
pub const GPU_RESOURCES: [&str; 5] =
    ["nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe", "habana.ai/gaudi"];

/// No pod is charged more. It is above any limit, and far below where a counter would saturate.
pub const MAX_COST: Gpus = Gpus::whole(10_000_000);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rates(BTreeMap<String, Gpus>);

impl Default for Rates {
    fn default() -> Self {
        Self::with(&BTreeMap::new())
    }
}

impl Rates {
    /// The built-in table under a quota's `resources`.
    pub fn with(overrides: &BTreeMap<String, Quantity>) -> Self {
        let built_in = GPU_RESOURCES.map(|resource| (resource.to_owned(), Gpus::whole(1)));
        let given =
            overrides.iter().map(|(name, rate)| (resource_name(name).to_owned(), rate.gpus().unwrap_or(MAX_COST)));
        let mut rates: BTreeMap<String, Gpus> = built_in.into_iter().chain(given).collect();
        rates.retain(|_, rate| rate.is_positive());
        Self(rates)
    }

    pub fn counts(&self, resource: &str) -> bool {
        self.0.contains_key(resource)
    }

    pub fn cost(&self, holder: &Holder) -> Gpus {
        let cost = |(resource, units): &(String, i64)| {
            Some(Gpus::from_milli(self.0.get(resource)?.milli().saturating_mul(*units)))
        };
        holder.devices.iter().filter_map(cost).sum::<Gpus>().min(MAX_COST)
    }

    /// The pod as the protocol counts it, if it costs anything.
    pub fn count(&self, holder: &Holder) -> Option<protocol::Pod> {
        let gpus = self.cost(holder);
        gpus.is_positive().then(|| protocol::Pod {
            uid: holder.uid.clone(),
            gpus,
            bound: holder.bound,
            life: holder.life,
        })
    }
}

/// People write `requests.nvidia.com/gpu`, as a ResourceQuota needs. It must not mean "unlimited".
pub fn resource_name(written: &str) -> &str {
    written.strip_prefix("requests.").or(written.strip_prefix("limits.")).unwrap_or(written)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Life;

    #[test]
    fn a_quota_adds_changes_and_removes_rates() {
        let devices =
            [("nvidia.com/gpu", 1), ("nvidia.com/gpu.shared", 3), ("amd.com/gpu", 5), ("nvidia.com/gpumem", 4000)];
        let devices = devices.map(|(resource, units)| (resource.to_owned(), units)).into();
        let holder = Holder { uid: "a".into(), devices, bound: None, life: Life::Live };
        let overrides = r#"{"requests.nvidia.com/gpu": 2, "nvidia.com/gpu.shared": "250m", "amd.com/gpu": 0}"#;
        assert_eq!(Rates::default().cost(&holder), Gpus::whole(6));
        assert_eq!(Rates::with(&serde_json::from_str(overrides).unwrap()).cost(&holder), Gpus::from_milli(2750));
    }
}
