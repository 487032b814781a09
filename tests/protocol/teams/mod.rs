//! Teams that share one quota, in simulated time.

mod owed;

use gpupact::format::stored;
use gpupact::protocol::teams::*;
use gpupact::protocol::*;

use crate::sim::*;

/// Each team's guarantee and weight, at sites with these shares.
fn teamed(shares: &[i64], terms: &[(i64, u32)], preemption: Preemption) -> World {
    let mut world = World::founded(shares.iter().sum(), shares);
    world.set_teams(terms, preemption);
    world.run(SECOND);
    world
}

/// Queues so many pods of one team and size, and lets time pass for any evictions.
fn queue(
    world: &mut World,
    at: usize,
    (team, priority): (u64, i32),
    sizes: &[i64],
) -> Vec<PodName> {
    world.submit_as(team, priority);
    let pods = sizes
        .iter()
        .flat_map(|size| world.enqueue(at, &[gpus(*size)]))
        .collect();
    // No victim is replaced.
    world.teamwork.submitter = None;
    world.run(3 * SECOND);
    pods
}

fn victims(world: &World) -> Vec<PodName> {
    Vec::from_iter(world.teamwork.evictions.iter().map(|it| it.victim.clone()))
}

#[test]
fn a_team_that_comes_late_is_served_next_and_an_idle_guarantee_is_lent() {
    let mut world = teamed(&[2, 2], &[(0, 1), (0, 1), (4, 1)], Preemption::Never);
    let first = queue(&mut world, 0, (0, 0), &[1; 24]);
    assert!(world.has_started(0, &first[..4]));
    let late = queue(&mut world, 1, (1, 0), &[1; 2]);
    for pod in &first[..3] {
        world.delete_pod(0, pod);
        world.run(SECOND);
    }
    assert!(world.has_started(1, &late) && world.has_started(0, &first[4..5]));
}

#[test]
fn a_guarantee_is_filled_first_though_only_some_of_its_pods_have_bids() {
    let mut world = teamed(&[15, 15], &[(30, 1), (0, 1)], Preemption::Never);
    let running = queue(&mut world, 1, (1, 0), &[30]);
    queue(&mut world, 1, (1, 0), &[1; 20]);
    queue(&mut world, 0, (1, 0), &[1; 20]);
    let guaranteed = queue(&mut world, 0, (0, 0), &[1; 30]);
    world.delete_pod(1, &running[0]);
    world.run(3 * SECOND);
    assert!(world.has_started(0, &guaranteed));
}

#[test]
fn priority_counts_within_a_team_at_any_site_and_gains_nothing_against_another() {
    let mut world = teamed(&[1, 1], &[(0, 1), (0, 1)], Preemption::Never);
    let running = queue(&mut world, 0, (0, 0), &[1, 1]);
    let low = queue(&mut world, 0, (0, 0), &[1]);
    let high = queue(&mut world, 1, (0, 1000), &[1]);
    let other_team = queue(&mut world, 0, (1, -5), &[1]);
    world.delete_pod(0, &running[0]);
    world.run(SECOND);
    assert!(world.has_started(0, &other_team));
    world.delete_pod(0, &running[1]);
    world.run(SECOND);
    assert!(world.has_started(1, &high) && !world.has_started(0, &low));
}

#[test]
fn one_site_evicts_just_enough_from_the_team_furthest_above_its_share() {
    let mut world = teamed(&[4, 4, 0], &[(4, 1), (2, 1), (0, 1)], Preemption::Guarantee);
    queue(&mut world, 0, (1, 0), &[1; 4]);
    let precious = queue(&mut world, 1, (2, 5), &[1]);
    let old = queue(&mut world, 1, (2, 0), &[1]);
    let young = queue(&mut world, 1, (2, 0), &[1, 1]);
    let older_waiter = queue(&mut world, 1, (2, 0), &[1]);
    let urgent = queue(&mut world, 2, (0, 0), &[2]);
    assert!(world.has_started(2, &urgent) && !world.has_started(1, &older_waiter));
    assert_eq!(victims(&world).len(), 2);
    assert!(young.iter().all(|pod| victims(&world).contains(pod)));
    assert!(world.has_started(1, &[precious, old].concat()));

    // Beyond its guarantee, it waits like any other.
    queue(&mut world, 2, (0, 0), &[3]);
    assert_eq!(victims(&world).len(), 2);
}

#[test]
fn nothing_is_evicted_unless_one_site_can_free_enough_and_leave_each_guarantee() {
    let mut world = teamed(&[3, 3], &[(4, 1), (2, 1)], Preemption::Guarantee);
    queue(&mut world, 0, (1, 0), &[3]);
    queue(&mut world, 1, (1, 0), &[3]);
    let urgent = queue(&mut world, 0, (0, 0), &[4]);
    world.settle();
    assert!(victims(&world).is_empty() && !world.has_started(0, &urgent));

    let mut world = teamed(&[6, 0], &[(4, 1), (2, 1)], Preemption::Guarantee);
    queue(&mut world, 0, (1, 0), &[6]);
    queue(&mut world, 1, (0, 0), &[1]);
    world.settle();
    assert!(victims(&world).is_empty());
}

