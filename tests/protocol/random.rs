//! Seeded runs: each seed picks a fleet and a set of faults, strikes with them under load, heals,
//! and demands that everything converges. The oracle checks the cap at every step.
//!
//! `SEEDS=N` runs the first N, less those below `FIRST`, and `SEED=N` replays one with its trace.

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use gpupact::protocol::*;

use crate::sim::*;

const QUICK_BATCH: u64 = 150;
const STORM: Time = 20 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Partition,
    BadWire,
    Crash,
    Freeze,
    Election,
    BrokenWatch,
    Limit,
    Policy,
    Home,
    LostView,
    // From here on, starts and GPU time can be lost with a ledger, or billed by a wrong clock.
    Skew,
    LostLedger,
    RestoredCopy,
    Rollback,
    LostSite,
    Rebuild,
    Twin,
    RetiredAlive,
    DeletedQuota,
    Smuggle,
}

const GENTLE: [Fault; 10] = {
    use Fault::*;
    [
        Partition,
        BadWire,
        Crash,
        Freeze,
        Election,
        BrokenWatch,
        Limit,
        Policy,
        Home,
        LostView,
    ]
};
const HARSH: [Fault; 10] = {
    use Fault::*;
    [
        Skew,
        LostLedger,
        RestoredCopy,
        Rollback,
        LostSite,
        Rebuild,
        Twin,
        RetiredAlive,
        DeletedQuota,
        Smuggle,
    ]
};

impl Fault {
    /// The exceptions that it can lead to. A run that meets any other fails.
    fn exceptions(self) -> &'static [Exception] {
        use Fault::*;
        match self {
            Partition | BadWire | Crash | Freeze | Election | BrokenWatch | Limit | Policy
            | Home | LostView => &[],
            Skew => &[],
            LostLedger | RestoredCopy | LostSite => &[Exception::BlindRecount],
            Rollback => &[Exception::RolledBack, Exception::BlindRecount],
            // Of two rebuilds of one site, the first may be pinned last, which dismisses the second.
            // A cluster that is copied before the quota has reached it runs pods without it.
            Rebuild | Twin => &[
                Exception::RetiredAlive,
                Exception::BlindRecount,
                Exception::Unadmitted,
            ],
            RetiredAlive => &[Exception::RetiredAlive, Exception::BlindRecount],
            DeletedQuota => &[Exception::Unadmitted, Exception::BlindRecount],
            Smuggle => &[Exception::Unadmitted],
        }
    }
}

#[test]
fn the_cap_holds_under_random_faults_and_the_fleet_heals() {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text: String| text.parse::<u64>().expect("a number"))
    };
    if let Some(seed) = number("SEED") {
        return println!("{}", run(seed, true).trace.take().unwrap().join("\n"));
    }
    let seeds = number("SEEDS").unwrap_or(QUICK_BATCH);
    let first = number("FIRST").unwrap_or(0);
    let (next, first_failure) = (AtomicU64::new(first), AtomicU64::new(seeds));
    let tally = Mutex::new(BTreeMap::<String, u64>::new());
    let work = || {
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < first_failure.load(Ordering::Relaxed)
        {
            let Ok(labels) = catch_unwind(|| labels(&run(seed, false))) else {
                first_failure.fetch_min(seed, Ordering::Relaxed);
                return;
            };
            let mut tally = tally.lock().unwrap();
            labels
                .into_iter()
                .for_each(|label| *tally.entry(label).or_default() += 1);
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| _ = scope.spawn(work))
    });

    let seed = first_failure.into_inner();
    if seed < seeds {
        _ = catch_unwind(|| _ = run(seed, true));
        panic!("seed {seed} fails; its trace is above. Replay it with: make simulate SEED={seed}");
    }
    println!("seeds {first}..{seeds} passed");
    tally
        .into_inner()
        .unwrap()
        .iter()
        .for_each(|(label, count)| println!("{count:>8}  {label}"));
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(7, true).trace, run(7, true).trace);
}

fn labels(world: &World) -> Vec<String> {
    let exceptions = &world.oracle.met;
    let kind = match (exceptions.is_empty(), world.oracle.passed_cap) {
        (true, _) => "inside promise 1 throughout",
        (false, false) => "met an exception, and stayed under the cap",
        (false, true) => "met an exception, and passed the cap",
    };
    exceptions
        .keys()
        .map(|exception| format!("the exception was {exception:?}"))
        .chain([kind.to_owned()])
        .collect()
}

