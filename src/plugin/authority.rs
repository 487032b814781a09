//! The fleet's CA: a directory that the operator keeps.
//!
//! `ca.crt` is the bundle that sites trust, and `ca.key` signs. A rollover passes through
//! `next.key`, so that every site trusts a CA before any shows a certificate from it.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use rcgen::{KeyPair, PublicKeyData};
use rustls::pki_types::CertificateDer;
use serde_json::json;

use super::Failure;
use super::output::{Change, date};
use crate::pki::{DAY, Pair, first_expiry, parse_certificates, verify};

const END: &str = "-----END CERTIFICATE-----";

#[derive(Subcommand)]
pub(super) enum Command {
    /// Make the fleet's CA
    Init(Arguments),
    /// Replace the CA with no outage. After each step, run `site rotate` at every site
    Rollover {
        step: Step,
        #[command(flatten)]
        arguments: Arguments,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Step {
    /// Make a new CA, and trust it beside the old one
    Start,
    /// Sign with the new CA
    Switch,
    /// Stop trusting the old one
    Finish,
}

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    directory: Directory,
    /// How long a new CA lasts
    #[arg(long, default_value_t = 3650, value_parser = clap::value_parser!(u32).range(1..=36_500))]
    days: u32,
    #[command(flatten)]
    change: Change,
}

#[derive(Args)]
pub(super) struct Directory {
    /// Where the fleet's CA is kept
    #[arg(
        long,
        env = "GPUPACT_CA_DIR",
        value_name = "DIR",
        default_value = "gpupact-ca"
    )]
    ca_dir: PathBuf,
}

pub(super) struct Authority {
    pub bundle: String,
    dir: PathBuf,
    signer: Pair,
}

pub(super) fn run(command: Command) -> Result<(), Failure> {
    let (
        step,
        Arguments {
            directory,
            days,
            change,
        },
    ) = match command {
        Command::Init(arguments) => (None, arguments),
        Command::Rollover { step, arguments } => (Some(step), arguments),
    };
    let dir = &directory.ca_dir;
    let new_ca = || {
        Pair::new_ca(
            &format!("gpupact fleet CA {:08x}", rand::random::<u32>()),
            DAY * days,
        )
        .map_err(unusable)
    };
    let refuse = |reason: &str| Err(Failure::Refused(format!("{}: {reason}", dir.display())));
    let started = dir.join("next.key").exists();
    let then = |step: &str| {
        format!(
            "Run `kubectl gpupact site rotate NAME` at every site, and wait until each has loaded it{step}.\n"
        )
    };

    // Each file with its new contents, in an order that is safe to stop in.
    let (files, summary) = match step {
        None if dir.join("ca.key").exists() || dir.join("ca.crt").exists() => {
            return refuse(
                "it holds a CA already; to replace that, use `kubectl gpupact ca rollover start`",
            );
        }
        None => {
            let ca = new_ca()?;
            let summary = format!(
                "Made the fleet's CA in {}. Keep ca.key safe, and out of Git and of every cluster.\n",
                dir.display()
            );
            (
                vec![("ca.key", Some(ca.key)), ("ca.crt", Some(ca.certificate))],
                summary,
            )
        }
        Some(step) => {
            let current = directory.load()?;
            let rolling = current.bundle.matches(END).count() > 1;
            match step {
                Step::Start if rolling => {
                    return refuse("a rollover is under way; go on with `switch` or `finish`");
                }
                Step::Start => {
                    let next = new_ca()?;
                    let bundle = format!("{}\n{}", current.bundle.trim_end(), next.certificate);
                    (
                        vec![("next.key", Some(next.key)), ("ca.crt", Some(bundle))],
                        then(".\nThen run `kubectl gpupact ca rollover switch`"),
                    )
                }
                Step::Switch if !started || !rolling => {
                    return refuse("there is no new CA to switch to; run `start` first");
                }
                Step::Switch => {
                    let key = read(&dir.join("next.key"))?;
                    (
                        vec![("ca.key", Some(key)), ("next.key", None)],
                        then(".\nThen run `kubectl gpupact ca rollover finish`"),
                    )
                }
                Step::Finish if started || !rolling => {
                    return refuse("there is no old CA to drop; run `start` and `switch` first");
                }
                Step::Finish => (vec![("ca.crt", Some(current.signer.certificate))], then("")),
            }
        }
    };
    if !change.dry_run {
        files
            .iter()
            .try_for_each(|(name, contents)| replace(dir, name, contents.as_deref()))?;
    }
    // A key is never printed.
    let files: Vec<_> = files.iter().map(|(name, contents)| json!({"path": dir.join(name), "action": contents.as_ref().map_or("remove", |_| "write")})).collect();
    change.report(&[json!({"files": files})], &summary)
}