#[test]
fn a_site_that_must_decline_gives_way_to_one_that_can_and_a_group_goes_whole() {
    let mut world = teamed(&[4, 3, 0], &[(1, 1), (4, 1)], Preemption::Guarantee);
    // Its one pod is more than the team can lose.
    queue(&mut world, 0, (1, 0), &[4]);
    world.submit_as(1, 0);
    let group = world.enqueue(1, &[gpus(1); 3]);
    world.run(SECOND);
    let urgent = queue(&mut world, 2, (0, 0), &[1]);
    assert!(world.has_started(2, &urgent));
    assert!(group.iter().all(|pod| victims(&world).contains(pod)) && victims(&world).len() == 3);
}

#[test]
fn a_pod_of_higher_priority_evicts_only_in_its_own_team_and_gets_that_share() {
    let mut world = teamed(&[1, 1], &[(0, 1), (0, 100_000)], Preemption::Priority);
    let own = queue(&mut world, 0, (0, 0), &[1]);
    queue(&mut world, 0, (1, -10), &[1]);
    let deserving = queue(&mut world, 0, (1, -10), &[1]);
    let high = queue(&mut world, 1, (0, 1), &[1, 1]);
    assert_eq!(victims(&world), own);
    assert!(world.has_started(1, &high[..1]) && !world.has_started(0, &deserving));
}

#[test]
fn nothing_is_evicted_on_the_word_of_a_silent_site() {
    let mut world = teamed(&[2, 0], &[(2, 1), (0, 1)], Preemption::Guarantee);
    queue(&mut world, 0, (1, 0), &[2]);
    // The bid and its nomination are stored, and heard only by a controller that does not count.
    world.bar_lease(0, true);
    world.submit_as(0, 0);
    world.restart(0);
    world.enqueue(1, &[gpus(2)]);
    world.run(SECOND);
    world.set_wires(0, 1, Wire::Silent);
    world.run(8 * SECOND);
    world.bar_lease(0, false);
    world.settle();
    assert!(victims(&world).is_empty());
    world.heal_wires();
    world.settle();
    assert_eq!(victims(&world).len(), 1);
}

#[test]
fn a_fleet_whose_teams_wait_writes_nothing_and_its_ledgers_read_back_whole() {
    let mut world = teamed(&[2, 2], &[(1, 2), (0, 1), (0, 1)], Preemption::Never);
    for team in 0..3 {
        for at in 0..2 {
            queue(&mut world, at, (team, 3), &[1; 9]);
        }
    }
    let ledger = world[0].ledger.clone().unwrap();
    assert_eq!(ledger.row.teams.as_ref().unwrap().bids.len(), bounds::BIDS);
    let spec = stored::encode(&ledger, "uid");
    assert!(matches!(stored::decode(&spec, "uid"), Ok(Found::Ledger(read)) if read == ledger));

    let teams = |world: &World| [0, 1].map(|at| world.row(at).teams.clone());
    let before = teams(&world);
    world.settle();
    assert_eq!(teams(&world), before);
}

#[test]
fn victims_stay_within_their_disruption_budgets_and_none_is_needless() {
    let team = TeamId(1);
    let victim = |gpus_held: i64, created: Second, budget: Option<usize>| Victim {
        membership: Membership::new(team, 0),
        created,
        arrival: 0,
        gpus: gpus(gpus_held),
        disruptions: budget.map(|budget| (budget, 1)).into_iter().collect(),
    };
    let candidates = [
        victim(1, 4, Some(0)),
        victim(1, 3, Some(0)),
        victim(1, 2, None),
        victim(4, 1, None),
    ];
    let pick = |needed: i64| {
        let reclaim = Reclaim {
            bid: BidId(1),
            serial: 0,
            gpus: gpus(needed),
            from: vec![Surplus {
                team,
                gpus: gpus(7),
                weight: 1,
                below_priority: None,
            }],
            team: TeamId(0),
            site: "desk".into(),
            pod: "pod".into(),
        };
        pick_victims(&reclaim, &candidates, Budgets::from([(0, 1)]))
    };
    assert_eq!(
        [2, 3, 5, 7].map(pick),
        [vec![0, 2], vec![3], vec![0, 3], vec![]]
    );
}

#[test]
fn a_guarantee_that_can_evict_nothing_keeps_no_share_from_the_rollout_that_it_waits_for() {
    let mut world = teamed(&[4, 4], &[(1, 1), (0, 1)], Preemption::Guarantee);
    world.submit_as(1, 0);
    for _ in 0..3 {
        world.enqueue_serving(0, gpus(2), "serve");
    }
    world.settle();
    queue(&mut world, 1, (0, 0), &[4]);
    world.submit_as(1, 0);
    let surge = world.enqueue_serving(0, gpus(2), "serve");
    world.run(SECOND);
    assert!(world.has_started(0, &[surge]) && victims(&world).is_empty());
}

#[test]
fn a_deployment_that_has_pods_waiting_is_no_safer_from_eviction() {
    for (urgent, preemption) in [
        ((0, 0), Preemption::Guarantee),
        ((1, 1), Preemption::Priority),
    ] {
        let mut world = teamed(&[2, 2], &[(2, 1), (0, 1)], preemption);
        world.submit_as(1, 0);
        for _ in 0..6 {
            world.enqueue_serving(0, gpus(1), "serve");
        }
        world.run(SECOND);
        let pod = queue(&mut world, 1, urgent, &[2]);
        assert!(world.has_started(1, &pod) && victims(&world).len() == 2);
    }
}