fn run(seed: u64, trace: bool) -> World {
    let (sites, replicas) = (
        [2, 3, 3, 4, 2, 3, 5, 3, 6, 4, 7][seed as usize % 11],
        [1, 2, 1, 2, 1, 3, 1][seed as usize % 7],
    );
    let mut world = World::new(seed, sites, replicas, trace);
    let mut faults: Vec<Fault> = GENTLE.into_iter().filter(|_| world.chance(0.4)).collect();
    let harshness = world.pick(&[0.0, 0.1, 0.2, 0.4]).unwrap();
    faults.extend(HARSH.into_iter().filter(|_| world.chance(harshness)));
    let gentle = faults.iter().all(|fault| GENTLE.contains(fault));
    for exception in faults.iter().flat_map(|fault| fault.exceptions()) {
        world.oracle.tolerate(*exception);
    }
    let mut rate = |most: f64| world.pick(&[0.0, 0.0, most / 5.0, most]).unwrap();
    world.weather = Weather {
        loss: rate(0.3),
        duplication: rate(0.3),
        reordering: rate(0.3),
        api_failure: rate(0.2),
        api_lag: rate(0.1),
    };
    note!(world, "seed {seed}: {faults:?} in {:?}", world.weather);

    let limit = world.between(1, 10) as i64;
    for at in 0..sites {
        let delay = world.between(0, SECOND);
        world.after(delay, move |world| world.apply_quota(at, limit, 0));
    }
    // Pods that are never deleted leave their whole history, so the bill can be checked.
    let audited = gentle && world.chance(0.5);
    let (load, violence) = (world.between(100, 600) * MS, world.between(400, 3000) * MS);
    let (mut backups, queueing) = (BTreeMap::new(), world.pick(&[0.0, 0.1, 0.4]).unwrap());
    while world.now < STORM {
        let pause = if world.chance(0.3) {
            world.between(0, 10 * MS)
        } else {
            world.between(0, load)
        };
        world.run(pause);
        if world.chance(queueing) {
            churn_queue(&mut world, limit, faults.contains(&Fault::Crash))
        } else {
            churn(&mut world, limit, audited)
        }
        if world.chance((load as f64 / violence as f64 / 2.0).min(1.0))
            && let Some(fault) = world.pick(&faults)
        {
            strike(&mut world, fault, &mut backups);
        }
    }
    let limit = heal(&mut world, audited);
    if audited {
        audit(&world);
    }
    gather_everything(&mut world, limit);
    world
}

fn churn(world: &mut World, limit: i64, audited: bool) {
    let at = world.pick(&world.existing()).unwrap();
    let pod = world.pick(&world.live_pods(at));
    let now = world.second();
    match (world.between(0, 9), pod) {
        (0, Some(pod)) => world.change_pod(at, &pod, |pod| pod.bound = pod.bound.or(Some(now))),
        (1..=4, Some(pod)) if audited => world.finish_pod(at, &pod),
        (1, Some(pod)) => world.finish_pod(at, &pod),
        (2..=4, Some(pod)) => world.delete_pod(at, &pod),
        // With skewed clocks no one can say when a grace period ends, so the oracle is given none.
        (5, Some(pod))
            if !audited
                && world
                    .clusters
                    .iter()
                    .all(|cluster| cluster.skew_millis == 0)
                && now % 4 == 0 =>
        {
            world.change_pod(at, &pod, |pod| {
                pod.life = if pod.life == Life::Live {
                    Life::Until(now + 1)
                } else {
                    pod.life
                }
            });
        }
        _ if world.clusters[at].config.quota.is_none() => {}
        _ => {
            let most = world.pick(&[1, 1, 2, limit as u64]).unwrap();
            let size = if world.chance(0.1) {
                Gpus::from_milli(250)
            } else {
                gpus(world.between(1, most) as i64)
            };
            let after = if world.chance(0.2) {
                world.between(MS, CREATE_DEADLINE)
            } else {
                world.between(MS, 20 * MS)
            };
            let fate = match world.between(0, 19) {
                0 => Fate::Fails,
                1 => Fate::Withdrawn,
                _ => Fate::Lands {
                    after,
                    bound: world.chance(0.7),
                },
            };
            let name = world.chance(0.15).then_some("popular");
            world.request(at, name, size, fate);
        }
    }
}

