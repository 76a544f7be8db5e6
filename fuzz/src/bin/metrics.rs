//! The Prometheus parser: it never panics, and gives a sample for every name that it lists.
#![no_main]

// By path, since the rest of its crate would add an HTTP client and TLS to the instrumented build.
#[path = "../../../telemetry-agent/engines/src/prometheus.rs"]
#[expect(dead_code, reason = "the adapters use the rest")]
mod prometheus;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(metrics) = prometheus::Metrics::parse(text) else { return };
    for name in metrics.names().take(16) {
        assert!(metrics.samples(name).next().is_some(), "{name}");
        assert!(metrics.sum(name).is_none_or(|sum| sum.is_finite() && sum >= 0.0));
        for sample in metrics.samples(name) {
            assert!(sample.label("engine").is_none_or(|value| value.len() < text.len()));
        }
    }
});
