//! An ext_proc client that follows agentgateway's sequence: both bodies full duplex, chunks sent
//! without waiting for answers, an empty chunk at the end, and no word of any failure.

use std::collections::HashMap;

use envoy_types::pb::envoy::config::core::v3::{HeaderMap, HeaderValue, Metadata};
use envoy_types::pb::envoy::extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode;
use envoy_types::pb::envoy::service::ext_proc::v3::body_mutation::Mutation;
use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_client::ExternalProcessorClient;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response;
use envoy_types::pb::envoy::service::ext_proc::v3::*;
use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{ListValue, Struct, Value};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};
use warmroute_core::headers::DESTINATION;

use crate::support::{Agent, soon};

pub(crate) type Headers = HashMap<String, String>;

pub(crate) struct Call {
    pub(crate) mode: BodySendMode,
    /// Where it differs from the request's.
    pub(crate) response_mode: Option<BodySendMode>,
    pub(crate) subset: Option<Vec<String>>,
    sent: Headers,
    outbound: mpsc::UnboundedSender<ProcessingRequest>,
    inbound: Streaming<ProcessingResponse>,
}

/// An answer given in place of a replica's.
#[derive(Debug)]
pub(crate) struct Immediate {
    pub(crate) status: i32,
    pub(crate) headers: Headers,
    pub(crate) body: serde_json::Value,
}

impl Call {
    pub(crate) async fn open(agent: &Agent) -> Result<Self, Status> {
        Self::open_as(agent, "warmroute-agent").await
    }

    /// Calls the picker under the host name of one of its Services.
    pub(crate) async fn open_as(agent: &Agent, host: &str) -> Result<Self, Status> {
        let (outbound, queued) = mpsc::unbounded_channel();
        let url = format!("http://{}", agent.running.addresses.picker.unwrap());
        let origin = format!("http://{host}:9002").parse().unwrap();
        let channel = Channel::from_shared(url).unwrap().origin(origin).connect().await.unwrap();
        let mut client = ExternalProcessorClient::new(channel);
        let inbound = client.process(UnboundedReceiverStream::new(queued)).await?.into_inner();
        let mode = BodySendMode::FullDuplexStreamed;
        Ok(Self {
            mode,
            response_mode: None,
            subset: None,
            sent: Headers::new(),
            outbound,
            inbound,
        })
    }

    pub(crate) fn head(&mut self, method: &str, path: &str, extra: &[(&str, &str)]) {
        let all = [&[(":method", method), (":path", path)], extra].concat();
        self.sent = all.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let subset = self.subset.as_ref().map(|subset| {
            let values = subset.iter().cloned().map(Kind::StringValue).map(value).collect();
            let key = "x-gateway-destination-endpoint-subset";
            metadata("envoy.lb.subset_hint", key, Kind::ListValue(ListValue { values }))
        });
        let modes = ProtocolConfiguration {
            request_body_mode: self.mode.into(),
            response_body_mode: self.response_mode.unwrap_or(self.mode).into(),
            ..Default::default()
        };
        let request = Some(Request::RequestHeaders(headers(&all, method == "GET")));
        let first = ProcessingRequest {
            request,
            protocol_config: Some(modes),
            metadata_context: subset,
            ..Default::default()
        };
        self.outbound.send(first).unwrap();
    }

    pub(crate) fn send(&self, request: Request) {
        self.outbound
            .send(ProcessingRequest { request: Some(request), ..Default::default() })
            .unwrap();
    }