fn churn_queue(world: &mut World, limit: i64, crashes: bool) {
    let at = world.pick(&world.existing()).unwrap();
    let gated: Vec<Entrant> = world.clusters[at]
        .gated
        .iter()
        .flat_map(|party| party.pods.clone())
        .collect();
    match (world.between(0, 9), world.pick(&gated)) {
        (0, Some(pod)) => _ = world.dequeue(at, &pod.uid),
        // Someone removes a gate by hand.
        (1, Some(pod)) => _ = world.admit(at, pod, Fate::Ungates { after: MS }),
        // Or tries to, and the call reaches the webhook when the gate may be long gone.
        (5, Some(pod)) => {
            let delay = world.between(0, CREATE_DEADLINE);
            world.after(delay, move |world| {
                _ = world.admit(at, pod, Fate::Ungates { after: MS })
            });
            // What it stores stands for moments only, so a crash at a random time would miss it.
            if crashes {
                let moment = world.between(0, 10 * MS);
                world.after(delay + moment, move |world| world.restart(at));
            }
        }
        (2..=4, _) => {
            let size = world.between(2, 4) as usize;
            world.enqueue(at, &vec![gpus(1); size]);
        }
        _ => {
            let most = world.pick(&[1, 1, 2, limit as u64 + 1]).unwrap();
            let size = gpus(world.between(1, most) as i64);
            world.enqueue(at, &[size]);
        }
    }
}

