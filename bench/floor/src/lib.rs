//! Makes the host calls that the filter makes for a request, and computes nothing. Its cost is what
//! Envoy charges before any scanning, picking or recording.

#![cfg(target_arch = "wasm32")]
#![expect(missing_docs, reason = "the SDK generates the entry point")]

use std::hint::black_box;
use std::time::Instant;

use proxy_wasm::traits::{Context, HttpContext};
use proxy_wasm::types::Action;

/// A page of the filter's ring is half full on average.
const PAGE: [u8; 1_024] = [0; _];
const RESPONSE_HEADERS: [&str; 5] = [
    "x-warmroute-model",
    "x-warmroute-replica",
    "x-warmroute-freshness",
    "x-warmroute-telemetry-age-ms",
    "x-warmroute-reason",
];

proxy_wasm::main! {{
    proxy_wasm::set_http_context(|_, _| Box::new(Exchange::default()));
}}

#[derive(Default)]
struct Exchange {
    bytes_read: usize,
}

impl Exchange {
    fn share(&self) {
        black_box((Instant::now(), self.get_shared_data("page")));
        let _ = self.set_shared_data("page", Some(&PAGE), None);
    }
}

impl Context for Exchange {}

impl HttpContext for Exchange {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> Action {
        black_box(self.get_http_request_headers_bytes());
        if end { Action::Continue } else { Action::Pause }
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        if size > self.bytes_read {
            black_box(self.get_http_request_body(self.bytes_read, size - self.bytes_read));
            self.bytes_read = size;
        }
        if !end {
            return Action::Pause;
        }
        self.share();
        self.set_http_request_header("x-warmroute-pool", Some("pool_simulated"));
        // It names no replica, so Envoy's own balancer chooses.
        self.set_http_request_header("x-gateway-destination-endpoint", Some("none"));
        Action::Continue
    }

    fn on_http_response_headers(&mut self, _: usize, _: bool) -> Action {
        black_box(self.get_http_response_header_bytes(":status"));
        black_box((self.get_property(vec!["upstream", "address"]), Instant::now()));
        for name in RESPONSE_HEADERS {
            self.set_http_response_header(name, Some("least_load"));
        }
        Action::Continue
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        if size > 0 {
            black_box(self.get_http_response_body(0, size));
        }
        if end {
            self.share();
        }
        Action::Continue
    }
}
