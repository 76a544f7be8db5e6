//! Simulated replicas, workloads and the virtual-time fleet.
