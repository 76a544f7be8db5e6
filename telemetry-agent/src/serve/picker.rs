//! The Endpoint Picker protocol, for gateways that cannot load the filter. The gateway opens one
//! ext_proc stream for each request, and the agent's own router makes the pick.

mod call;
mod held;
mod mailboxes;
mod replies;
mod request;
mod scope;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::OriginalUri;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio_stream::wrappers::WatchStream;
use tonic::server::NamedService;
use tonic::{Request, Response, Status, Streaming};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use warmroute_core::Millis;
use warmroute_core::router::Router;

use self::call::Call;
use self::mailboxes::Mailboxes;
use self::scope::Scope;
use crate::discovery::groups::Groups;
use crate::ext_proc::external_processor_server::{ExternalProcessor, ExternalProcessorServer};
use crate::ext_proc::{ProcessingRequest, ProcessingResponse};
use crate::state::State;

/// A buffering gateway sends a whole body in one message.
const MAX_MESSAGE_BYTES: usize = held::MAX_BODY_BYTES + (1 << 20);
const QUEUE_TICK: Duration = Duration::from_millis(5);

/// The ext_proc and health services.
pub(crate) fn routes(
    state: Arc<State>,
    groups: watch::Receiver<Groups>,
    fallbacks: usize,
) -> axum::Router {
    let picker = Picker {
        state,
        groups,
        fallbacks,
        mailboxes: Arc::default(),
        queue_timer: Arc::default(),
        name: "picker".into(),
    };
    let processor = ExternalProcessorServer::new(picker.clone());
    tonic::service::Routes::new(processor.max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(HealthServer::new(picker))
        .into_axum_router()
}

#[derive(Clone)]
struct Picker {
    state: Arc<State>,
    groups: watch::Receiver<Groups>,
    fallbacks: usize,
    mailboxes: Arc<Mailboxes>,
    /// Held by the task that runs while requests wait.
    queue_timer: Arc<Mutex<()>>,
    /// What its decisions have in place of a gateway's name.
    name: Arc<str>,
}

impl Picker {
    /// Gives the router an event, and sends on each request that can then stop waiting.
    fn act<T>(&self, event: impl FnOnce(&mut Router, Millis) -> T) -> T {
        self.state.act(|router, now| {
            let result = event(router, now);
            router.set_draining(!self.state.is_ready());
            while let Some(dispatch) = router.dispatch(now) {
                self.mailboxes.post(dispatch);
            }
            if router.waiting() > 0
                && let Ok(runtime) = Handle::try_current()
                && let Ok(only_one) = self.queue_timer.clone().try_lock_owned()
            {
                runtime.spawn(self.clone().watch_queue(only_one));
            }
            result
        })
    }

    /// Room also comes from the clock, from the agent's scrapes and from other gateways.
    async fn watch_queue(self, only_one: OwnedMutexGuard<()>) {
        let mut only_one = Some(only_one);
        while only_one.is_some() {
            tokio::time::sleep(QUEUE_TICK).await;
            // It is given up under the router's lock, so that the next request to wait finds it free.
            self.act(|router, _| {
                if router.waiting() == 0 {
                    only_one = None;
                }
            });
        }
    }
}

#[tonic::async_trait]
impl ExternalProcessor for Picker {
    type ProcessStream = BoxStream<'static, Result<ProcessingResponse, Status>>;

    async fn process(
        &self,
        request: Request<Streaming<ProcessingRequest>>,
    ) -> Result<Response<Self::ProcessStream>, Status> {
        self.state.wait_until_ready().await?;
        let uri = request.extensions().get().map(|OriginalUri(uri)| uri);
        let scope = Scope::of(uri, &self.groups)?;
        self.state.hub.note_picker_used();
        let start = (Call::new(self.clone(), scope), request.into_inner());
        let replies = futures::stream::unfold(start, |(mut call, mut inbound)| async {
            let reply = call.next_reply(&mut inbound).await?;
            Some((reply, (call, inbound)))
        });
        Ok(Response::new(replies.boxed()))
    }
}

#[tonic::async_trait]
impl Health for Picker {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let needs_ready = needs_ready(&request.get_ref().service)?;
        Ok(Response::new(health(!needs_ready || self.state.is_ready())))
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let needs_ready = needs_ready(&request.get_ref().service)?;
        let readiness = WatchStream::new(self.state.watch_ready());
        Ok(Response::new(readiness.map(move |ready| Ok(health(!needs_ready || ready))).boxed()))
    }
}

fn needs_ready(service: &str) -> Result<bool, Status> {
    match service {
        "liveness" => Ok(false),
        "" | "readiness" | ExternalProcessorServer::<Picker>::NAME => Ok(true),
        _ => Err(Status::not_found("the services are `liveness` and `readiness`")),
    }
}

fn health(serving: bool) -> HealthCheckResponse {
    let status = if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
    HealthCheckResponse { status: status.into() }
}