fn strike(
    world: &mut World,
    fault: Fault,
    backups: &mut BTreeMap<usize, Option<std::sync::Arc<Ledger>>>,
) {
    let existing = world.existing();
    let (at, other) = (
        world.pick(&existing).unwrap(),
        world.pick(&existing).unwrap(),
    );
    let replica = world.pick(&world.running_at(at));
    let span = world.between(100 * MS, 8 * SECOND);
    let may_lose_one = existing.len() > 1 && world.clusters.len() < 9;
    match fault {
        Fault::Partition if world.chance(0.3) => world.heal_wires(),
        Fault::Partition => {
            let wire = world.pick(&[Wire::Cut, Wire::Silent]).unwrap();
            if world.chance(0.5) {
                world.surround(at, wire)
            } else {
                world.set_wires(at, other, wire)
            }
        }
        Fault::BadWire if world.chance(0.3) => world.deliver_held(),
        Fault::BadWire => {
            let wire = world
                .pick(&[Wire::Holding, Wire::Slow(span / 4), Wire::Silent, Wire::Up])
                .unwrap();
            world.set_wire(at, other, wire);
        }
        Fault::Crash => {
            // A moment later, so that it can fall between a write and its answer.
            let (moment, outage) = (world.between(0, 8 * MS), world.pick(&[MS, span]).unwrap());
            world.after(moment, move |world| {
                replica.into_iter().for_each(|id| world.kill(id))
            });
            world.after(moment + outage, move |world| world.start(at));
        }
        Fault::Freeze => {
            replica.into_iter().for_each(|id| world.freeze(id, span));
            world.elect(at);
        }
        Fault::Election => world.elect(at),
        Fault::BrokenWatch => replica
            .into_iter()
            .for_each(|id| world.break_watch(id, span / 2)),
        Fault::Limit => {
            let limit = gpus(world.between(0, 10) as i64);
            edit_quotas(world, move |quota| quota.limit = limit);
        }
        Fault::Home => {
            let home = world.clusters[at].member.site.clone();
            edit_quotas(world, move |quota| quota.home = home.clone());
        }
        Fault::Policy => {
            let mut some = |most| {
                world
                    .chance(0.4)
                    .then(|| gpus(world.between(0, most) as i64))
            };
            let (min, max, resting) = (some(2).unwrap_or_default(), some(6), some(6));
            world.set_policy(
                at,
                Policy {
                    min,
                    max: max.map(|max| max.max(min)),
                    resting,
                },
            );
        }
        Fault::LostView => {
            if world.chance(0.5) {
                world.write_usage(at)
            } else {
                world.clusters[at].usage = News::default()
            }
            world.restart(at);
        }
        Fault::Skew
            if world.clusters[at]
                .pods
                .values()
                .all(|pod| !matches!(pod.life, Life::Until(_))) =>
        {
            world.clusters[at].skew_millis = world.between(0, 7_200_000) as i64 - 3_600_000;
            replica.into_iter().for_each(|id| world.kill(id));
            world.start(at);
        }
        Fault::LostLedger if world.chance(0.5) => world.delete_ledger(at),
        Fault::LostLedger => world.wipe(at),
        Fault::RestoredCopy | Fault::Rollback => match backups.remove(&at) {
            None => _ = backups.insert(at, world.clusters[at].ledger.clone()),
            Some(backup) => {
                world.restore(at, backup, fault == Fault::RestoredCopy);
                // If all restart, no copy of the later row is left: only what others took from it tells.
                let restarted = world.pick(&[Vec::new(), vec![at], existing]).unwrap();
                for &at in &restarted {
                    world.stop(at);
                }
                for at in restarted {
                    world.start(at);
                }
            }
        },
        Fault::LostSite | Fault::Rebuild if may_lose_one => {
            // Its last words may be a long time on their way.
            if world.chance(0.5) {
                existing
                    .iter()
                    .for_each(|to| world.set_wire(at, *to, Wire::Holding));
                world.request(
                    other,
                    None,
                    gpus(2),
                    Fate::Lands {
                        after: MS,
                        bound: true,
                    },
                );
                world.run(span / 8);
                world.after(span, World::deliver_held);
            }
            world.destroy(at);
            if fault == Fault::Rebuild {
                let rebuilt = world.clone_cluster(at);
                world.after(span / 4, move |world| world.pin(rebuilt));
            } else {
                world.after(span / 4, move |world| world.retire(at));
            }
        }
        Fault::Twin if may_lose_one => {
            let twin = world.clone_cluster(at);
            if world.chance(0.5) {
                world.surround(twin, Wire::Cut);
                world.after(span, move |world| world.surround(twin, Wire::Up));
            }
        }
        Fault::RetiredAlive => {
            world.retire(at);
            world.after(span, move |world| {
                world.list_everywhere(at, Listing::default())
            });
        }
        Fault::DeletedQuota => {
            let quota = world.clusters[at].config.quota.clone();
            world.configure(at, |config| config.quota = None);
            if world.chance(0.5) {
                world.delete_ledger(at);
            }
            let outage = world.pick(&[0, span]).unwrap();
            world.after(outage, move |world| {
                world.configure(at, |config| config.quota = config.quota.take().or(quota))
            });
        }
        Fault::Smuggle => _ = world.smuggle(at, gpus(2)),
        Fault::Skew | Fault::LostSite | Fault::Rebuild | Fault::Twin => {}
    }
}

/// As GitOps does: each site gets the change in its own time, and some not at all.
fn edit_quotas(world: &mut World, change: impl Fn(&mut Quota) + Clone + 'static) {
    for at in world.existing() {
        if world.chance(0.85) {
            let (delay, change) = (world.between(0, 2 * SECOND), change.clone());
            world.after(delay, move |world| {
                world.configure(at, |config| config.quota.iter_mut().for_each(change))
            });
        }
    }
}

/// Ends every fault, does what the runbook says, and returns the limit.
fn heal(world: &mut World, audited: bool) -> i64 {
    // Let the faults that are still scheduled play out.
    world.weather = Weather::default();
    world.run(9 * SECOND);
    note!(world, "healing");
    for at in 0..world.clusters.len() {
        let same_name =
            |other: &usize| world.clusters[*other].member.site == world.clusters[at].member.site;
        let namesakes: Vec<usize> = world.existing().into_iter().filter(same_name).collect();
        match namesakes.split_first() {
            None => world.retire(at),
            Some((keeper, twins)) => {
                twins.iter().for_each(|twin| world.destroy(*twin));
                world.pin(*keeper);
            }
        }
    }
    let (limit, home) = (
        world.between(1, 10) as i64,
        world.pick(&world.existing()).unwrap(),
    );
    world.apply_everywhere(limit, home);
    world.heal_wires();
    world.deliver_held();
    for at in world.existing() {
        world.start(at);
    }
    drain_queues(world, gpus(limit));
    for at in world.existing() {
        for pod in world.live_pods(at) {
            if audited || world.held() > gpus(limit) {
                world.finish_pod(at, &pod);
            }
        }
    }
    world.assert_healed(gpus(limit));
    limit
}

