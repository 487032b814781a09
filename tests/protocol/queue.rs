//! One queue across the fleet, in simulated time.

use gpupact::format::stored;
use gpupact::protocol::*;

use crate::sim::*;

/// Queues one pod, and lets a second pass so that the next is younger.
fn queue(world: &mut World, at: usize, count: i64) -> Vec<PodName> {
    let pods = world.enqueue(at, &[gpus(count)]);
    world.run(SECOND);
    pods
}

fn end(world: &mut World, at: usize, pod: &PodName) {
    world.delete_pod(at, pod);
    world.run(200 * MS);
}

#[test]
fn pods_start_oldest_first_wherever_share_is_freed() {
    let mut world = World::founded(1, &[1, 0, 0]);
    let mut running = (0, world.create(0, 1).unwrap());
    let order = [2, 1, 1, 0, 2, 0];
    let pods = order.map(|at| queue(&mut world, at, 1));
    for (at, pod) in order.into_iter().zip(pods) {
        assert!(!world.has_started(at, &pod));
        end(&mut world, running.0, &running.1);
        assert!(world.has_started(at, &pod));
        running = (at, pod[0].clone());
    }
}

#[test]
fn share_gathers_for_a_large_pod_and_neither_queued_nor_direct_pods_nibble_it() {
    let mut world = World::founded(4, &[4, 0]);
    let running = [1; 4].map(|count| world.create(0, count).unwrap());
    let (large, small) = (queue(&mut world, 1, 4), queue(&mut world, 0, 1));
    for pod in &running[..3] {
        end(&mut world, 0, pod);
        assert_eq!(world.create(0, 1), Err(Refusal::Behind));
    }
    world.settle();
    assert!(!world.has_started(0, &small));
    end(&mut world, 0, &running[3]);
    assert!(world.has_started(1, &large) && !world.has_started(0, &small));
}

#[test]
fn a_pod_that_cannot_fit_blocks_no_one() {
    let mut world = World::founded(6, &[2, 2, 2]);
    world.set_policy(
        0,
        Policy {
            max: Some(gpus(2)),
            ..Policy::default()
        },
    );
    world.surround(2, Wire::Cut);
    world.settle();
    let over = [(1, 7), (0, 3), (1, 5)].map(|(at, count)| (at, queue(&mut world, at, count)));
    let fitting = [0, 1].map(|at| (at, queue(&mut world, at, 2)));
    assert!(fitting.iter().all(|(at, pod)| world.has_started(*at, pod)));

    world.heal_wires();
    fitting
        .iter()
        .for_each(|(at, pod)| end(&mut world, *at, &pod[0]));
    world.settle();
    assert_eq!(
        over.map(|(at, pod)| world.has_started(at, &pod)),
        [false, false, true]
    );
}

#[test]
fn a_site_that_falls_silent_stops_holding_others_back_and_serves_its_own_queue() {
    let mut world = World::founded(4, &[3, 1]);
    world.create(0, 1).unwrap();
    let (large, here, there) = (
        queue(&mut world, 1, 4),
        queue(&mut world, 0, 2),
        queue(&mut world, 1, 1),
    );
    assert!(!world.has_started(0, &here) && !world.has_started(1, &there));
    world.set_wires(0, 1, Wire::Silent);
    world.run(8 * SECOND);
    assert!(
        world.has_started(0, &here)
            && world.has_started(1, &there)
            && !world.has_started(1, &large)
    );
}

#[test]
fn two_groups_of_four_under_a_limit_of_six_go_one_after_the_other() {
    let mut world = World::founded(6, &[3, 3]);
    let groups = [0, 1].map(|at| world.enqueue(at, &[gpus(1); 4]));
    world.settle();
    assert_eq!([0, 1].map(|at| world.live_pods(at).len()), [4, 0]);
    groups[0].iter().for_each(|pod| end(&mut world, 0, pod));
    assert!(world.has_started(1, &groups[1]));
}

#[test]
fn a_long_queue_keeps_its_place_against_another_site_and_does_not_grow_the_ledger() {
    let mut world = World::founded(40, &[20, 20]);
    world.trace = None;
    let running = world.create(1, 40).unwrap();
    let size_with = |world: &mut World, pods: usize| {
        (0..pods).for_each(|_| _ = world.enqueue(0, &[gpus(1)]));
        world.run(SECOND);
        stored::encode(world[0].ledger.as_ref().unwrap(), "uid")
            .state
            .len()
    };
    let (short, long) = (size_with(&mut world, 20), size_with(&mut world, 300));
    assert!(
        long <= short + 8,
        "the ledger grew from {short} to {long} bytes"
    );
    queue(&mut world, 1, 1);
    world.delete_pod(1, &running);
    world.settle();
    assert_eq!([0, 1].map(|at| world.live_pods(at).len()), [40, 0]);
}

#[test]
fn a_replacement_in_a_running_group_goes_before_an_older_pod() {
    let mut world = World::founded(4, &[4]);
    let ring = world.enqueue(0, &[gpus(1); 4]);
    world.run(SECOND);
    let older = queue(&mut world, 0, 1);
    let group = world.clusters[0].pods[&ring[0]].group.clone();
    world.stop(0);
    world.delete_pod(0, &ring[0]);
    let replacement = world.enqueue_pod(0.into(), gpus(1), group);
    world.start(0);
    world.run(SECOND);
    assert!(world.has_started(0, &[replacement]) && !world.has_started(0, &older));
}

#[test]
fn a_full_team_keeps_nothing_from_the_rest_of_its_department() {
    let shape = Shape {
        sites: 2,
        replicas: 1,
        quotas: 2,
        settings: settings(),
    };
    let mut world = World::shaped(1, shape, true);
    world.apply_everywhere(4, 0);
    for spot in world.spots_of(1) {
        world.apply_quota(spot, 2, 0);
    }
    world.settle();
    let team = Place {
        at: 0,
        namespace: Namespace::Both,
    };
    let running = world.create(team, 2).unwrap();
    let of_team = world.enqueue(team, &[gpus(2)]);
    world.run(SECOND);
    let of_department = queue(&mut world, 1, 2);
    assert!(world.has_started(1, &of_department) && !world.has_started(0, &of_team));
    end(&mut world, 0, &running);
    assert!(world.has_started(0, &of_team));
}