impl Directory {
    pub fn load(&self) -> Result<Authority, Failure> {
        let dir = &self.ca_dir;
        if !dir.join("ca.crt").exists() {
            return Err(Failure::CouldNotTell(format!(
                "there is no CA in {}: give --ca-dir, or run `kubectl gpupact ca init`",
                dir.display()
            )));
        }
        let (bundle, key) = (read(&dir.join("ca.crt"))?, read(&dir.join("ca.key"))?);
        let public_key = KeyPair::from_pem(&key).map_err(|_| {
            Failure::CouldNotTell(format!(
                "{}: ca.key is no PKCS#8 private key in PEM",
                dir.display()
            ))
        })?;
        let public_key = public_key.subject_public_key_info();
        let has_key = |pem: &&str| {
            let der = parse_certificates(pem.as_bytes()).unwrap_or_default();
            der.first()
                .and_then(|der| x509_parser::parse_x509_certificate(der).ok())
                .is_some_and(|(_, parsed)| parsed.public_key().raw == public_key)
        };
        let certificate = bundle
            .split_inclusive(END)
            .find(has_key)
            .map(|pem| format!("{}\n", pem.trim()));
        let certificate = certificate.ok_or_else(|| {
            Failure::CouldNotTell(format!(
                "{}: no certificate in ca.crt belongs to ca.key",
                dir.display()
            ))
        })?;
        Ok(Authority {
            bundle,
            dir: dir.clone(),
            signer: Pair { certificate, key },
        })
    }
}

impl Authority {
    /// Why a site that now has this chain and trusts these CAs would be cut off by a Secret from here, if it would.
    ///
    /// A rollover adds its CA at the end of the bundle, and drops the one before. So this directory is the fleet's,
    /// and no older than the site's Secret, if it has the site's last CA and signs with a trusted or a later one.
    pub fn conflict_with(
        &self,
        chain: &[CertificateDer<'static>],
        trusted: &[CertificateDer<'static>],
    ) -> Option<String> {
        let dir = self.dir.display();
        let bundle = parse_certificates(self.bundle.as_bytes()).unwrap_or_default();
        let signer = parse_certificates(self.signer.certificate.as_bytes()).unwrap_or_default();
        // A bundle that does not vouch for the site's own certificate is damaged, and ours mends it.
        if verify(chain, trusted).is_err() && verify(chain, &bundle).is_ok() {
            return None;
        }
        let Some(newest) = bundle.iter().position(|ca| Some(ca) == trusted.last()) else {
            return Some(format!("{dir} lacks the newest CA that this site trusts"));
        };
        let is_acceptable = signer
            .iter()
            .all(|ca| trusted.contains(ca) || bundle[newest..].contains(ca));
        (!is_acceptable).then(|| format!("{dir} signs with a CA that this site no longer trusts"))
    }

    /// A site's certificate. It does not outlast the CA.
    pub fn issue(&self, site: &str, life: Duration) -> Result<Pair, Failure> {
        let end = parse_certificates(self.signer.certificate.as_bytes())
            .and_then(|ca| first_expiry(&ca))
            .unwrap_or_default();
        let Ok(left) = u64::try_from(end - jiff::Timestamp::now().as_second()) else {
            return Err(Failure::Refused(format!(
                "the CA ended on {}: run `kubectl gpupact ca rollover start`, then `switch`",
                date(end)
            )));
        };
        self.signer
            .issue(
                site,
                vec![site.to_owned()],
                life.min(Duration::from_secs(left)),
            )
            .map_err(unusable)
    }
}

fn unusable(error: rcgen::Error) -> Failure {
    Failure::CouldNotTell(format!("cannot make a certificate: {error}"))
}

fn read(path: &Path) -> Result<String, Failure> {
    std::fs::read_to_string(path)
        .map_err(|error| Failure::CouldNotTell(format!("cannot read {}: {error}", path.display())))
}

/// Whole or not at all, and for its owner's eyes only. No contents remove the file.
fn replace(dir: &Path, name: &str, contents: Option<&str>) -> Result<(), Failure> {
    let path = dir.join(name);
    let write = || -> std::io::Result<()> {
        let Some(contents) = contents else {
            return std::fs::remove_file(&path);
        };
        std::fs::create_dir_all(dir)?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(contents.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(&path).map(drop).map_err(|error| error.error)
    };
    write()
        .map_err(|error| Failure::CouldNotTell(format!("cannot write {}: {error}", path.display())))
}
