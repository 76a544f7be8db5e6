//! The proxy-wasm 0.2.1 ABI: the calls into the host, and the callbacks that it makes.
//!
//! The Rust SDK is not used. Its wrappers panic on a status that they do not expect and on text that
//! is not UTF-8, and it exports callbacks that would cost every request an entry into the VM.

#![expect(unsafe_code, reason = "the ABI passes raw pointers")]

use std::borrow::Cow;
use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;
use std::rc::Rc;

use warmroute_core::Millis;

use crate::host::{Buffer, Cas, ContextId, HeaderMap, Headers, Host, Level, MetricKind, Shared};
use crate::vm::Vm;

const OK: u32 = 0;
const NOT_FOUND: u32 = 1;
const WALL_CLOCK: u32 = 0;
const MONOTONIC_CLOCK: u32 = 1;
const NO_GRPC_STATUS: i32 = -1;

type Text = *const u8;
/// Where the host writes the address of the bytes that it returns.
type Out = *mut *mut u8;

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    fn proxy_log(level: u32, text: Text, len: usize) -> u32;
    safe fn proxy_set_tick_period_milliseconds(period: u32) -> u32;
    safe fn proxy_set_effective_context(context: u32) -> u32;
    fn proxy_get_buffer_bytes(kind: u32, at: usize, max: usize, out: Out, len: *mut usize) -> u32;
    fn proxy_set_buffer_bytes(kind: u32, at: usize, replaced: usize, to: Text, len: usize) -> u32;
    fn proxy_get_header_map_pairs(map: u32, out: Out, out_len: *mut usize) -> u32;
    fn proxy_get_header_map_value(map: u32, key: Text, n: usize, out: Out, len: *mut usize) -> u32;
    fn proxy_replace_header_map_value(map: u32, key: Text, n: usize, to: Text, len: usize) -> u32;
    fn proxy_remove_header_map_value(map: u32, key: Text, key_len: usize) -> u32;
    fn proxy_get_property(path: Text, path_len: usize, out: Out, out_len: *mut usize) -> u32;
    fn proxy_set_property(path: Text, path_len: usize, value: Text, len: usize) -> u32;
    safe fn proxy_continue_stream(stream: u32) -> u32;
    fn proxy_send_local_response(
        status: u32,
        details: Text,
        details_len: usize,
        body: Text,
        body_len: usize,
        headers: Text,
        headers_len: usize,
        grpc_status: i32,
    ) -> u32;
    fn proxy_get_shared_data(key: Text, n: usize, out: Out, len: *mut usize, cas: *mut u32) -> u32;
    fn proxy_set_shared_data(key: Text, key_len: usize, value: Text, len: usize, cas: u32) -> u32;
    fn proxy_register_shared_queue(name: Text, name_len: usize, queue: *mut u32) -> u32;
    fn proxy_enqueue_shared_queue(queue: u32, item: Text, len: usize) -> u32;
    fn proxy_dequeue_shared_queue(queue: u32, out: Out, out_len: *mut usize) -> u32;
    fn proxy_grpc_stream(
        target: Text,
        target_len: usize,
        service: Text,
        service_len: usize,
        method: Text,
        method_len: usize,
        metadata: Text,
        metadata_len: usize,
        token: *mut u32,
    ) -> u32;
    fn proxy_grpc_send(token: u32, message: Text, len: usize, end: bool) -> u32;
    safe fn proxy_grpc_cancel(token: u32) -> u32;
    fn proxy_define_metric(kind: u32, name: Text, len: usize, id: *mut u32) -> u32;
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
fn receive(call: impl FnOnce(Out, *mut usize) -> u32) -> Result<Vec<u8>, u32> {
    let (mut data, mut len) = (null_mut(), 0);
    match call(&raw mut data, &raw mut len) {
        OK if data.is_null() => Ok(Vec::new()),
        // SAFETY: the host got this memory from `proxy_on_memory_allocate`, and filled it.
        OK => Ok(unsafe { Vec::from_raw_parts(data, len, len) }),
        status => Err(status),
    }
}

/// Runs a call that returns a handle.
fn receive_id(call: impl FnOnce(*mut u32) -> u32) -> Option<u32> {
    let mut id = 0;
    (call(&raw mut id) == OK).then_some(id)
}

fn clock(id: u32) -> Millis {
    let mut nanos = 0;
    unsafe { clock_time_get(id, 1_000_000, &raw mut nanos) };
    nanos / 1_000_000
}

#[derive(Default)]
struct Proxy {
    plugin_name: String,
}

impl Proxy {
    fn own<'a>(&self, key: &'a str) -> Cow<'a, str> {
        if self.plugin_name.is_empty() {
            key.into()
        } else {
            [key, &self.plugin_name].join("@").into()
        }
    }
}

