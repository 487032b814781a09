//! One simulated cluster: its etcd, its pods, and the API server's handling of a create.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpupact::protocol::*;

use super::{BORROW_TIMEOUT, CREATE_DEADLINE, MS, Time, World, note};

pub struct Cluster {
    pub member: Member,
    /// False once it is destroyed, pods and all.
    pub exists: bool,
    pub config: Config,
    pub config_version: u64,
    pub ledger: Option<Arc<Ledger>>,
    /// The ledger was restored from a backup, under another object UID.
    pub is_copy: bool,
    /// The ledger's `resourceVersion`.
    pub version: u64,
    /// What `GpuUsage` holds.
    pub usage: News,
    pub pods: BTreeMap<PodName, Pod>,
    /// Pods behind the gate, oldest first.
    pub gated: Vec<Party>,
    /// The process in each replica's place, if one runs.
    pub slots: Vec<Option<usize>>,
    /// How far the wall clock of the next process to start is off.
    pub skew_millis: i64,
}

/// One attempt to create a pod.
pub struct Create {
    pub cluster: usize,
    pub name: PodName,
    pub uid: PodUid,
    pub gpus: Gpus,
    pub began: Time,
    pub fate: Fate,
    /// The verdict, and when it came.
    pub answer: Option<(Verdict, Time)>,
    /// Whether the API server has met its `fate`.
    pub is_over: bool,
}

/// What the API server does after an allow.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    /// Stores the pod after this long, bound to a node or not.
    Lands { after: Time, bound: bool },
    /// Stores the removal of its gate after this long, if it is still there.
    Ungates { after: Time },
    /// Another admission step refuses it.
    Fails,
    /// Another of our quotas refuses it.
    Withdrawn,
}

impl Cluster {
    pub fn row(&self) -> Option<&Row> {
        self.ledger
            .as_ref()
            .filter(|_| !self.is_copy)
            .map(|ledger| &ledger.row)
    }

    /// What its pods truly hold.
    pub fn held(&self, now: Second) -> Gpus {
        self.live_pods(now).map(|(_, pod)| pod.gpus).sum()
    }

    pub fn live_pods(&self, now: Second) -> impl Iterator<Item = (&PodName, &Pod)> {
        self.pods
            .iter()
            .filter(move |(_, pod)| !pod.life.is_over(now))
    }
}

impl World {
    pub fn add_cluster(&mut self, site: SiteName, config: Config, replicas: usize) -> usize {
        let at = self.clusters.len();
        let cluster = format!("{:02x}{at}", self.between(0, 255)).as_str().into();
        self.clusters.push(Cluster {
            member: Member { site, cluster },
            exists: true,
            config,
            config_version: 0,
            ledger: None,
            is_copy: false,
            version: 0,
            usage: News::default(),
            pods: BTreeMap::new(),
            gated: Vec::new(),
            slots: vec![None; replicas],
            skew_millis: 0,
        });
        self.oracle.add_cluster();
        self.witness_spec(at);
        note!(self, "{} is built", self.clusters[at].member);
        self.start(at);
        at
    }

    pub fn existing(&self) -> Vec<usize> {
        (0..self.clusters.len())
            .filter(|at| self.clusters[*at].exists)
            .collect()
    }

    /// Begins a create, and returns its place in `creates`.
    pub fn request(&mut self, at: usize, name: Option<&str>, gpus: Gpus, fate: Fate) -> usize {
        let uid = PodUid::from(format!("p{}", self.creates.len()).as_str());
        self.admit(
            at,
            Entrant {
                name: name.unwrap_or(uid.as_str()).into(),
                uid,
                gpus,
            },
            fate,
        )
    }

