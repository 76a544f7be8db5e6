//! A filter module, and the checks that keep a broken one away from a serving Envoy.

use std::sync::Arc;

use wasmparser::{Parser, Payload};

use crate::Error;
use crate::render::sha256_hex;

const ABI_MARKER: &str = "proxy_abi_version_0_2_1";

/// The bytes of a proxy-wasm module.
#[derive(Clone)]
pub struct Module {
    bytes: Arc<[u8]>,
    sha256: String,
}

impl Module {
    /// Accepts a whole module that declares the proxy-wasm ABI. Only Envoy can tell whether its
    /// code runs.
    pub fn new(bytes: &[u8]) -> Result<Self, Error> {
        if !bytes.starts_with(b"\0asm") {
            return Err(Error::Module("it is not WebAssembly".to_owned()));
        }
        match exports_abi_marker(bytes) {
            Ok(true) => Ok(Self { bytes: bytes.into(), sha256: sha256_hex(bytes) }),
            Ok(false) => Err(Error::Module(format!("it does not export {ABI_MARKER}"))),
            Err(error) => Err(Error::Module(format!("it is cut short or corrupt ({error})"))),
        }
    }

    /// Its SHA-256, in hex.
    pub fn sha256(&self) -> &str {
        &self.sha256
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl PartialEq for Module {
    fn eq(&self, other: &Self) -> bool {
        self.sha256 == other.sha256
    }
}

fn exports_abi_marker(bytes: &[u8]) -> wasmparser::Result<bool> {
    let mut found = false;
    for payload in Parser::new(0).parse_all(bytes) {
        if let Payload::ExportSection(exports) = payload? {
            for export in exports {
                found |= export?.name == ABI_MARKER;
            }
        }
    }
    Ok(found)
}