impl Host for Proxy {
    fn log(&self, level: Level, text: &str) {
        unsafe { proxy_log(level as u32, text.as_ptr(), text.len()) };
    }

    fn now(&self) -> Millis {
        clock(MONOTONIC_CLOCK)
    }

    fn unix_ms(&self) -> Millis {
        clock(WALL_CLOCK)
    }

    fn random(&self) -> Option<u64> {
        getrandom::u64().ok()
    }

    fn set_tick_period(&self, period: Millis) -> bool {
        proxy_set_tick_period_milliseconds(period as u32) == OK
    }

    fn enter(&self, context: ContextId) -> bool {
        proxy_set_effective_context(context) == OK
    }

    fn buffer(&self, kind: Buffer, range: Range<usize>) -> Option<Vec<u8>> {
        let (kind, start, max) = (kind as u32, range.start, range.len());
        receive(|out, len| unsafe { proxy_get_buffer_bytes(kind, start, max, out, len) }).ok()
    }

    fn set_buffer(&self, kind: Buffer, range: Range<usize>, bytes: &[u8]) -> bool {
        let (kind, start, replaced) = (kind as u32, range.start, range.len());
        unsafe { proxy_set_buffer_bytes(kind, start, replaced, bytes.as_ptr(), bytes.len()) == OK }
    }

    fn headers(&self, map: HeaderMap) -> Option<Headers> {
        let pairs = receive(|out, len| unsafe { proxy_get_header_map_pairs(map as u32, out, len) });
        pairs.ok().map(Headers)
    }

    fn header(&self, map: HeaderMap, name: &str) -> Option<Vec<u8>> {
        let (map, key, key_len) = (map as u32, name.as_ptr(), name.len());
        receive(|out, len| unsafe { proxy_get_header_map_value(map, key, key_len, out, len) }).ok()
    }

    fn set_header(&self, map: HeaderMap, name: &str, value: &str) {
        let (map, key, key_len) = (map as u32, name.as_ptr(), name.len());
        unsafe { proxy_replace_header_map_value(map, key, key_len, value.as_ptr(), value.len()) };
    }

    fn remove_header(&self, map: HeaderMap, name: &str) {
        unsafe { proxy_remove_header_map_value(map as u32, name.as_ptr(), name.len()) };
    }

    fn property(&self, path: &str) -> Option<Vec<u8>> {
        receive(|out, len| unsafe { proxy_get_property(path.as_ptr(), path.len(), out, len) }).ok()
    }

    fn set_property(&self, name: &str, value: &[u8]) {
        unsafe { proxy_set_property(name.as_ptr(), name.len(), value.as_ptr(), value.len()) };
    }

    fn resume(&self, direction: HeaderMap) {
        proxy_continue_stream((direction == HeaderMap::Response).into());
    }

    fn respond(&self, status: u16, details: &str, Headers(headers): &Headers, body: &str) -> bool {
        let status = unsafe {
            proxy_send_local_response(
                status.into(),
                details.as_ptr(),
                details.len(),
                body.as_ptr(),
                body.len(),
                headers.as_ptr(),
                headers.len(),
                NO_GRPC_STATUS,
            )
        };
        status == OK
    }

    fn apart(self: Rc<Self>, name: &str) -> Rc<dyn Host> {
        Rc::new(Self { plugin_name: name.to_owned() })
    }

    fn shared(&self, key: &str) -> Option<Shared> {
        let (key, mut cas) = (self.own(key), 0);
        match receive(|out, len| unsafe {
            proxy_get_shared_data(key.as_ptr(), key.len(), out, len, &raw mut cas)
        }) {
            Ok(value) => Some(Shared { value, cas: Cas(cas) }),
            Err(NOT_FOUND) => Some(Shared::default()),
            Err(_) => None,
        }
    }

    fn set_shared(&self, key: &str, value: &[u8], cas: Cas) -> bool {
        let key = self.own(key);
        unsafe {
            proxy_set_shared_data(key.as_ptr(), key.len(), value.as_ptr(), value.len(), cas.0) == OK
        }
    }

    fn register_queue(&self, name: &str) -> Option<u32> {
        let name = self.own(name);
        receive_id(|id| unsafe { proxy_register_shared_queue(name.as_ptr(), name.len(), id) })
    }

    fn add_to_queue(&self, queue: u32) {
        unsafe { proxy_enqueue_shared_queue(queue, b"".as_ptr(), 0) };
    }

    fn take_from_queue(&self, queue: u32) {
        let _ = receive(|out, len| unsafe { proxy_dequeue_shared_queue(queue, out, len) });
    }

