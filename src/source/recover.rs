//! What a source must take in before it publishes: its own lost versions, or the last source's latest.

use std::sync::Arc;

use serde_json::Value;

use super::objects::Objects;
use super::{Keeper, Problem, published};
use crate::api::{GpuManifest, MANIFEST};
use crate::protocol::source::{Edit, edits_to_follow, edits_to_recover, manifest_to_follow};
use crate::protocol::{Bulletin, ConfigName, Copies, Lineage, Post};
use crate::view;

impl Keeper {
    pub(super) async fn recover(&self, lost: &Post, objects: &Objects) -> Result<(), Problem> {
        let specs = lost.copies.specs();
        let mut edits = edits_to_recover(&objects.locals, &specs, published(&lost.bulletin));
        for (name, local) in &objects.locals {
            if let (ConfigName::Site(_), Some(lost)) = (name, specs.get(name))
                && !edits.iter().any(|edit| edit.name == *name)
                && let Some(spec) = with_safeguards(&local.spec, lost)
            {
                let (name, spec) = (name.clone(), Some(spec));
                edits.push(Edit { name, spec });
            }
        }
        objects.apply(&edits, None).await?;
        let mut note = format!(
            "This cluster had lost version {}, and has taken it back from the fleet.",
            lost.lineage().number()
        );
        if !edits.is_empty() {
            let names = edits.iter().map(|edit| &edit.name);
            note += &format!(" That changed {}.", view::list(names, ", "));
        }
        tracing::warn!("{note}");
        let regarding = GpuManifest::new(MANIFEST, Default::default());
        self.events.record(&regarding, true, "Recovered", &note);
        Ok(())
    }

    /// For a site that has `followed` another source until now. It needs all of that one's objects,
    /// those that it was exempt from too, or the fleet would delete them. Returns their lineage.
    pub(super) async fn take_over(
        &self,
        followed: &Bulletin,
        objects: &Objects,
    ) -> Result<Lineage, Problem> {
        let old = &followed.heading.site;
        let manifests = self.manifests_of(old);
        if let Some(latest) = manifest_to_follow(&manifests, Some(followed)) {
            let edits = edits_to_follow(&objects.locals, &latest.copies.specs(), old);
            objects.apply(&edits, Some(old)).await?;
            return Ok(latest.lineage().clone());
        }
        if Copies::new(objects.copies()).digest() == followed.copies {
            return Ok(followed.lineage.clone());
        }
        Err(Problem(format!(
            "this site lacks some of what {old} last published, and waits to hear it from another. \
             To publish what is here all the same, delete gpumanifest/{MANIFEST}"
        )))
    }
}

/// A `GpuSite` that is applied anew from a file lacks what commands have added to it. So whichever is
/// newer, no lost revocation, retirement, cluster ID or renewal is undone. Nothing, if none would be.
fn with_safeguards(local: &str, lost: &str) -> Option<Arc<str>> {
    let [local, lost]: [Value; 2] =
        [local, lost].map(|it| serde_json::from_str(it).unwrap_or_default());
    let mut merged = local.clone();
    for field in ["clusterID", "certificate"] {
        if local[field].is_null() && !lost[field].is_null() {
            merged[field] = lost[field].clone();
        }
    }
    if lost["retired"] == true {
        merged["retired"] = true.into();
    }
    let revoked = |spec: &Value| {
        spec["revokedCertificates"]
            .as_array()
            .cloned()
            .unwrap_or_default()
    };
    for fingerprint in revoked(&lost) {
        let mut all = revoked(&merged);
        if !all.contains(&fingerprint) {
            all.push(fingerprint);
            merged["revokedCertificates"] = all.into();
        }
    }
    (merged != local).then(|| merged.to_string().into())
}
