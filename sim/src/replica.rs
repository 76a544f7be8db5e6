//! Live simulated replicas.
