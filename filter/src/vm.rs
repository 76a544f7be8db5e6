//! One VM: hands each of the host's callbacks to the plugin that it is for.

use std::rc::Rc;

use crate::config::Config;
use crate::host::{Buffer, ContextId, Flow, Host, Level};
use crate::request::Requests;
use crate::root::Root;
use crate::worker::Worker;

pub(crate) struct Vm {
    host: Rc<dyn Host>,
    /// A swap of the configuration alone adds one, and the old one lasts as long as its requests.
    roots: Vec<Root>,
}

impl Vm {
    pub(crate) fn new(host: Rc<dyn Host>) -> Self {
        Self { host, roots: Vec::new() }
    }

    fn root(&mut self, id: ContextId) -> Option<&mut Root> {
        self.roots.iter_mut().find(|root| root.id == id)
    }

    fn with_request<T: Default>(
        &mut self,
        id: ContextId,
        act: impl FnOnce(&mut Requests, &mut Worker) -> T,
    ) -> T {
        let root = self.roots.iter_mut().find(|root| root.requests.has(id));
        root.map(|root| act(&mut root.requests, &mut root.worker)).unwrap_or_default()
    }

    /// A plugin's own context has no root, and waits for its configuration.
    pub(crate) fn create_context(&mut self, id: ContextId, root: ContextId) {
        if let Some(root) = self.root(root) {
            root.requests.create(id);
        }
    }

    pub(crate) fn configure(&mut self, id: ContextId, size: usize) -> bool {
        match self.new_root(id, size) {
            Ok(mut root) => {
                if let Some(at) = self.roots.iter().position(|known| known.id == id) {
                    root.requests = self.roots.remove(at).retire();
                }
                self.roots.push(root);
                true
            }
            Err(cause) => {
                self.host.log(Level::Error, &format!("warmroute: {cause}"));
                false
            }
        }
    }

    fn new_root(&self, id: ContextId, size: usize) -> Result<Root, String> {
        let json = self.host.whole_buffer(Buffer::PluginConfig, size);
        let json = json.ok_or("bad plugin configuration: the host did not supply it")?;
        let config =
            Config::parse(&json).map_err(|error| format!("bad plugin configuration: {error}"))?;
        // Two VMs with one seed would cancel each other's charges.
        let seed = self.host.random().ok_or("the host supplies no randomness")?;
        Ok(Root::new(id, Worker::new(Rc::clone(&self.host), config, seed)))
    }

    pub(crate) fn tick(&mut self, root: ContextId) {
        if let Some(root) = self.root(root) {
            root.tick();
        }
    }

    pub(crate) fn agent_spoke(&mut self, root: ContextId, stream: u32, size: usize) {
        let message = self.host.whole_buffer(Buffer::GrpcMessage, size);
        if let Some((root, message)) = self.root(root).zip(message) {
            root.with_link(|link, worker, now| link.receive(worker, stream, &message, now));
        }
    }

    pub(crate) fn agent_hung_up(&mut self, root: ContextId, stream: u32, status: u32) {
        if let Some(root) = self.root(root) {
            root.with_link(|link, worker, now| link.closed(worker, stream, status, now));
        }
    }

    pub(crate) fn request_headers(&mut self, id: ContextId, end: bool) -> Flow {
        self.with_request(id, |requests, worker| requests.request_headers(id, end, worker))
    }

    pub(crate) fn request_body(&mut self, id: ContextId, size: usize, end: bool) -> Flow {
        self.with_request(id, |requests, worker| requests.request_body(id, size, end, worker))
    }

    pub(crate) fn response_headers(&mut self, id: ContextId, end: bool) -> Flow {
        self.with_request(id, |requests, worker| requests.response_headers(id, end, worker));
        Flow::Continue
    }

    pub(crate) fn response_body(&mut self, id: ContextId, size: usize, end: bool) -> Flow {
        self.with_request(id, |requests, worker| requests.response_body(id, size, end, worker));
        Flow::Continue
    }

    pub(crate) fn done(&mut self, id: ContextId) {
        match self.roots.iter().position(|root| root.id == id) {
            Some(at) => drop(self.roots.remove(at).retire()),
            None => self.with_request(id, |requests, worker| requests.done(id, worker)),
        }
    }
}
