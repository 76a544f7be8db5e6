//! Who holds the Lease.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio_util::sync::CancellationToken;
use warmroute_kube::Election;
use warmroute_tests::harness::{until, until_some};

use crate::server::Server;

#[tokio::test]
#[ignore = "run by `make test-kube`"]
async fn candidates_that_start_together_lead_one_at_a_time() {
    let server = Server::shared().await;
    let cluster = server.namespace("race").await;
    let stops = [(); 4].map(|()| CancellationToken::new());
    let mut left = Vec::from_iter(stops.map(|stop| (cluster.lead("agent", stop.clone()), stop)));
    let path = "/apis/coordination.k8s.io/v1/namespaces/race/leases/agent";
    for transitions in 0..left.len() {
        let leads = |(election, _): &(Election, _)| *election.leading.borrow();
        let leader = until_some("one leads", async || left.iter().position(leads)).await;
        let taken = server.get(path).await["spec"].clone();
        until("the leader renews", async || {
            assert_eq!(left.iter().filter(|candidate| leads(candidate)).count(), 1);
            server.get(path).await["spec"]["renewTime"] != taken["renewTime"]
        })
        .await;
        assert_eq!(taken["leaseTransitions"], transitions);

        let (election, stop) = left.remove(leader);
        stop.cancel();
        election.released.await.unwrap();
        assert!(!*election.leading.borrow());
        assert_ne!(server.get(path).await["spec"]["holderIdentity"], taken["holderIdentity"]);
    }
}

#[tokio::test]
#[ignore = "run by `make test-kube`"]
async fn a_silent_holder_gets_its_whole_term_whatever_its_clock_said() {
    let server = Server::shared().await;
    let cluster = server.namespace("skew").await;
    for (name, renewed) in [("behind", "2001"), ("ahead", "2201")] {
        let renewed = format!("{renewed}-01-01T00:00:00.000000Z");
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
            "metadata": {"namespace": "skew", "name": name},
            "spec": {"holderIdentity": "gone", "leaseDurationSeconds": 3, "renewTime": renewed},
        });
        server.create(lease).await;
        let started = Instant::now();
        let election = cluster.lead(name, CancellationToken::new());
        until("it takes over", async || *election.leading.borrow()).await;
        assert!(started.elapsed() >= Duration::from_secs(3));
    }
}
