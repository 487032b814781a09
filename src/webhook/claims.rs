//! A ResourceClaim is admitted at its creation, on its worst case.

use std::time::Duration;

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::Api;
use kube::api::PostParams;

use super::Admitter;
use super::admit::Case;
use super::review::{self, Answer, Review};
use crate::clock;
use crate::cluster::call_within;
use crate::protocol::Gpus;
use crate::workload::{Claim, DeviceClaim, GpuPod, Nodes, ObjectName, Rates};

impl Admitter {
    pub(super) async fn admit_claim(&self, review: &Review<Claim>, allowed: Duration) -> Answer {
        if !review.is_create() {
            return Answer::ALLOW;
        }
        let began = clock::mono();
        let claim = review.object.read();
        let pod = self.pod_behind(&claim, review, allowed / 4).await;
        let cost = |rates: &Rates, nodes: &Nodes| {
            let paid = pod
                .as_ref()
                .map_or(Gpus::ZERO, |pod| rates.cost(pod, nodes));
            rates.claim_cost(&claim, paid, nodes)
        };
        let arrived = clock::now();
        self.admit(Case {
            review,
            arrived,
            allowed: allowed.saturating_sub(arrived.mono.since(began)),
            cost: &cost,
            flaw: None,
        })
        .await
    }

    /// The pod that has already paid, if a scheduler is making this claim for its extended resources.
    /// Anyone can write the annotation and the owner, so it also takes the right to bind that pod.
    async fn pod_behind(
        &self,
        claim: &DeviceClaim,
        review: &Review<Claim>,
        limit: Duration,
    ) -> Option<GpuPod> {
        if !claim.says_extended {
            return None;
        }
        let (name, uid) = claim.owner.as_ref()?;
        review::check("owner", name, 253).ok()?;
        let binding = ResourceAttributes {
            verb: Some("create".to_owned()),
            resource: Some("pods".to_owned()),
            subresource: Some("binding".to_owned()),
            namespace: Some(review.namespace.clone()),
            name: Some(name.clone()),
            ..ResourceAttributes::default()
        };
        let spec = SubjectAccessReviewSpec {
            user: Some(review.user_info.username.clone()),
            groups: Some(review.user_info.groups.clone()),
            resource_attributes: Some(binding),
            ..SubjectAccessReviewSpec::default()
        };
        let question = SubjectAccessReview {
            spec,
            ..SubjectAccessReview::default()
        };
        let params = PostParams::default();
        let reviews = Api::<SubjectAccessReview>::all(self.client.clone());
        let (access, pod) = tokio::join!(
            call_within(limit, reviews.create(&params, &question)),
            ObjectName::pod(&review.namespace, name).read(&self.client, limit)
        );
        if !access.ok()?.status?.allowed {
            return None;
        }
        let pod = pod.ok()??.gpu_pod();
        pod.filter(|pod| pod.uid == *uid && pod.awaits_claim())
    }
}
