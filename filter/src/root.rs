//! The root context: configuration, the timer, and the duties of the VM that holds the lease.

use std::cell::RefCell;
use std::rc::Rc;

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::ContextType;
use warmroute_core::Millis;

use crate::config::Config;
use crate::exchange::Exchange;
use crate::host::{self, BufferType, LogLevel};
use crate::link::Link;
use crate::shared::checkpoint;
use crate::shared::lease::Lease;
use crate::worker::Worker;

const TICK: Millis = 100;
/// Other gateways learn of our picks on the lease holder's tick, and herd until they do.
const TICK_WITH_PEERS: Millis = 5;

/// A worker, shared by a root context and its requests.
#[derive(Clone, Default)]
pub(crate) struct Handle(Option<Rc<RefCell<Worker>>>);

impl Handle {
    /// Does nothing if the plugin is unconfigured, or if a host re-enters the module.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut Worker) -> T) -> Option<T> {
        Some(act(&mut *self.0.as_ref()?.try_borrow_mut().ok()?))
    }
}

/// What only the lease holder does.
struct Duties {
    link: Link,
    checkpoints: checkpoint::Writer,
}

#[derive(Default)]
pub(crate) struct Root {
    worker: Handle,
    lease: Option<Lease>,
    duties: Option<Duties>,
    tick_period: Millis,
}

impl Root {
    fn with_link(&mut self, act: impl FnOnce(&mut Link, &mut Worker)) {
        let Some(Duties { link, .. }) = &mut self.duties else { return };
        self.worker.with(|worker| {
            let was_connected = link.is_connected();
            act(link, worker);
            if link.is_connected() != was_connected {
                worker.stats.agent_connected.set(link.is_connected().into());
            }
        });
        self.set_tick_period();
    }

    fn set_tick_period(&mut self) {
        let has_peers = self.duties.as_ref().is_some_and(|duties| duties.link.has_peers());
        let period = if has_peers { TICK_WITH_PEERS } else { TICK };
        if period != self.tick_period && host::set_tick_period(period) {
            self.tick_period = period;
        }
    }

    fn resign(&mut self) {
        if let Some(duties) = self.duties.take() {
            self.worker.with(|worker| duties.link.close(worker));
        }
    }
}

impl RootContext for Root {
    fn on_configure(&mut self, size: usize) -> bool {
        let json = if size == 0 {
            Some(Vec::new())
        } else {
            host::buffer(BufferType::PluginConfiguration, 0, size)
        };
        let config = json.ok_or("the host did not supply it".to_owned());
        let config =
            match config.and_then(|json| Config::parse(&json).map_err(|error| error.to_string())) {
                Ok(config) => config,
                Err(cause) => {
                    host::log(
                        LogLevel::Error,
                        &format!("warmroute: bad plugin configuration: {cause}"),
                    );
                    return false;
                }
            };
        // Two VMs with one seed would cancel each other's charges.
        let Ok(seed) = getrandom::u64() else {
            host::log(LogLevel::Error, "warmroute: the host supplies no randomness");
            return false;
        };
        let now = host::now();
        self.resign();
        self.lease = Some(Lease::new(seed, config.tag, now));
        self.worker = Handle(Some(Rc::new(RefCell::new(Worker::new(config, seed, now)))));
        self.set_tick_period();
        true
    }

    fn on_tick(&mut self) {
        let now = host::now();
        let due = self.worker.with(|worker| worker.tick(now)).unwrap_or(false);
        if self.lease.as_mut().is_some_and(|lease| lease.hold(now)) {
            let duties = (self.duties).get_or_insert_with(|| Duties {
                link: Link::default(),
                checkpoints: checkpoint::Writer::new(),
            });
            self.worker.with(|worker| {
                duties.link.tick(worker, due, now);
                if due {
                    duties.checkpoints.step(&worker.router);
                    worker.stats.agent_connected.set(duties.link.is_connected().into());
                    worker.stats.in_flight.set(worker.router.in_flight() as u64);
                    worker.stats.index_keys.set(worker.router.index_len() as u64);
                }
            });
        } else {
            self.resign();
        }
        if due {
            self.worker.with(Worker::flush);
        }
        self.set_tick_period();
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }

    fn create_http_context(&self, _: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Exchange::new(self.worker.clone())))
    }
}

impl Context for Root {
    fn on_grpc_stream_message(&mut self, token: u32, size: usize) {
        let bytes = if size == 0 {
            Some(Vec::new())
        } else {
            host::buffer(BufferType::GrpcReceiveBuffer, 0, size)
        };
        if let Some(bytes) = bytes {
            self.with_link(|link, worker| link.receive(worker, token, &bytes, host::now()));
        }
    }

    fn on_grpc_stream_close(&mut self, token: u32, status: u32) {
        self.with_link(|link, worker| link.closed(worker, token, status, host::now()));
    }

    fn on_done(&mut self) -> bool {
        self.resign();
        self.worker.with(Worker::flush);
        if let Some(lease) = &mut self.lease.take() {
            lease.release();
        }
        true
    }
}
