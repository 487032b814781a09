//! Which sites with a queue must look at a change in the fleet.
//!
//! When the fleet is full, every site has pods that wait, and each start changes several rows. To poll
//! all sites for each would cost the cube of their number, and all but a few would find that it is
//! not their turn. So they sleep, and this picks those whose turn it could be. The machines still
//! decide who goes.

use crate::protocol::{Contact, Gpus, Member, Row, Table, Urgency};

/// All that may have a pod to start or share to move. A change of contact must wake the others too,
/// as it changes what could fit.
pub(super) fn to_wake<'a>(table: &'a Table, contact: &Contact) -> Vec<&'a Member> {
    let mut rows: Vec<&Row> = Vec::new();
    for row in table.current() {
        if contact.reaches(&row.key.member) {
            rows.push(row);
        }
    }
    let mut woken = Vec::new();
    let mut bids = Vec::new();
    for row in &rows {
        if let Some(want) = &row.demand.want {
            if want.urgency < Urgency::Pods {
                return rows.iter().map(|row| &row.key.member).collect();
            }
            woken.push(&row.key.member);
            woken.extend(want.asks.keys().map(|donor| &donor.member));
        }
        // Idle share under a site's `min` is for its own pods, whatever their rank.
        if row.account.free() > row.lendable() {
            woken.push(&row.key.member);
        }
        bids.extend(row.demand.bids.iter().map(|bid| (bid, &row.key)));
    }

    // Any other share goes to a queued pod only if there is enough for all before it too.
    bids.sort_by_key(|(bid, key)| (bid.rank, *key));
    let mut idle: Gpus = rows.iter().map(|row| row.account.free()).sum();
    let goes_by_teams = rows.iter().any(|row| row.teams.is_some());
    for (bid, key) in bids {
        // Under teams the oldest need not be first, so any that fits may be.
        if goes_by_teams {
            woken.extend((bid.gpus <= idle).then_some(&key.member));
            continue;
        }
        if bid.gpus > idle {
            break;
        }
        idle -= bid.gpus;
        woken.push(&key.member);
    }
    woken
}
