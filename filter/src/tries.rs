//! The module's second role: in a cluster's upstream chain, where Envoy makes a context for each try
//! of a request. It translates between the host's callbacks and the core's [`Try`].

use hashbrown::HashMap;
use warmroute_core::exchange::{RetryPlan, Try, Verdict};
use warmroute_core::{Millis, headers};

use crate::host::{Buffer, ContextId, Flow, HeaderMap, Host, UPSTREAM_ADDRESS};

/// Where a request's [`RetryPlan`] is kept, since every filter of the request can reach it there.
pub(crate) const PLAN: &str = "warmroute_retry_plan";

/// The tries that have had no verdict. Each is `None` until its request's headers arrive.
#[derive(Default)]
pub(crate) struct Tries(HashMap<ContextId, Option<Box<Try>>>);

/// What came of a callback.
#[derive(Default)]
pub(crate) struct Step {
    pub(crate) flow: Flow,
    /// Set when the try has failed, for its exchange to hear of.
    pub(crate) failed: Option<RetryPlan>,
}

fn replica(host: &dyn Host) -> String {
    host.text_property(UPSTREAM_ADDRESS).unwrap_or_default()
}

impl Tries {
    pub(crate) fn create(&mut self, id: ContextId) {
        self.0.insert(id, None);
    }

    pub(crate) fn has(&self, id: ContextId) -> bool {
        self.0.contains_key(&id)
    }

    fn get(&mut self, id: ContextId) -> Option<&mut Try> {
        self.0.get_mut(&id)?.as_deref_mut()
    }

    pub(crate) fn request_headers(&mut self, id: ContextId, host: &dyn Host) -> Flow {
        self.0.remove(&id);
        let Some(plan) = host.property(PLAN).and_then(|bytes| RetryPlan::decode(&bytes)) else {
            return Flow::Continue;
        };
        match Try::begin(plan, host.now()) {
            Ok(attempt) => drop(self.0.insert(id, Some(Box::new(attempt)))),
            Err(answer) => {
                if host.answer(answer) {
                    return Flow::Pause;
                }
            }
        }
        Flow::Continue
    }

    pub(crate) fn response_headers(&mut self, id: ContextId, end: bool, host: &dyn Host) -> Step {
        let Some(attempt) = self.get(id) else { return Step::default() };
        let verdict = attempt.responded(host.status().unwrap_or(0), end, || replica(host));
        self.carry_out(id, verdict, host)
    }

    /// While a response is held, `size` counts all of its body so far.
    pub(crate) fn response_body(
        &mut self,
        id: ContextId,
        size: usize,
        end: bool,
        host: &dyn Host,
    ) -> Step {
        let Some(attempt) = self.get(id) else { return Step::default() };
        let unread = attempt.bytes_read()..size;
        let verdict =
            match host.read_buffer(Buffer::ResponseBody, unread, |it| attempt.read_body(it)) {
                0 => attempt.body_arrived(end, || replica(host)),
                _ => Verdict::Release,
            };
        self.carry_out(id, verdict, host)
    }

    /// Ends the holds that have lasted too long or whose replica has stalled, and returns the plans
    /// of the tries that thereby failed.
    pub(crate) fn tick(
        &mut self,
        is_stalled: impl Fn(&RetryPlan) -> bool,
        host: &dyn Host,
        now: Millis,
    ) -> Vec<RetryPlan> {
        let mut verdicts = Vec::new();
        for (&id, attempt) in self.0.iter_mut().filter_map(|(id, it)| Some((id, it.as_mut()?))) {
            let replica = || if host.enter(id) { replica(host) } else { String::new() };
            match attempt.tick(is_stalled(attempt.plan()), now, replica) {
                Verdict::Hold => {}
                verdict => verdicts.push((id, verdict)),
            }
        }
        let mut failed = Vec::new();
        for (id, verdict) in verdicts {
            if host.enter(id) {
                failed.extend(self.carry_out(id, verdict, host).failed);
                host.resume(HeaderMap::Response);
            }
        }
        failed
    }

    pub(crate) fn done(&mut self, id: ContextId, host: &dyn Host) -> Option<RetryPlan> {
        let mut attempt = self.0.remove(&id)??;
        let was_connected = host.text_property("upstream\0local_address").is_some();
        attempt.broke(replica(host), was_connected, host.now());
        host.set_property(PLAN, &attempt.plan().encode());
        Some(attempt.plan().clone())
    }

    fn carry_out(&mut self, id: ContextId, verdict: Verdict, host: &dyn Host) -> Step {
        if verdict == Verdict::Hold {
            return Step { flow: Flow::Pause, failed: None };
        }
        let attempt = self.0.remove(&id).flatten();
        let (Verdict::Retry, Some(attempt)) = (verdict, attempt) else { return Step::default() };
        host.set_property(PLAN, &attempt.plan().encode());
        host.set_header(HeaderMap::Response, headers::RETRY, "1");
        // Envoy may decline, and the client must not then get an empty 200.
        host.set_header(HeaderMap::Response, ":status", &attempt.failure_status().to_string());
        if attempt.bytes_read() > 0 {
            host.remove_header(HeaderMap::Response, "content-length");
            // Envoy 1.36 would send the held body to the client, ahead of the retry's headers.
            host.set_buffer(Buffer::ResponseBody, 0..attempt.bytes_read(), b"");
        }
        Step { flow: Flow::Continue, failed: Some(attempt.plan().clone()) }
    }
}
