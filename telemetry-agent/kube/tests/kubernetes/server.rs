//! A kube-apiserver and its etcd, both on loopback only.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Weak};

use reqwest::{Certificate, Method};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use warmroute_kube::Cluster;
use warmroute_tests::harness::{Folder, Process, http_client, until};

use crate::objects;

pub(crate) struct Server {
    api: Option<Process>,
    etcd: Process,
    etcd_url: String,
    port: u16,
    admin_token: String,
    pub(crate) folder: Folder,
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A tool that sees nothing of this machine's environment, such as a kubeconfig or a proxy.
pub(crate) fn tool(name: &str, home: &Folder) -> Command {
    let tools = std::env::var_os("KUBE_TOOLS").expect("run these tests with `make test-kube`");
    let mut command = Command::new(Path::new(&tools).join(name));
    command.env_clear().env("HOME", home.path("")).current_dir(home.path(""));
    command
}

/// The local addresses that a process listens on, as the kernel prints them.
fn listening(process: &Process) -> Vec<String> {
    let proc = format!("/proc/{}", process.pid());
    let links = fs::read_dir(format!("{proc}/fd")).unwrap().flatten();
    let open: Vec<_> = links.filter_map(|fd| fs::read_link(fd.path()).ok()).collect();
    let read = |table| fs::read_to_string(format!("{proc}/net/{table}")).unwrap_or_default();
    let tables = read("tcp") + &read("tcp6");
    let rows = tables.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == "0A" && open.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| row[1].to_owned())
        .collect()
}

impl Server {
    /// The server that overlapping tests share, each in a namespace of its own.
    pub(crate) async fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<Server>> = Mutex::const_new(Weak::new());
        let mut running = RUNNING.lock().await;
        if let Some(server) = running.upgrade() {
            return server;
        }
        let server = Arc::new(Self::start().await);
        server.create(objects::pool_definition()).await;
        let pools = "/apis/inference.networking.k8s.io/v1/inferencepools";
        until("pools are served", async || server.call(Method::GET, pools, None).await.0 == 200)
            .await;
        *running = Arc::downgrade(&server);
        server
    }

    pub(crate) async fn start() -> Self {
        let folder = Folder::default();
        let serving = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        folder.write("tls.crt", serving.cert.pem());
        folder.write("tls.key", serving.signing_key.serialize_pem());
        let accounts = rcgen::KeyPair::generate().unwrap();
        folder.write("accounts.key", accounts.serialize_pem());
        folder.write("accounts.pub", accounts.public_key_pem());
        let admin_token = format!("{:032x}", fastrand::u128(..));
        folder.write("tokens.csv", format!("{admin_token},admin,admin,system:masters\n"));

        let [etcd_url, peer_url] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let etcd = Process::spawn(tool("etcd", &folder).args([
            "--unsafe-no-fsync",
            &format!("--listen-client-urls={etcd_url}"),
            &format!("--advertise-client-urls={etcd_url}"),
            &format!("--listen-peer-urls={peer_url}"),
            &format!("--initial-advertise-peer-urls={peer_url}"),
            &format!("--initial-cluster=default={peer_url}"),
        ]));
        let mut server = Self { api: None, etcd, etcd_url, port: free_port(), admin_token, folder };
        server.start_api().await;
        server
    }

    pub(crate) async fn start_api(&mut self) {
        let mut api = Process::spawn(tool("kube-apiserver", &self.folder).args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            // The reconciler would publish the advertised address, and refuses a loopback one.
            "--endpoint-reconciler-type=none",
            &format!("--secure-port={}", self.port),
            &format!("--etcd-servers={}", self.etcd_url),
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            &format!("--service-account-issuer={}", self.url()),
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=198.51.100.0/24",
            // No controller makes each namespace's default account.
            "--disable-admission-plugins=ServiceAccount",
        ]));
        // It starts in two steps, and each may take long on a busy machine.
        for path in ["/livez/ping", "/readyz"] {
            until(&format!("the API server answers {path}"), async || {
                api.assert_running();
                self.call(Method::GET, path, None).await.0 == 200
            })
            .await;
        }
        for addresses in [&api, &self.etcd].map(listening) {
            let loopback = |address: &String| address.starts_with("0100007F:");
            assert!(!addresses.is_empty() && addresses.iter().all(loopback), "{addresses:?}");
        }
        self.api = Some(api);
    }

    pub(crate) fn kill_api(&mut self) {
        self.api = None;
    }

    fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// The status and body of a call as the administrator; status 0 if there is no answer.
    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> (u16, Value) {
        // A client for each call, since the tests that share a server do not share a runtime.
        let root = Certificate::from_pem(&fs::read(self.folder.path("tls.crt")).unwrap()).unwrap();
        let client = http_client().tls_certs_only([root]).build().unwrap();
        let kind = if method == Method::PATCH { "merge-patch+json" } else { "json" };
        let request = (client.request(method, self.url() + path))
            .bearer_auth(&self.admin_token)
            .header("content-type", format!("application/{kind}"))
            .body(body.map(Value::to_string).unwrap_or_default());
        match request.send().await {
            Ok(reply) => (reply.status().as_u16(), reply.json().await.unwrap_or_default()),
            Err(_) => (0, Value::Null),
        }
    }

    /// A call that must succeed.
    pub(crate) async fn ok(&self, method: Method, path: &str, body: Option<&Value>) -> Value {
        let (status, reply) = self.call(method, path, body).await;
        assert!((200..300).contains(&status), "{path}: {status} {reply}");
        reply
    }

    pub(crate) async fn get(&self, path: &str) -> Value {
        self.ok(Method::GET, path, None).await
    }

    pub(crate) async fn patch(&self, path: &str, change: Value) {
        self.ok(Method::PATCH, path, Some(&change)).await;
    }

    pub(crate) async fn delete(&self, path: &str) {
        self.ok(Method::DELETE, path, None).await;
    }

    /// Creates an object, with its status if it has one, and gives its path.
    pub(crate) async fn create(&self, object: Value) -> String {
        let collection = objects::collection(&object);
        self.ok(Method::POST, &collection, Some(&object)).await;
        let path = format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap());
        if let Some(status) = object.get("status") {
            self.patch(&format!("{path}/status"), json!({ "status": status })).await;
        }
        path
    }

    /// Writes a kubeconfig that names only this server, and gives its path.
    pub(crate) fn kubeconfig(&self, namespace: &str, token: Option<&str>) -> String {
        let authority = self.folder.path("tls.crt");
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url(), "certificate-authority": authority}}],
            "users": [{"name": "test", "user": {"token": token.unwrap_or(&self.admin_token)}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        });
        let path = self.folder.path(&format!("kubeconfig-{}", fastrand::u64(..)));
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    /// Makes a namespace, and an administrator's client whose own namespace it is.
    pub(crate) async fn namespace(&self, name: &str) -> Cluster {
        self.create(objects::namespace(name)).await;
        Cluster::from_kubeconfig(self.kubeconfig(name, None).as_ref()).await.unwrap()
    }
}
