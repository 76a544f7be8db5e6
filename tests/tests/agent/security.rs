//! The filter's stream to an agent that serves TLS and asks for credentials.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use warmroute_tests::harness::*;

/// The `warmroute.agent` settings for TLS, client certificates and a token.
fn security(folder: &Folder) -> Value {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    let issuer = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let issue = |name: &str| {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        json!({
            "cert_file": folder.write(&format!("{name}.pem"), params.signed_by(&key, &issuer).unwrap().pem()),
            "key_file": folder.write(&format!("{name}.key"), key.serialize_pem()),
        })
    };
    let ca_file = folder.write("ca.pem", issuer.pem());
    let mut client_tls = issue("gateway");
    client_tls["ca_file"] = ca_file.as_str().into();
    json!({"token": "sesame", "tls": issue("agent"), "client_ca_file": ca_file, "client_tls": client_tls})
}

#[tokio::test]
async fn a_filter_reaches_a_protected_agent_only_with_its_certificate_and_token() {
    let (fleet, folder) = (replicas::<2>(), Folder::default());
    let mut settings = config(&fleet);
    settings["warmroute"]["agent"] = security(&folder);
    let agent = Agent::start(&settings, &[]).await;
    assert!(agent.admin.url().starts_with("https://"));

    let mut wrong = settings.clone();
    wrong["warmroute"]["agent"]["token"] = "guess".into();
    let stranger = Gateway::bare(wrong, &agent, &[]).await;
    stranger.process.until_logged("refused this gateway's token").await;
    assert_eq!(stranger.ok(chat("hello")).await.reason(), "missing_telemetry");

    let only_settings =
        folder.write("gateway.yaml", json!({"warmroute": settings["warmroute"]}).to_string());
    let member = Gateway::join(&[&agent], &["--config", &only_settings]).await;
    until("the filter has telemetry", async || {
        member.send(chat("hello")).await.freshness() == "fresh"
    })
    .await;
    assert_eq!(times_connected(&agent), 1);
    assert!(!(agent.process.log() + &member.process.log()).contains("sesame"));
}

fn times_connected(agent: &Agent) -> usize {
    let log = agent.process.log();
    log.matches("gateway connected").count() - log.matches("gateway disconnected").count()
}