    /// Sends a whole request, and returns its headers as the picker left them.
    pub(crate) async fn post(
        &mut self,
        extra: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Headers, Immediate> {
        self.head("POST", "/v1/chat/completions", extra);
        body.chunks(100_000).for_each(|piece| self.send(Request::RequestBody(chunk(piece, false))));
        self.send(Request::RequestBody(chunk(b"", true)));
        let routed = self.routed().await?;
        let (mut echoed, mut ended) = (Vec::new(), false);
        while !ended {
            let Response::RequestBody(answer) = self.next().await else { panic!("not the body") };
            let piece = streamed(answer);
            echoed.extend(piece.body);
            ended = piece.end_of_stream;
        }
        assert!(echoed == body, "the body came back changed");
        Ok(routed)
    }

    /// Reads the answer to the request's headers, which must be the first.
    pub(crate) async fn routed(&mut self) -> Result<Headers, Immediate> {
        let answer = self.message().await;
        let common = match answer.response.unwrap() {
            Response::RequestHeaders(headers) => headers.response.unwrap(),
            Response::ImmediateResponse(immediate) => {
                return Err(Immediate {
                    status: immediate.status.unwrap().code,
                    headers: mutate(Headers::new(), immediate.headers),
                    body: serde_json::from_slice(&immediate.body).unwrap(),
                });
            }
            other => panic!("expected the headers' answer, not {other:?}"),
        };
        assert!(common.clear_route_cache);
        let routed = mutate(self.sent.clone(), common.header_mutation);
        let expected = routed.get(DESTINATION).map(|destination| {
            let pick = metadata("envoy.lb", DESTINATION, Kind::StringValue(destination.clone()));
            let fields = pick.filter_metadata.into_iter();
            Struct {
                fields: fields
                    .map(|(name, inner)| (name, value(Kind::StructValue(inner))))
                    .collect(),
            }
        });
        assert_eq!(answer.dynamic_metadata, expected);
        Ok(routed)
    }

    /// Reports the response's headers, and returns those that the picker added.
    pub(crate) async fn respond(&mut self, served: &str) -> Headers {
        self.respond_from(Some(served)).await
    }

    /// Outside `inferenceRouting`, agentgateway does not say which replica served.
    pub(crate) async fn respond_from(&mut self, served: Option<&str>) -> Headers {
        let key = "x-gateway-destination-endpoint-served";
        let metadata_context =
            served.map(|served| metadata("envoy.lb", key, Kind::StringValue(served.into())));
        let request = Some(Request::ResponseHeaders(headers(&[(":status", "200")], false)));
        self.outbound
            .send(ProcessingRequest { request, metadata_context, ..Default::default() })
            .unwrap();
        let Response::ResponseHeaders(answer) = self.next().await else { panic!("not headers") };
        mutate(Headers::new(), answer.response.unwrap().header_mutation)
    }

    /// Sends one chunk of the response, which must come back before the next is sent.
    pub(crate) async fn stream(&mut self, piece: &[u8], end: bool) {
        self.send(Request::ResponseBody(chunk(piece, end)));
        let Response::ResponseBody(answer) = self.next().await else { panic!("not the body") };
        let echoed = streamed(answer);
        assert_eq!((&echoed.body[..], echoed.end_of_stream), (piece, end));
    }

    /// Stops sending. That is all that agentgateway does when a replica resets, when a reply breaks
    /// off, and when a client leaves before the response. The picker must then close, and add nothing.
    pub(crate) async fn hang_up(mut self) {
        drop(self.outbound);
        assert_eq!(soon("the picker's end", self.inbound.message()).await.unwrap(), None);
    }

    pub(crate) async fn next(&mut self) -> Response {
        self.message().await.response.unwrap()
    }

    async fn message(&mut self) -> ProcessingResponse {
        soon("the picker", self.inbound.message()).await.unwrap().unwrap()
    }
}

pub(crate) fn chunk(body: &[u8], end_of_stream: bool) -> HttpBody {
    HttpBody { body: body.into(), end_of_stream, ..Default::default() }
}

pub(crate) fn streamed(answer: BodyResponse) -> StreamedBodyResponse {
    match answer.response.and_then(|common| common.body_mutation?.mutation) {
        Some(Mutation::StreamedResponse(piece)) if piece.body.len() <= 62_000 => piece,
        _ => panic!("not a streamed chunk within the protocol's limit"),
    }
}

fn headers(pairs: &[(&str, &str)], end_of_stream: bool) -> HttpHeaders {
    let header = |(key, value): &(&str, &str)| HeaderValue {
        key: (*key).into(),
        raw_value: (*value).into(),
        value: String::new(),
    };
    let headers = Some(HeaderMap { headers: pairs.iter().map(header).collect() });
    HttpHeaders { headers, end_of_stream, ..Default::default() }
}

fn mutate(mut headers: Headers, mutation: Option<HeaderMutation>) -> Headers {
    let mutation = mutation.unwrap_or_default();
    headers.retain(|name, _| !mutation.remove_headers.contains(name));
    let set = mutation.set_headers.into_iter().map(|option| option.header.unwrap());
    headers.extend(set.map(|header| (header.key, String::from_utf8(header.raw_value).unwrap())));
    headers
}

fn value(kind: Kind) -> Value {
    Value { kind: Some(kind) }
}

fn metadata(namespace: &str, key: &str, kind: Kind) -> Metadata {
    let fields = Struct { fields: [(key.to_owned(), value(kind))].into() };
    Metadata { filter_metadata: [(namespace.to_owned(), fields)].into(), ..Default::default() }
}
