//! Tests against a real kube-apiserver and etcd on loopback, run by `make test-kube`.
//!
//! There is no kubelet and there are no controllers, so the tests write pods' status and
//! EndpointSlices themselves. A slice cannot hold a loopback address: slices name documentation
//! addresses and are read only by the library, which dials none of them.

mod chart;
mod discovery;
mod election;
mod objects;
mod server;
