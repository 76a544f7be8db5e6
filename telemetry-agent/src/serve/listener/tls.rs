//! The listeners' certificates, reloaded when their files change.

use std::path::Path;
use std::sync::{Arc, Mutex};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;
use warmroute_config::AgentSecurity;
use warmroute_config::watch::Contents;
use warmroute_problems::Reporter;

use crate::error::Error;
use crate::lock;

/// The TLS settings in use.
pub(crate) struct Certificates {
    loaded: Mutex<Loaded>,
    reporter: Reporter,
}

struct Loaded {
    files: Contents,
    server: Option<Arc<ServerConfig>>,
}

impl Certificates {
    pub(crate) fn load(security: &AgentSecurity, reporter: Reporter) -> Result<Self, Error> {
        let loaded = Loaded { files: read_files(security), server: server_config(security)? };
        Ok(Self { loaded: Mutex::new(loaded), reporter })
    }

    /// The acceptor for a new connection; `None` for plain text. While a renewal is half done,
    /// the previous certificate serves.
    pub(super) fn acceptor(&self, security: &AgentSecurity) -> Option<TlsAcceptor> {
        let files = read_files(security);
        let mut loaded = lock(&self.loaded);
        if loaded.files != files {
            match server_config(security) {
                Ok(server) => {
                    *loaded = Loaded { files, server };
                    self.reporter.clear();
                    tracing::info!("TLS settings reloaded");
                }
                Err(error) => self.reporter.set([format!("the last TLS settings stay: {error}")]),
            }
        }
        loaded.server.clone().map(TlsAcceptor::from)
    }
}

fn read_files(security: &AgentSecurity) -> Contents {
    let identity = security.tls.iter().flat_map(|tls| [&tls.cert_file, &tls.key_file]);
    Contents::read(identity.chain(&security.client_ca_file))
}

/// Reads the files that `security` names; `None` if it has no TLS.
pub(crate) fn server_config(security: &AgentSecurity) -> Result<Option<Arc<ServerConfig>>, Error> {
    let Some(identity) = &security.tls else { return Ok(None) };
    let (cert_file, key_file) = (&identity.cert_file, &identity.key_file);
    let clients = match &security.client_ca_file {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(ca_file) => {
            let mut roots = RootCertStore::empty();
            for certificate in certificates(ca_file)? {
                roots.add(certificate).map_err(|error| unusable(ca_file, error))?;
            }
            // Health checks have no certificate, so its absence is judged for each request.
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
                .allow_unauthenticated()
                .build()
                .map_err(|error| unusable(ca_file, error))?
        }
    };
    let chain = certificates(cert_file)?;
    let key = PrivateKeyDer::from_pem_slice(&read_pem(key_file)?)
        .map_err(|_| unusable(key_file, "it holds no unencrypted PEM private key"))?;
    let server = serving(chain, key, clients).map_err(|error| {
        unusable(key_file, format!("it does not go with {}: {error}", cert_file.display()))
    })?;
    Ok(Some(server))
}

/// A new certificate that nobody vouches for, for callers that verify none.
pub(super) fn self_signed() -> Result<TlsAcceptor, Error> {
    let made = rcgen::generate_simple_self_signed(["warmroute".to_owned()])
        .map_err(|error| Error::SelfSigned(error.into()))?;
    let (chain, key) = (vec![made.cert.into()], made.signing_key.into());
    let server = serving(chain, key, WebPkiClientVerifier::no_client_auth());
    server.map(TlsAcceptor::from).map_err(|error| Error::SelfSigned(error.into()))
}

fn serving(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    clients: Arc<dyn ClientCertVerifier>,
) -> Result<Arc<ServerConfig>, rustls::Error> {
    let mut server = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, key)?;
    server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(server))
}

#[expect(deprecated, reason = "ring builds without CMake or a C++ toolchain")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(&read_pem(path)?).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if chain.is_empty() => Err(unusable(path, "it holds no PEM certificate")),
        chain => chain.map_err(|error| unusable(path, error)),
    }
}

pub(crate) fn read_pem(path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path).map_err(|error| unusable(path, error))
}

fn unusable(path: &Path, why: impl ToString) -> Error {
    Error::Pem { path: path.to_owned(), why: why.to_string() }
}
