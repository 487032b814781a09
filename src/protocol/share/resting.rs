//! Where idle share should rest, so that it is in the right place when the links fail.
//!
//! The targets depend on nothing that a move of share changes. So sites that see the same rows
//! agree on them, the drift ends, and an idle fleet writes nothing.

use std::cmp::Reverse;

use crate::protocol::share::pool::Pool;
use crate::protocol::{Gpus, RowKey};

/// Added to each site's recent use, so that a fleet with none spreads its share evenly.
const BASE_WEIGHT: Gpus = Gpus::whole(1);

/// The share that each site of the pool should have.
pub(in crate::protocol) fn targets(pool: &Pool<'_>) -> Vec<Gpus> {
    let sites = &pool.sites;
    let mut targets: Vec<Gpus> = sites.iter().map(|site| site.row.kept()).collect();
    let mut idle = sites
        .iter()
        .map(|site| site.share)
        .sum::<Gpus>()
        .above(targets.iter().copied().sum());

    let gaps: Vec<Gpus> = (sites.iter().zip(&targets))
        .map(|(site, target)| {
            site.policy()
                .capped(site.policy().resting.unwrap_or_default())
                .above(*target)
        })
        .collect();
    let missing: Gpus = gaps.iter().copied().sum();
    let parts = if missing <= idle {
        gaps.clone()
    } else {
        apportion(pool, idle, &gaps)
    };
    for ((target, part), gap) in targets.iter_mut().zip(parts).zip(gaps) {
        *target += part.min(gap);
    }
    idle = idle.above(missing);

    // The rest goes by recent use. What a `max` cuts off is shared out again among the others.
    let latest = sites
        .iter()
        .map(|site| site.row.gauges.recent.at)
        .max()
        .unwrap_or_default();
    let mut weights: Vec<Gpus> = (sites.iter())
        .map(|site| match site.row.gauges.policy {
            Some(policy) if policy.resting.is_none() => {
                site.row.gauges.recent.score_at(latest) + BASE_WEIGHT
            }
            _ => Gpus::ZERO,
        })
        .collect();
    loop {
        let mut capped = false;
        for (index, part) in apportion(pool, idle, &weights).into_iter().enumerate() {
            let fitted = sites[index]
                .policy()
                .capped(targets[index] + part)
                .above(targets[index])
                .truncated();
            targets[index] += fitted;
            idle -= fitted;
            if fitted < part {
                weights[index] = Gpus::ZERO;
                capped = true;
            }
        }
        if !capped {
            return targets;
        }
    }
}

/// Divides the whole GPUs of `gpus` by `weights`; the largest remainders get the odd ones.
fn apportion(pool: &Pool<'_>, gpus: Gpus, weights: &[Gpus]) -> Vec<Gpus> {
    let total: i128 = weights
        .iter()
        .map(|weight| i128::from(weight.milli()))
        .sum();
    if total <= 0 {
        return vec![Gpus::ZERO; weights.len()];
    }
    let exact = |index: usize| i128::from(gpus.units()) * i128::from(weights[index].milli());
    let mut parts: Vec<i64> = (0..weights.len())
        .map(|index| (exact(index) / total) as i64)
        .collect();
    let mut order: Vec<usize> = (0..weights.len()).collect();
    order.sort_by_key(|index| -> (Reverse<i128>, &RowKey) {
        (Reverse(exact(*index) % total), &pool.sites[*index].row.key)
    });
    let odd = gpus.units() - parts.iter().sum::<i64>();
    for index in order
        .into_iter()
        .take(usize::try_from(odd).unwrap_or_default())
    {
        parts[index] += 1;
    }
    parts.into_iter().map(Gpus::whole).collect()
}
