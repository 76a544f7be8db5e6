//! Calls into the host. The SDK's wrappers panic on a status that they do not expect and on text
//! that is not UTF-8, so these take their place: a failed call yields nothing and the filter goes on.

#![expect(unsafe_code, reason = "the ABI passes raw pointers")]

use std::ptr::null_mut;

pub(crate) use proxy_wasm::types::{BufferType, LogLevel, MapType, MetricType};
use warmroute_core::Millis;

const OK: u32 = 0;
const NOT_FOUND: u32 = 1;
const MONOTONIC_CLOCK: u32 = 1;
const WALL_CLOCK: u32 = 0;

// A status comes back as a plain number, since a host may return one that the SDK's enum lacks.
#[link(wasm_import_module = "env")]
unsafe extern "C" {
    fn proxy_log(level: LogLevel, text: *const u8, len: usize) -> u32;
    safe fn proxy_set_tick_period_milliseconds(period: u32) -> u32;
    fn proxy_get_buffer_bytes(
        kind: BufferType,
        start: usize,
        max: usize,
        out: *mut *mut u8,
        out_len: *mut usize,
    ) -> u32;
    fn proxy_get_header_map_pairs(kind: MapType, out: *mut *mut u8, out_len: *mut usize) -> u32;
    fn proxy_get_header_map_value(
        kind: MapType,
        key: *const u8,
        key_len: usize,
        out: *mut *mut u8,
        out_len: *mut usize,
    ) -> u32;
    fn proxy_replace_header_map_value(
        kind: MapType,
        key: *const u8,
        key_len: usize,
        value: *const u8,
        len: usize,
    ) -> u32;
    fn proxy_remove_header_map_value(kind: MapType, key: *const u8, key_len: usize) -> u32;
    fn proxy_get_property(
        path: *const u8,
        path_len: usize,
        out: *mut *mut u8,
        out_len: *mut usize,
    ) -> u32;
    fn proxy_set_property(path: *const u8, path_len: usize, value: *const u8, len: usize) -> u32;
    fn proxy_get_shared_data(
        key: *const u8,
        key_len: usize,
        out: *mut *mut u8,
        out_len: *mut usize,
        cas: *mut u32,
    ) -> u32;
    fn proxy_set_shared_data(
        key: *const u8,
        key_len: usize,
        value: *const u8,
        len: usize,
        cas: u32,
    ) -> u32;
    fn proxy_send_local_response(
        status: u32,
        details: *const u8,
        details_len: usize,
        body: *const u8,
        body_len: usize,
        headers: *const u8,
        headers_len: usize,
        grpc_status: i32,
    ) -> u32;
    fn proxy_grpc_send(token: u32, message: *const u8, len: usize, end: bool) -> u32;
    safe fn proxy_grpc_cancel(token: u32) -> u32;
    fn proxy_define_metric(kind: MetricType, name: *const u8, len: usize, id: *mut u32) -> u32;
    safe fn proxy_increment_metric(id: u32, by: i64) -> u32;
    safe fn proxy_record_metric(id: u32, value: u64) -> u32;
}

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn clock_time_get(clock: u32, precision: u64, nanos: *mut u64) -> u32;
}

// SAFETY, for every call below: each pointer comes with the length of the live slice that it was
// taken from, or points at a local that outlives the call.

/// Runs a call that returns bytes, and takes ownership of them.
fn receive(call: impl FnOnce(*mut *mut u8, *mut usize) -> u32) -> Result<Vec<u8>, u32> {
    let (mut data, mut len) = (null_mut(), 0);
    match call(&raw mut data, &raw mut len) {
        OK if data.is_null() => Ok(Vec::new()),
        // SAFETY: the host got this memory from the SDK's allocator, as a boxed slice of `len` bytes.
        OK => Ok(unsafe { Vec::from_raw_parts(data, len, len) }),
        status => Err(status),
    }
}

pub(crate) fn log(level: LogLevel, text: &str) {
    unsafe { proxy_log(level, text.as_ptr(), text.len()) };
}

fn clock(id: u32) -> Millis {
    let mut nanos = 0;
    unsafe { clock_time_get(id, 1_000_000, &raw mut nanos) };
    nanos / 1_000_000
}

/// A steady clock that all of one Envoy's VMs share.
pub(crate) fn now() -> Millis {
    clock(MONOTONIC_CLOCK)
}

pub(crate) fn unix_ms() -> Millis {
    clock(WALL_CLOCK)
}

pub(crate) fn set_tick_period(period: Millis) -> bool {
    proxy_set_tick_period_milliseconds(period as u32) == OK
}

pub(crate) fn buffer(kind: BufferType, start: usize, len: usize) -> Option<Vec<u8>> {
    receive(|out, out_len| unsafe { proxy_get_buffer_bytes(kind, start, len, out, out_len) }).ok()
}

/// Gives `read` a part of a buffer in windows, because wasm memory never shrinks.
pub(crate) fn read_buffer(
    kind: BufferType,
    range: std::ops::Range<usize>,
    mut read: impl FnMut(&[u8]),
) -> bool {
    const WINDOW: usize = 64 << 10;
    let end = range.end;
    range
        .step_by(WINDOW)
        .all(|at| buffer(kind, at, WINDOW.min(end - at)).map(|bytes| read(&bytes)).is_some())
}

/// A header map in the ABI's form: a count, the lengths, then each name and value with a NUL.
pub(crate) struct Headers(Vec<u8>);

