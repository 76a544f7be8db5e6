//! The live load driver, straight at simulated replicas.

use std::sync::Arc;

use warmroute_sim::drive::{Drive, Outcome, spawn_fleet};
use warmroute_sim::replica::{Kind, Replica, Spec};
use warmroute_sim::workload::{Form, Pattern, Workload};

async fn drive(workload: &Workload, fleet: &[Replica], form: Form) -> Outcome {
    let replicas: Vec<_> = fleet.iter().map(Replica::addr).collect();
    let drive = Drive { gateways: vec![replicas[1]], replicas, form, rate: 1e3, speedup: 1.0 };
    drive.run(Arc::new(workload.clone())).await.unwrap()
}

#[tokio::test]
async fn it_reports_the_hits_that_the_replica_counted_and_leaves_out_bypassing_requests() {
    let workload = Pattern::OutsideTraffic.generate(30, 2, 1);
    let outside = workload.requests.iter().filter(|request| request.bypass.is_some()).count();
    assert!(outside > 0);
    for form in [Form::Chat, Form::Completion] {
        let fleet = spawn_fleet(&workload, &Spec::quick(Kind::Vllm)).unwrap();
        let Outcome { summary, error } = drive(&workload, &fleet, form).await;
        assert_eq!((summary.served, error), (30 - outside, None));
        assert_eq!(fleet[0].counters().finished, outside as u64);
        let counters = fleet[1].counters();
        let counted = counters.cached_tokens as f64 / counters.prompt_tokens as f64;
        assert!(counted > 0.3 && (summary.cache_hit_rate - counted).abs() < 1e-9);
    }
}

#[tokio::test]
async fn a_refused_request_is_counted_with_its_cause() {
    let workload = Pattern::NoReuse.generate(3, 2, 1);
    let spec = Spec { model: "another".to_owned(), ..Spec::quick(Kind::Vllm) };
    let outcome = drive(&workload, &spawn_fleet(&workload, &spec).unwrap(), Form::Chat).await;
    assert_eq!((outcome.summary.served, outcome.summary.failed), (0, 3));
    assert!(outcome.error.unwrap().contains("404"));
}