/// While running pods end, every party that can fit must start. Only those above the limit are left.
fn drain_queues(world: &mut World, limit: Gpus) {
    let policy =
        |world: &World, at: usize| world.clusters[at].config.quota.as_ref().unwrap().policy;
    let fits = |world: &World, at: usize, party: &Party| {
        let kept_elsewhere = world
            .existing()
            .into_iter()
            .filter(|other| *other != at)
            .map(|other| policy(world, other).min);
        party.gpus() <= policy(world, at).capped(limit.above(kept_elsewhere.sum()))
    };
    let waits = |world: &World| {
        world.existing().into_iter().any(|at| {
            world.clusters[at]
                .gated
                .iter()
                .any(|party| fits(world, at, party))
        })
    };
    let (began, had_queues) = (
        world.now,
        world
            .clusters
            .iter()
            .any(|cluster| !cluster.gated.is_empty()),
    );
    while waits(world) {
        assert!(
            world.now < began + 120 * SECOND,
            "a queued pod that fits never started"
        );
        for at in world.existing() {
            world
                .live_pods(at)
                .iter()
                .for_each(|pod| world.finish_pod(at, pod));
        }
        world.run(200 * MS);
    }
    for at in world.existing() {
        let parties = world.clusters[at].gated.clone().into_iter();
        parties
            .flat_map(|party| party.pods)
            .filter(|pod| pod.gpus <= limit)
            .for_each(|pod| _ = world.dequeue(at, &pod.uid));
    }
    if had_queues {
        // A larger pod may still go under the old limit: until its site has the new one, or on a
        // reservation that it got before. It must start now, to be ended with the rest.
        let is_done = |cluster: &Cluster| {
            let gated = || cluster.gated.iter().flat_map(|party| &party.pods);
            !cluster.exists
                || cluster.ledger.as_ref().is_some_and(|ledger| {
                    ledger
                        .charter
                        .as_ref()
                        .is_some_and(|charter| charter.limit == limit)
                        && gated().all(|pod| !ledger.reservations.contains_key(&pod.uid))
                })
        };
        world.run_until(60 * SECOND, |world| world.clusters.iter().all(is_done));
        world.run(200 * MS);
    }
}

/// Promise 4: every start is recorded once, and GPU time is right to within 2 s a pod.
fn audit(world: &World) {
    for (at, cluster) in world.clusters.iter().enumerate() {
        let started: Gpus = cluster.pods.values().map(|pod| pod.gpus).sum();
        assert_eq!(
            world.row(at).account.entries().pods,
            PnCounter {
                started: started,
                ended: started
            },
            "starts and ends of {}",
            cluster.member
        );
        let time = |pod: &Pod| match (pod.bound, pod.life) {
            (Some(from), Life::Finished(Some(to))) => pod.gpus.during(to - from),
            _ => GpuTime::ZERO,
        };
        let (truth, billed) = (
            cluster.pods.values().map(time).sum::<GpuTime>(),
            world.row(at).statement.time.total(),
        );
        // An accountant cannot know that it is behind, and a checkpoint is never taken back.
        let slack =
            started.during(2 + ((world.oracle.longest_lag + world.oracle.frozen) / SECOND) as i64);
        assert!(
            truth.above(billed).max(billed.above(truth)) <= slack,
            "{} billed {billed} for {truth}",
            cluster.member
        );
    }
}

/// Promise 3: one pod gets the whole quota at its first try. Then an idle fleet writes nothing.
fn gather_everything(world: &mut World, limit: i64) {
    for at in world.existing() {
        world.set_policy(at, Policy::default());
        world
            .live_pods(at)
            .iter()
            .for_each(|pod| world.delete_pod(at, pod));
    }
    world.run(300 * MS);
    let at = world.pick(&world.existing()).unwrap();
    let pod = world.create(at, limit).expect("the fleet had room");
    world.delete_pod(at, &pod);
    world.run(3 * SECOND);
    let writes = world.oracle.writes;
    world.run(3 * SECOND);
    assert_eq!(world.oracle.writes, writes, "an idle fleet wrote");
}
