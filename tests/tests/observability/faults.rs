//! A replica that lets requests down is named everywhere, with the fix, until it serves again.

use serde_json::{Value, json};
use warmroute_sim::replica::{Faults, Worker};
use warmroute_tests::harness::*;

use crate::{assert_contains, explain_text, status_text};

/// Breaks one of two replicas, and checks what each place says of it.
async fn is_named(inject: fn(&mut Faults), outcome: &str, status: Option<u16>, advice: [&str; 2]) {
    let [well, broken] = replicas();
    let mut settings = config([&well, &broken]);
    if outcome == "stalled" {
        settings["warmroute"]["first_token_timeout"] = "3s".into();
    }
    let gateway = Gateway::up(settings).await;
    let (admin, name) = (gateway.admin(), broken.addr().to_string());
    let mut sent = 0;
    let mut ask = async || {
        sent += 1;
        let id = format!("request-{sent}");
        gateway.ok(chat(&text(sent, 2_000)).streamed().header("x-request-id", &id)).await;
        admin.decision(&id).await
    };
    broken.inject(inject);
    let retried = until_some("a request is retried", async || {
        Some(ask().await).filter(|record| record["attempts"].as_array().unwrap().len() == 2)
    })
    .await;
    let explained = explain_text(admin, retried["request_id"].as_str().unwrap());
    let attempts =
        [format!("Attempt 1: {name}, {outcome}"), format!("Attempt 2: {}, served", well.addr())];
    assert_contains(&explained, &[&attempts[0], &attempts[1], advice[1]]);

    let fault = until_some("the fault is known", async || {
        ask().await;
        Some(admin.replica(broken.addr()).await["fault"].take()).filter(|fault| !fault.is_null())
    })
    .await;
    assert_eq!(fault["outcome"], outcome);
    assert_eq!(fault["status"].as_u64().filter(|status| *status >= 400), status.map(u64::from));
    assert_contains(fault["fix"].as_str().unwrap(), &[advice[1]]);
    assert_eq!(admin.replica(well.addr()).await["fault"], Value::Null);

    let problem = format!("{name} (ref replica-{}) is {}", broken.addr().port(), advice[0]);
    gateway.process.until_logged(&problem).await;
    assert_contains(&status_text(admin), &[&problem, advice[1], "1 replica needs attention"]);
    assert_eq!(admin.status().await["verdict"]["replica"], name);
    let gauge = format!(r#"replica_fault{{replica="{name}",outcome="{outcome}"}}"#);
    assert_eq!(admin.metric(&gauge).await, Some(1.0));
    assert!(admin.metric(r#"retries_total{model="simulated"}"#).await >= Some(1.0));

    broken.inject(|faults| *faults = Faults::default());
    until("it serves again", async || ask().await["served"]["endpoint"] == name).await;
    admin.until_metric(&gauge, 0).await;
    until_eq("the problems", json!([]), async || admin.status().await["problems"].take()).await;
    assert_eq!(gateway.process.log().matches(&problem).count(), 1);
    admin.until_metric(r#"requests_total{model="simulated",outcome="served"}"#, sent as f64).await;
}

#[tokio::test]
async fn a_failing_replica() {
    let advice = ["failing (500)", "read the engine's log"];
    is_named(|faults| faults.fail_with = Some(500), "failed", Some(500), advice).await;
}

#[tokio::test]
async fn a_replica_that_refuses_the_key() {
    let advice = ["refusing (401)", "give its ref the key"];
    is_named(|faults| faults.fail_with = Some(401), "refused", Some(401), advice).await;
}

#[tokio::test]
async fn a_replica_that_refuses_the_name() {
    let advice = ["refusing (404)", "load the adapter"];
    is_named(|faults| faults.fail_with = Some(404), "refused", Some(404), advice).await;
}

#[tokio::test]
async fn a_stalled_replica() {
    let advice = ["stalled", "restart the engine"];
    is_named(|faults| faults.worker = Worker::Frozen, "stalled", None, advice).await;
}