    fn open_stream(&self, target: &[u8], Headers(metadata): &Headers) -> Option<u32> {
        use warmroute_wire::{METHOD, SERVICE};
        receive_id(|token| unsafe {
            proxy_grpc_stream(
                target.as_ptr(),
                target.len(),
                SERVICE.as_ptr(),
                SERVICE.len(),
                METHOD.as_ptr(),
                METHOD.len(),
                metadata.as_ptr(),
                metadata.len(),
                token,
            )
        })
    }

    fn send(&self, stream: u32, message: &[u8]) -> bool {
        unsafe { proxy_grpc_send(stream, message.as_ptr(), message.len(), false) == OK }
    }

    fn cancel(&self, stream: u32) {
        proxy_grpc_cancel(stream);
    }

    fn define_metric(&self, kind: MetricKind, name: &str) -> Option<u32> {
        receive_id(|id| unsafe { proxy_define_metric(kind as u32, name.as_ptr(), name.len(), id) })
    }

    fn add_to_metric(&self, id: u32, count: u32) {
        proxy_increment_metric(id, count.into());
    }

    fn set_metric(&self, id: u32, value: u64) {
        proxy_record_metric(id, value);
    }
}

thread_local! {
    static VM: RefCell<Vm> = RefCell::new(Vm::new(Rc::new(Proxy::default())));
}

/// Does nothing if a host re-enters the module. Envoy puts off whatever would, until we return.
fn with_vm<T: Default>(act: impl FnOnce(&mut Vm) -> T) -> T {
    let result = VM.try_with(|vm| vm.try_borrow_mut().map(|mut vm| act(&mut vm)).ok());
    result.ok().flatten().unwrap_or_default()
}

/// Exports each function under its own name. A host skips the callbacks that are absent.
macro_rules! export {
    ($($function:item)+) => { $(#[unsafe(no_mangle)] $function)+ };
}

export! {
    extern "C" fn proxy_abi_version_0_2_1() {}

    extern "C" fn _initialize() {
        std::panic::set_hook(Box::new(|panic| Proxy::default().log(Level::Error, &panic.to_string())));
    }

    extern "C" fn proxy_on_memory_allocate(size: usize) -> *mut MaybeUninit<u8> {
        Box::into_raw(Box::<[u8]>::new_uninit_slice(size)).cast()
    }

    extern "C" fn proxy_on_context_create(context: ContextId, root: ContextId) {
        with_vm(|vm| vm.create_context(context, root));
    }

    extern "C" fn proxy_on_configure(root: ContextId, size: usize) -> u32 {
        with_vm(|vm| vm.configure(root, size)).into()
    }

    extern "C" fn proxy_on_tick(root: ContextId) {
        with_vm(|vm| vm.tick(root));
    }

    extern "C" fn proxy_on_queue_ready(root: ContextId, queue: u32) {
        with_vm(|vm| vm.woken(root, queue));
    }

    extern "C" fn proxy_on_grpc_receive(root: ContextId, stream: u32, size: usize) {
        with_vm(|vm| vm.agent_spoke(root, stream, size));
    }

    extern "C" fn proxy_on_grpc_close(root: ContextId, stream: u32, status: u32) {
        with_vm(|vm| vm.agent_hung_up(root, stream, status));
    }

    extern "C" fn proxy_on_request_headers(context: ContextId, _count: usize, end: u32) -> u32 {
        with_vm(|vm| vm.request_headers(context, end != 0)) as u32
    }

    extern "C" fn proxy_on_request_body(context: ContextId, size: usize, end: u32) -> u32 {
        with_vm(|vm| vm.request_body(context, size, end != 0)) as u32
    }

    extern "C" fn proxy_on_request_trailers(context: ContextId, _count: usize) -> u32 {
        with_vm(|vm| vm.request_body(context, 0, true)) as u32
    }

    extern "C" fn proxy_on_response_headers(context: ContextId, _count: usize, end: u32) -> u32 {
        with_vm(|vm| vm.response_headers(context, end != 0)) as u32
    }

    extern "C" fn proxy_on_response_body(context: ContextId, size: usize, end: u32) -> u32 {
        with_vm(|vm| vm.response_body(context, size, end != 0)) as u32
    }

    extern "C" fn proxy_on_response_trailers(context: ContextId, _count: usize) -> u32 {
        with_vm(|vm| vm.response_body(context, 0, true)) as u32
    }

    extern "C" fn proxy_on_log(context: ContextId) {
        with_vm(|vm| vm.log(context));
    }

    extern "C" fn proxy_on_done(context: ContextId) -> u32 {
        with_vm(|vm| vm.done(context));
        true.into()
    }
}
