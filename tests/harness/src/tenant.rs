//! A team's service account, with rights in one namespace.
//!
//! An administrator is in `system:masters`, which passes every check of rights and takes no seat in the API
//! server's priority and fairness. Tests that create pods as one cannot see what a tenant meets.

use serde_json::json;

use crate::{Api, wait_until};

/// The account's name, in every namespace.
const TENANT: &str = "tenant";

/// What the role `edit` is made of. Only a controller manager would put it together.
const ROLES: [&str; 2] = ["system:aggregate-to-view", "system:aggregate-to-edit"];

/// Makes the account unless it is there, and returns a token once its rights are in effect.
pub(crate) async fn enrol(admin: &Api, namespace: &str) -> String {
    let ensure = async |collection: &str, object| {
        if let Err(refusal) = admin.post(collection, &object).await {
            assert_eq!(
                refusal.reason, "AlreadyExists",
                "cannot make a tenant in {namespace}: {}",
                refusal.message
            );
        }
    };
    let accounts = format!("/api/v1/namespaces/{namespace}/serviceaccounts");
    ensure(&accounts, json!({"metadata": {"name": TENANT}})).await;
    for role in ROLES {
        let binding = json!({
            "metadata": {"name": role},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": TENANT, "namespace": namespace}],
        });
        ensure(
            &format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/rolebindings"),
            binding,
        )
        .await;
    }

    let question = json!({"spec": {
        "user": format!("system:serviceaccount:{namespace}:{TENANT}"),
        "resourceAttributes": {"namespace": namespace, "verb": "create", "resource": "pods"},
    }});
    wait_until("the tenant's right to create pods", true, async || {
        let answer = admin
            .post(
                "/apis/authorization.k8s.io/v1/subjectaccessreviews",
                &question,
            )
            .await;
        answer.is_ok_and(|answer| answer["status"]["allowed"] == true)
    })
    .await;

    admin.token_of(namespace, TENANT).await
}