impl Headers {
    /// All of them in one call, which costs less than asking for a few by name.
    pub(crate) fn get(kind: MapType) -> Option<Self> {
        receive(|out, out_len| unsafe { proxy_get_header_map_pairs(kind, out, out_len) })
            .ok()
            .map(Self)
    }

    fn of(pairs: &[(&str, String)]) -> Self {
        let texts = || pairs.iter().flat_map(|(name, value)| [*name, value.as_str()]);
        let mut bytes = (pairs.len() as u32).to_le_bytes().to_vec();
        bytes.extend(texts().flat_map(|text| (text.len() as u32).to_le_bytes()));
        bytes.extend(texts().flat_map(|text| text.bytes().chain([0])));
        Self(bytes)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let (lengths, mut texts) = (self.0.split_first_chunk())
            .and_then(|(count, rest)| {
                rest.split_at_checked((u32::from_le_bytes(*count) as usize).checked_mul(8)?)
            })
            .unwrap_or_default();
        let mut texts = lengths.as_chunks().0.iter().map_while(move |len| {
            let (text, rest) = texts.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            texts = rest.get(1..)?;
            Some(text)
        });
        std::iter::from_fn(move || texts.next().zip(texts.next()))
    }
}

pub(crate) fn header(kind: MapType, name: &str) -> Option<Vec<u8>> {
    receive(|out, len| unsafe {
        proxy_get_header_map_value(kind, name.as_ptr(), name.len(), out, len)
    })
    .ok()
}

pub(crate) fn set_header(kind: MapType, name: &str, value: &str) -> bool {
    unsafe {
        proxy_replace_header_map_value(kind, name.as_ptr(), name.len(), value.as_ptr(), value.len())
            == OK
    }
}

pub(crate) fn remove_header(kind: MapType, name: &str) {
    unsafe { proxy_remove_header_map_value(kind, name.as_ptr(), name.len()) };
}

/// A text property. The segments of `path` are separated by NUL.
pub(crate) fn property(path: &str) -> Option<String> {
    let bytes =
        receive(|out, len| unsafe { proxy_get_property(path.as_ptr(), path.len(), out, len) });
    String::from_utf8(bytes.ok()?).ok().filter(|text| !text.is_empty())
}

pub(crate) fn set_property(name: &str, value: &str) {
    unsafe { proxy_set_property(name.as_ptr(), name.len(), value.as_ptr(), value.len()) };
}

/// The version of a shared value, for a write that must not overwrite another.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cas(u32);

impl Cas {
    /// Overwrites whatever is there.
    pub(crate) const ANY: Self = Self(0);
}

/// A shared value, which is empty if the key is new; `None` if the host failed.
pub(crate) fn shared(key: &str) -> Option<(Vec<u8>, Cas)> {
    let mut cas = 0;
    match receive(|out, len| unsafe {
        proxy_get_shared_data(key.as_ptr(), key.len(), out, len, &raw mut cas)
    }) {
        Ok(value) => Some((value, Cas(cas))),
        Err(NOT_FOUND) => Some((Vec::new(), Cas::ANY)),
        Err(_) => None,
    }
}

pub(crate) fn set_shared(key: &str, value: &[u8], cas: Cas) -> bool {
    unsafe {
        proxy_set_shared_data(key.as_ptr(), key.len(), value.as_ptr(), value.len(), cas.0) == OK
    }
}

/// Answers the current request with JSON.
pub(crate) fn respond(
    status: u16,
    details: &str,
    mut headers: Vec<(&str, String)>,
    json: &str,
) -> bool {
    headers.push(("content-type", "application/json".to_owned()));
    let Headers(headers) = Headers::of(&headers);
    let status = unsafe {
        proxy_send_local_response(
            status.into(),
            details.as_ptr(),
            details.len(),
            json.as_ptr(),
            json.len(),
            headers.as_ptr(),
            headers.len(),
            -1,
        )
    };
    status == OK
}

/// Opens the stream to the agent behind `cluster`. This one call has to go through the SDK, which
/// routes callbacks only to streams that it opened. It handles both failures that the ABI defines.
pub(crate) fn open_stream(cluster: &str, token: Option<&str>) -> Option<u32> {
    let bearer = token.map(|token| format!("Bearer {token}"));
    let metadata = bearer.iter().map(|bearer| ("authorization", bearer.as_bytes())).collect();
    proxy_wasm::hostcalls::open_grpc_stream(
        cluster,
        warmroute_wire::SERVICE,
        warmroute_wire::METHOD,
        metadata,
    )
    .ok()
}

pub(crate) fn send(stream: u32, message: &[u8]) -> bool {
    unsafe { proxy_grpc_send(stream, message.as_ptr(), message.len(), false) == OK }
}

pub(crate) fn cancel(stream: u32) {
    proxy_grpc_cancel(stream);
}

/// One of Envoy's stats. If the host would not define it, updates go nowhere.
#[derive(Clone, Copy)]
pub(crate) struct Metric(Option<u32>);

impl Metric {
    pub(crate) fn define(kind: MetricType, name: &str) -> Self {
        let mut id = 0;
        let status = unsafe { proxy_define_metric(kind, name.as_ptr(), name.len(), &raw mut id) };
        Self((status == OK).then_some(id))
    }

    pub(crate) fn add(self, count: u32) {
        if let Some(id) = self.0 {
            proxy_increment_metric(id, count.into());
        }
    }

    pub(crate) fn set(self, value: u64) {
        if let Some(id) = self.0 {
            proxy_record_metric(id, value);
        }
    }
}
