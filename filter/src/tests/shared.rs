//! The ring, the lease and the outbox, with several VMs on one shared data.

use std::rc::Rc;

use prost::Message;
use warmroute_wire::v1;

use super::host::FakeHost;
use crate::host::Host;
use crate::shared;
use crate::shared::lease::Lease;
use crate::shared::outbox::Records;
use crate::shared::ring::{Cursor, Entry, EntryKind};

fn host() -> Rc<dyn Host> {
    let host = FakeHost::new();
    shared::create_keys(&*host, 1);
    host
}

/// An entry of about 100 bytes, known by its time.
fn entry(at: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    Entry { kind: EntryKind::Local, at, payload: &[0; 88] }.write(&mut bytes);
    bytes
}

fn read(host: &dyn Host, cursor: &mut Cursor) -> Vec<u64> {
    let mut seen = Vec::new();
    cursor.catch_up(host, usize::MAX, |entry| seen.push(entry.at));
    seen
}

fn write(host: &dyn Host, cursor: &mut Cursor, entries: std::ops::Range<u64>) {
    for at in entries {
        read(host, cursor);
        assert!(cursor.append(host, &entry(at)));
    }
}

#[test]
fn a_reader_gets_each_entry_once_and_in_order_across_pages() {
    let (host, mut writer, mut reader) = (&*host(), Cursor::new(), Cursor::new());
    write(host, &mut writer, 0..100);
    assert_eq!(read(host, &mut reader), Vec::from_iter(0..100));
    write(host, &mut writer, 100..103);
    assert_eq!(read(host, &mut reader), [100, 101, 102]);
    assert!(!reader.overtaken);
}

#[test]
fn of_two_writers_at_one_place_the_second_must_first_read_the_firsts_entry() {
    let (host, mut first, mut second) = (&*host(), Cursor::new(), Cursor::new());
    read(host, &mut first);
    read(host, &mut second);
    assert!(first.append(host, &entry(1)));
    assert!(!second.append(host, &entry(2)));
    assert_eq!(read(host, &mut second), [1]);
    assert!(second.append(host, &entry(2)));
    assert_eq!(read(host, &mut first), [2]);
}

#[test]
fn a_reader_that_the_ring_overtook_knows_it_and_gets_the_last_lap() {
    let (host, mut writer, mut reader) = (&*host(), Cursor::new(), Cursor::new());
    write(host, &mut writer, 0..15_000);
    let seen = read(host, &mut reader);
    assert!(reader.overtaken && seen.len() > 10_000);
    assert_eq!(seen, Vec::from_iter(seen[0]..15_000));
}

#[test]
fn the_lease_passes_on_when_it_is_released_lapses_or_has_an_older_config() {
    let host = &*host();
    let (mut first, mut second) = (Lease::new(1, 7, 0), Lease::new(2, 7, 0));
    assert_eq!([first.hold(host, 0), second.hold(host, 0)], [true, false]);
    first.release(host);
    assert_eq!([second.hold(host, 300), first.hold(host, 300)], [true, false]);
    assert_eq!([first.hold(host, 1_900), second.hold(host, 1_900)], [true, false]);

    let mut swapped_in = Lease::new(3, 8, 2_000);
    assert_eq!([swapped_in.hold(host, 2_200), first.hold(host, 2_200)], [true, false]);
}

#[test]
fn every_record_reaches_the_lease_holder_or_is_counted_as_dropped() {
    let (host, mut worker, mut holder) = (&*host(), Records::default(), Records::default());
    for _ in 0..3_000 {
        worker.push(&[1; 1_000]);
        worker.post(host);
    }
    let (mut received, mut dropped) = (0, 0);
    for _ in 0..12 {
        let collected = holder.collect(host);
        received += v1::GatewayMessage::decode(&collected.encoded[..]).unwrap().records.len();
        dropped += collected.dropped as usize;
        worker.post(host);
    }
    assert!((1_000..1_600).contains(&received), "{received}");
    assert_eq!(received + dropped, 3_000);
}
