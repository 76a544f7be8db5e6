//! Reads a probe's body, within its limit.

use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use futures::StreamExt;

use super::rejection::{Code, Rejection};

const MAX_BYTES: usize = 2 << 20;
const MAX_DISCARDED_BYTES: usize = 64 << 20;

pub(super) struct ProbeBody {
    /// `None` once it has ended.
    chunks: Option<BodyDataStream>,
}

impl ProbeBody {
    pub(super) fn new(body: Body) -> Self {
        Self { chunks: Some(body.into_data_stream()) }
    }

    pub(super) async fn read(&mut self) -> Result<Vec<u8>, Rejection> {
        let too_large = || Code::RequestTooLarge.because("the body is over 2 MiB");
        let mut body = Vec::new();
        let Some(chunks) = &mut self.chunks else { return Ok(body) };
        if axum::body::HttpBody::size_hint(chunks).lower() > MAX_BYTES as u64 {
            return Err(too_large());
        }
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|_| Code::InvalidRequest.because("the body was cut short"))?;
            if body.len() + chunk.len() > MAX_BYTES {
                return Err(too_large());
            }
            body.extend_from_slice(&chunk);
        }
        self.chunks = None;
        Ok(body)
    }

    /// Lets a refused upload run out. Closing on unread bytes resets the connection, and a client
    /// that is still writing would then never see why it was refused.
    pub(super) fn discard(self, patience: Duration) {
        let Some(mut chunks) = self.chunks else { return };
        tokio::spawn(tokio::time::timeout(patience, async move {
            let mut discarded = 0;
            while discarded < MAX_DISCARDED_BYTES
                && let Some(Ok(chunk)) = chunks.next().await
            {
                discarded += chunk.len();
            }
        }));
    }
}
