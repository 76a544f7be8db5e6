//! Takes a request's headers from the host.

use warmroute_core::head::{Head, Kind};
use warmroute_core::headers;
use warmroute_core::settings::Settings;

use crate::config::Config;
use crate::host::{self, Headers, MapType};

/// Reads the request's headers, and removes any that steer. Generated config has stripped those
/// already, but a recipe for another host may not have.
pub(crate) fn read(config: &Config, settings: &Settings) -> Kind {
    let Some(all) = Headers::get(MapType::HttpRequestHeaders) else {
        headers::STRIPPED
            .iter()
            .for_each(|name| host::remove_header(MapType::HttpRequestHeaders, name));
        return Kind::Inference(Head::default());
    };
    Kind::of(all.iter().inspect(|(name, _)| strip(name)), settings, |path| config.covers(path))
}

fn strip(name: &[u8]) {
    if let Some(steers) = headers::STRIPPED.into_iter().find(|steers| steers.as_bytes() == name) {
        host::remove_header(MapType::HttpRequestHeaders, steers);
    }
}
