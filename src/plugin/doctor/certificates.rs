//! The site's peer certificate, and the CA bundle beside it.

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};

use super::Doctor;
use super::install::Install;
use crate::api::GpuSite;
use crate::cluster::call;
use crate::pki;
use crate::plugin::output::date;
use crate::plugin::site::{SECRET, certificates};

const NEAR_ITS_END: i64 = 30 * 86_400;

impl Doctor<'_> {
    pub(super) async fn check_certificates(&mut self, install: &Install, sites: &[GpuSite]) {
        const CHECK: &str = "peer certificate";
        let (name, namespace) = (install.site.as_deref().unwrap_or("NAME"), self.namespace);
        let found =
            call(Api::<Secret>::namespaced(self.client.clone(), namespace).get_opt(SECRET)).await;
        let secret = match self.learn(CHECK, found) {
            Some(Some(secret)) => secret,
            Some(None) if install.has_peers => {
                return self.fail(
                    CHECK,
                    format!("there is no Secret {SECRET}"),
                    format!("kubectl gpupact site add {name}"),
                );
            }
            _ => return,
        };
        let rotate = format!("kubectl gpupact site rotate {name}");
        let replace = format!(
            "kubectl -n {namespace} delete secret {SECRET}, then kubectl gpupact site add {name}"
        );
        let (Some(chain), Some(bundle)) = (
            certificates(&secret, "tls.crt"),
            certificates(&secret, "ca.crt"),
        ) else {
            return self.fail(
                CHECK,
                "the Secret needs certificates in PEM, in tls.crt and ca.crt",
                replace,
            );
        };
        let revoked = |site: &GpuSite| {
            site.name_any() == name
                && pki::is_revoked(
                    &pki::fingerprint(&chain[0]),
                    &site.spec.revoked_certificates,
                )
        };
        let soon = jiff::Timestamp::now().as_second() + NEAR_ITS_END;
        let (end, ca_end) = (
            pki::first_expiry(&chain).unwrap_or_default(),
            pki::first_expiry(&bundle).unwrap_or_default(),
        );
        if install.site.is_some() && !pki::has_name(&chain[0], name) {
            self.fail(
                CHECK,
                format!("it is for the wrong name: this site is {name}"),
                replace,
            );
        } else if sites.iter().any(revoked) {
            self.fail(CHECK, "it is revoked", rotate);
        } else if end < soon {
            self.fail(CHECK, format!("it ends on {}", date(end)), rotate);
        } else if let Err(error) = pki::verify(&chain, &bundle) {
            self.fail(
                CHECK,
                format!("the CA bundle beside it is wrong, and does not vouch for it: {error}"),
                rotate,
            );
        } else {
            self.pass(CHECK, format!("valid until {}", date(end)));
        }
        if ca_end < soon {
            self.fail(
                "peer CA",
                format!("it ends on {}", date(ca_end)),
                "kubectl gpupact ca rollover start, and go on as it says",
            );
        }
    }
}
