//! Throwaway certificates.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// In PEM.
#[derive(Clone)]
pub struct Credentials {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        Self::ending(name, 4000)
    }

    /// A CA that ends as `year` begins.
    pub fn ending(name: &str, year: i32) -> Self {
        let end = rcgen::date_time_ymd(year, 1, 1);
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_after = end;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, new_key()).expect("a CA"))
    }

    /// For client and server use under `name`, which is a DNS name or an IP address.
    pub fn issue(&self, name: &str) -> Credentials {
        let mut params = CertificateParams::new([name.to_owned()]).expect("a valid name");
        params.distinguished_name.push(DnType::CommonName, name);
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        let key = new_key();
        let certificate = params
            .signed_by(&key, &self.0)
            .expect("a certificate")
            .pem();
        Credentials {
            ca: self.0.pem(),
            certificate,
            key: key.serialize_pem(),
        }
    }
}

impl Credentials {
    /// Writes `ca.crt`, `tls.crt` and `tls.key`.
    pub fn write_to(&self, dir: &std::path::Path) {
        std::fs::create_dir_all(dir).expect("a directory for certificates");
        for (file, pem) in [
            ("ca.crt", &self.ca),
            ("tls.crt", &self.certificate),
            ("tls.key", &self.key),
        ] {
            std::fs::write(dir.join(file), pem).expect("a certificate file");
        }
    }
}

/// P-256 is much quicker than rcgen's default.
pub(crate) fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("a key")
}