    pub fn admit(&mut self, at: usize, pod: Entrant, fate: Fate) -> usize {
        let (number, Entrant { uid, name, gpus }) = (self.creates.len(), pod.clone());
        note!(
            self,
            "{} is asked for {uid} ({name}): {gpus} GPUs, {fate:?}",
            self.clusters[at].member
        );
        let (began, answer) = (self.now, None);
        self.creates.push(Create {
            cluster: at,
            name,
            uid,
            gpus,
            began,
            fate,
            answer,
            is_over: false,
        });
        let replicas = self.running_at(at);
        let Some(id) = self.pick(&replicas) else {
            return number;
        };
        let ticket = Ticket(number as u64);
        self.with_replica(id, move |world| {
            let now = world.clock(id);
            let deadline = now.mono + Duration::from_micros(BORROW_TIMEOUT);
            let gated = matches!(fate, Fate::Ungates { .. });
            world.handle(
                id,
                Event::Admit(Request {
                    ticket,
                    pod,
                    gated,
                    rank: Rank::by_age(now.unix_millis),
                    deadline,
                }),
            );
            world.later(id, BORROW_TIMEOUT + 1000 * MS, move |world| {
                if world.creates[number].answer.is_none() {
                    world.handle(id, Event::Withdraw(ticket));
                }
            });
        });
        number
    }

    pub(super) fn answered(&mut self, id: usize, ticket: Ticket, verdict: Verdict) {
        let number = ticket.0 as usize;
        note!(self, "{} answers p{number}: {verdict:?}", self.label(id));
        let create = &mut self.creates[number];
        assert!(
            create.answer.replace((verdict, self.now)).is_none(),
            "p{number} was answered twice"
        );
        match create.fate {
            _ if verdict.is_err() => {}
            Fate::Fails => {}
            Fate::Withdrawn => self.later(id, MS, move |world| {
                world.handle(id, Event::Withdraw(ticket))
            }),
            Fate::Ungates { after } => self.after(after, move |world| {
                world.creates[number].is_over = true;
                let Create {
                    cluster,
                    ref name,
                    ref uid,
                    gpus,
                    began,
                    ..
                } = world.creates[number];
                let (name, uid) = (name.clone(), uid.clone());
                if world.now <= began + CREATE_DEADLINE && world.dequeue(cluster, &uid) {
                    world.land(cluster, name, uid, gpus, true);
                }
            }),
            Fate::Lands { after, bound } => self.after(after, move |world| {
                world.creates[number].is_over = true;
                let create = &world.creates[number];
                if world.now <= create.began + CREATE_DEADLINE {
                    world.land(
                        create.cluster,
                        create.name.clone(),
                        create.uid.clone(),
                        create.gpus,
                        bound,
                    );
                }
            }),
        }
    }

    /// Stores a pod, unless its name is taken.
    pub fn land(&mut self, at: usize, name: PodName, uid: PodUid, gpus: Gpus, bound: bool) {
        if self.clusters[at].exists && !self.clusters[at].pods.contains_key(&name) {
            let pod = Pod::live(uid, gpus, bound.then(|| self.second()));
            self.clusters[at].pods.insert(name.clone(), pod);
            self.change_pod(at, &name, |_| {});
        }
    }

    pub fn change_pod(&mut self, at: usize, name: &PodName, change: impl FnOnce(&mut Pod)) {
        let Some(pod) = self.clusters[at].pods.get_mut(name) else {
            return;
        };
        change(pod);
        let pod = pod.clone();
        note!(self, "{} has {pod:?}", self.clusters[at].member);
        self.show_watchers(at, Event::Pod(pod));
        self.check_cap();
    }

    pub fn finish_pod(&mut self, at: usize, name: &PodName) {
        let now = self.second();
        self.change_pod(at, name, |pod| pod.life = Life::Finished(Some(now)));
    }

    pub fn delete_pod(&mut self, at: usize, name: &PodName) {
        if let Some(pod) = self.clusters[at].pods.remove(name) {
            note!(self, "{} deletes {}", self.clusters[at].member, pod.uid);
            self.show_watchers(at, Event::PodDeleted(pod.uid));
        }
    }

    pub fn live_pods(&self, at: usize) -> Vec<PodName> {
        self.clusters[at]
            .live_pods(self.second())
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Replaces the stored ledger, and tells those who watch it.
    pub(super) fn store(&mut self, at: usize, ledger: Option<Arc<Ledger>>, is_copy: bool) {
        let cluster = &mut self.clusters[at];
        (cluster.ledger, cluster.is_copy) = (ledger, is_copy);
        cluster.version += 1;
        let (version, original) = (cluster.version, cluster.ledger.clone().filter(|_| !is_copy));
        for id in self.running_at(at) {
            let (delay, ledger) = (self.api_delay(), original.clone());
            self.later(id, delay, move |world| {
                world.ledger_changed(id, version, ledger)
            });
        }
    }
}
