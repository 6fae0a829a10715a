//! TLS 1.3 at its fastest with forward secrecy: ring, X25519, a P-256 certificate, AES-128-GCM.

use crate::setup::Setup;
use anyhow::Result;
use rustls::client::{
    ClientSessionStore, Resumption, Tls12ClientSessionValue, Tls13ClientSessionValue,
};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::ServerSessionMemoryCache;
use rustls::{ClientConfig, NamedGroup, RootCertStore, ServerConfig};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

pub const SERVER_NAME: &str = "bench.test";
const SESSIONS: usize = 4096;

#[allow(deprecated, reason = "ring has no post-quantum groups, and those would slow the peer")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![ring::kx_group::X25519],
        ..ring::default_provider()
    })
}

pub fn server(&Setup { ref folder, resumes, .. }: &Setup) -> Result<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            vec![CertificateDer::from_pem_file(folder.join("cert.pem"))?],
            PrivateKeyDer::from_pem_file(folder.join("key.pem"))?,
        )?;
    config.send_tls13_tickets = resumes.into();
    config.session_storage = ServerSessionMemoryCache::new(SESSIONS);
    Ok(config)
}

pub fn client(&Setup { ref folder, resumes, .. }: &Setup) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(folder.join("cert.pem"))?)?;
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.enable_early_data = resumes;
    config.resumption =
        if resumes { Resumption::store(Arc::<Tickets>::default()) } else { Resumption::disabled() };
    Ok(config)
}

/// rustls's own store keeps 8 tickets for a server, too few for 32 connections at once.
#[derive(Debug, Default)]
struct Tickets(Mutex<VecDeque<Tls13ClientSessionValue>>);

impl ClientSessionStore for Tickets {
    fn insert_tls13_ticket(&self, _: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        self.0.lock().expect("no thread panics").push_back(ticket);
    }

    fn take_tls13_ticket(&self, _: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        self.0.lock().expect("no thread panics").pop_front()
    }

    // There is only one group, and no TLS 1.2.

    fn set_kx_hint(&self, _: ServerName<'static>, _: NamedGroup) {}

    fn kx_hint(&self, _: &ServerName<'_>) -> Option<NamedGroup> {
        None
    }

    fn set_tls12_session(&self, _: ServerName<'static>, _: Tls12ClientSessionValue) {}

    fn tls12_session(&self, _: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        None
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {}
}
