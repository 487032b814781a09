//! `site retire`: says what it would do, then asks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::io::IsTerminal;

use clap::Args;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::output::Change;
use super::{Failure, Target, site};
use crate::api::{GpuQuota, GpuSite, GpuSiteSpec, GpuUsage};
use crate::cluster::call;
use crate::view::list;

#[derive(Args)]
pub(super) struct Arguments {
    /// The site's name
    #[arg(value_parser = site::name)]
    name: String,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    change: Change,
}

pub(super) async fn run(
    Arguments { name, yes, change }: Arguments,
    target: &Target,
) -> Result<(), Failure> {
    let (client, all) = (target.connect().await?, ListParams::default());
    let api = Api::<GpuSite>::all(client.clone());
    let sites = call(api.list(&all))
        .await
        .map_err(site::missing_crds)?
        .items;
    let Some(site) = sites.iter().find(|site| site.name_any() == name) else {
        return Err(Failure::Refused(format!(
            "there is no GpuSite named {name} here; there are: {}",
            list(sites.iter().map(ResourceExt::name_any), ", ")
        )));
    };
    let quotas = call(Api::<GpuQuota>::all(client.clone()).list(&all))
        .await?
        .items;
    let usages = call(Api::<GpuUsage>::all(client).list(&all)).await?.items;
    eprint!("{}", describe(&name, &sites, &quotas, &usages));

    if !change.dry_run {
        if !yes && !confirm(&name)? {
            return Err(Failure::Refused("nothing was changed".to_owned()));
        }
        call(api.patch(
            &name,
            &PatchParams::default(),
            &Patch::Merge(json!({"spec": {"retired": true}})),
        ))
        .await?;
    }
    let manifest = site::site_manifest(
        &name,
        json!(GpuSiteSpec {
            retired: true,
            ..site.spec.clone()
        }),
    );
    change.report(
        &[manifest],
        &format!("gpusite/{name} retired here. Do the same at every other site.\n"),
    )
}

fn describe(name: &str, sites: &[GpuSite], quotas: &[GpuQuota], usages: &[GpuUsage]) -> String {
    let home_of = |quota: &GpuQuota| {
        quota
            .status
            .as_ref()
            .and_then(|status| status.home.clone())
            .unwrap_or_else(|| quota.spec.home.clone())
    };
    let homes: BTreeMap<String, String> = quotas
        .iter()
        .map(|quota| (quota.name_any(), home_of(quota)))
        .collect();
    let mut text = format!("Retiring {name} reclaims its share. As it was last heard:\n");
    for usage in usages {
        let rows = usage.status.iter().flat_map(|status| &status.sites);
        for row in rows.filter(|row| row.name == name && !row.retired) {
            _ = writeln!(
                text,
                "  {}: a share of {}, with {} in use",
                usage.name_any(),
                row.share,
                row.in_use
            );
        }
    }
    if text.lines().count() == 1 {
        text.push_str("  it holds none\n");
    }
    let (orphans, others): (Vec<_>, Vec<_>) = homes.iter().partition(|(_, home)| *home == name);
    let at: BTreeSet<&String> = others.into_iter().map(|(_, home)| home).collect();
    if !at.is_empty() {
        _ = writeln!(
            text,
            "It takes effect once applied at these homes: {}.",
            list(at, ", ")
        );
    }
    if !orphans.is_empty() {
        _ = writeln!(
            text,
            "{name} is the home of {}: set spec.home to another site, everywhere.",
            list(orphans.iter().map(|(quota, _)| quota), ", ")
        );
    }
    let is_connected = |site: &GpuSite| {
        site.status
            .iter()
            .flat_map(|status| &status.conditions)
            .any(|condition| condition.status == "True")
    };
    let (retiring, staying): (Vec<&GpuSite>, Vec<&GpuSite>) = sites
        .iter()
        .filter(|site| !site.spec.retired)
        .partition(|site| site.name_any() == name);
    let (heard, silent): (Vec<&GpuSite>, Vec<&GpuSite>) =
        staying.into_iter().partition(|site| is_connected(site));
    let awaited = silent
        .iter()
        .map(|site| format!("{} (silent)", site.name_any()))
        .chain(heard.iter().map(|site| site.name_any()));
    _ = writeln!(
        text,
        "The share comes back when all of these have answered a recount: {}.",
        list(awaited, ", ")
    );
    if retiring.into_iter().any(is_connected) {
        _ = writeln!(
            text,
            "Warning: {name} is in contact now. Any pod that it goes on running is beyond the limit."
        );
    }
    text
}

fn confirm(name: &str) -> Result<bool, Failure> {
    if !std::io::stdin().is_terminal() {
        return Err(Failure::Refused(
            "there is no terminal to ask on: give --yes".to_owned(),
        ));
    }
    eprint!("Are the pods and the controller of {name} gone for good? [y/N] ");
    let answer = std::io::stdin()
        .lines()
        .next()
        .and_then(Result::ok)
        .unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
