//! Reads warmroute and semantic-router config files.
