//! The telemetry agent: scraping, the hub, admin, probe and picker.
