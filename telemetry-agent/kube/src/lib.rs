//! Kubernetes discovery and leader election.
