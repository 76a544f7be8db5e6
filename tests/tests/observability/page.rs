//! The live page in headless Chromium, driven over WebDriver.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value, json};
use warmroute_sim::replica::{Kind, Spec};
use warmroute_tests::harness::*;

use crate::assert_contains;

const MARKED_MODEL: &str = "<img src=x onerror=\"window.injected=1\"><b id=injected>m</b>";
const MARKED_ID: &str = "<script>window.injected=1</script><i id=injected>r</i>";

struct Browser {
    session: String,
    client: reqwest::Client,
    _driver: Process,
    _profile: Folder,
}

impl Browser {
    async fn open(url: &str) -> Self {
        let driver = Process::spawn(Command::new("chromedriver").arg("--port=0"));
        let port: u16 = until_some("chromedriver listens", async || {
            driver.stdout().split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        })
        .await;
        let profile = Folder::default();
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
            --disable-background-networking --disable-component-update --no-proxy-server \
            --disable-dev-shm-usage --window-size=1360,1200";
        let mut args: Vec<String> = flags.split(' ').map(String::from).collect();
        args.push(format!("--user-data-dir={}", profile.path("chromium")));
        args.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        // Chromium's sandbox refuses to run as root.
        if std::fs::metadata(profile.path("")).unwrap().uid() == 0 {
            args.push("--no-sandbox".into());
        }
        let session = format!("http://127.0.0.1:{port}/session");
        let client = http_client().build().unwrap();
        let mut browser = Self { session, client, _driver: driver, _profile: profile };
        let wanted =
            json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "ALL"}});
        let started = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session += &format!("/{}", started["sessionId"].as_str().expect("a session"));
        browser.call("/url", json!({"url": url})).await;
        browser
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        let reply = self.client.post(format!("{}{path}", self.session)).json(&body).send().await;
        reply.unwrap().json::<Value>().await.unwrap()["value"].take()
    }

    async fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    async fn until_shown(&self, selector: &str, part: &str) -> String {
        let expression = format!("document.querySelector('{selector}')?.textContent");
        until_some(&format!("{selector} shows {part}"), async || {
            self.eval(&expression).await.as_str().filter(|t| t.contains(part)).map(String::from)
        })
        .await
    }

    /// Clicks or types, trying again if the page replaced the element meanwhile.
    async fn act(&self, selector: &str, action: &str, body: Value) {
        until(&format!("{selector} takes a {action}"), async || {
            let found =
                self.call("/element", json!({"using": "css selector", "value": selector})).await;
            let id = found["element-6066-11e4-a52e-4f735466cecf"].as_str().unwrap_or("none");
            self.call(&format!("/element/{id}/{action}"), body.clone()).await.is_null()
        })
        .await;
    }

    async fn close(self) {
        self.client.delete(&self.session).send().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs Chromium: make test-page"]
async fn the_page_follows_the_fleet_and_shows_markup_as_text() {
    let pool =
        [(); 2].map(|()| replica(Spec { model: MARKED_MODEL.into(), ..Spec::quick(Kind::Vllm) }));
    let mut gateway = Gateway::up(config(&pool)).await;
    let browser = Browser::open(gateway.admin().url()).await;
    browser.until_shown("#verdict", "routing").await;
    let ask = |id| chat(&text(1, 4_000)).with("model", MARKED_MODEL).header("x-request-id", id);
    gateway.ok_each([ask("plain"), ask(MARKED_ID)]).await;

    assert_contains(
        &browser.until_shown("#pools", MARKED_MODEL).await,
        &[&pool[0].addr().to_string()],
    );
    browser.until_shown("#decisions", "plain").await;
    browser.act("#search", "value", json!({"text": "<script>"})).await;
    until("only one decision matches", async || {
        browser
            .eval("[...document.querySelectorAll('.decision')].map(r => r.cells[1].textContent)")
            .await
            == json!([MARKED_ID])
    })
    .await;
    browser.act(".decision td", "click", json!({})).await;
    let detail = browser.until_shown(".detail", MARKED_ID).await;
    assert_contains(&detail, &[MARKED_MODEL, "predicted to hold", "picked", "prefill"]);
    let drawn =
        "[...document.querySelectorAll('#charts path')].filter(p => p.getAttribute('d')).length";
    until_eq("the lines drawn", json!(6), async || browser.eval(drawn).await).await;

    pool[1].kill();
    browser.until_shown("#pools", "connection refused").await;
    browser.until_shown("#verdict", "1 replica needs attention").await;
    browser.until_shown(".detail", MARKED_ID).await;
    assert_eq!(browser.eval("typeof window.injected").await, "undefined");
    // A script error, a blocked resource or a failed request would all be logged.
    assert_eq!(browser.call("/se/log", json!({"type": "browser"})).await, json!([]));
    assert_contains(
        gateway.admin().get("/").await.header("content-security-policy"),
        &["default-src 'none'"],
    );

    gateway.process.kill();
    browser.until_shown("#verdict", "agent unreachable").await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: make test-page"]
async fn the_page_works_behind_a_token() {
    let replicas = replicas::<1>();
    let mut settings = config(&replicas);
    settings["warmroute"]["agent"]["token"] = "a-long-enough-secret".into();
    let folder = Folder::default();
    let (file, any) = (folder.write("config.yaml", settings.to_string()), "127.0.0.1:0");
    let flags = ["agent", "--config", &file, "--listen", any, "--admin", any];
    let agent = Process::start(warmroute_command().args(flags)).await;
    assert_eq!(Admin::new(agent.url("admin").unwrap()).get("/").await.status, 401);
    let browser =
        Browser::open(&format!("http://any:a-long-enough-secret@{}/", agent.addr("admin"))).await;
    browser.until_shown("#pools", &replicas[0].addr().to_string()).await;
    browser.close().await;
}
