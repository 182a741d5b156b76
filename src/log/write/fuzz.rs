//! Any file can be read as a log, and any name can be written to one.

use std::io::Read;

use super::tests::record;
use super::*;
use crate::fuzz::{self, assert_fit_to_show};
use crate::log::failure::Failure;
use crate::log::lines::Lines;
use crate::log::record::{Exit, Record, printable};
use crate::log::truncate::MAX_LINE_BYTES;
use crate::model::{Cause, Diagnosis};

/// An exec by a caller who has put `name` wherever it can.
fn exec_named(name: &RawName) -> crate::log::record::Exec {
    let Event::Exec(mut exec) = tests::exec(1, "", Cause::MissingFile) else { unreachable!() };
    exec.id.0 = "1".into();
    (exec.path, exec.caller.exe) = (name.clone(), Some(name.clone()));
    (exec.diagnosis.detail, exec.diagnosis.remedy) = (Some(name.shell()), Some(name.to_string()));
    exec
}

#[test]
fn log_reading() {
    let exec = exec_named(&RawName::from_bytes(b"a/\xff\\\n"));
    let id = exec.id.clone();
    let path = exec.path.clone();
    let exit = Exit {
        id,
        path,
        verb: None,
        status: Some(1),
        signal: None,
        duration_ms: 1.5,
        explanation: None,
        refused_path: None,
    };
    let events = [Event::Exec(exec), Event::Exit(exit), Event::Lost { count: 3 }];
    let seeds = events.map(|event| serde_json::to_string(&record(event)).unwrap() + "\n");
    fuzz::run(&seeds, |input| {
        // In two reads, so that a line is torn between them.
        let (start, end) = input.split_at(input.len() / 2);
        let mut lines = Lines::new(start.chain(end));
        for (number, whole) in (1..).zip(input.split_inclusive(|&byte| byte == b'\n')) {
            let (read, bytes) = match whole.strip_suffix(b"\n") {
                Some(bytes) => (lines.next_line().unwrap(), bytes),
                None => {
                    assert!(lines.next_line().unwrap().is_none());
                    (lines.rest(), whole)
                }
            };
            assert_eq!(read.map(|read| (read.number, read.bytes)), Some((number, Some(bytes))));
            let Ok(Ok(parsed)) = str::from_utf8(bytes).map(Record::parse) else { continue };
            for name in parsed.path().into_iter().chain(parsed.exe()) {
                assert_fit_to_show(&name.to_string(), 4 * bytes.len());
                assert!(name.as_bytes().len() <= bytes.len());
            }
            if let Some(Failure::Exec(Diagnosis { cause, detail, .. })) = parsed.event.failure() {
                assert_fit_to_show(&cause.to_string(), 4 * bytes.len());
                assert_fit_to_show(&printable(detail.as_deref().unwrap_or("")), 4 * bytes.len());
            }
        }
        assert!(lines.next_line().unwrap().is_none() && lines.rest().is_none());
    });
}

#[test]
fn log_writing() {
    let seeds: [&[u8]; 3] = [b"a~b/b", b"\\x41\xff\n\x1b[2J'\"", "é\u{9b}\u{202e}".as_bytes()];
    fuzz::run(&seeds, |input| {
        // Some are repeated until they pass every limit.
        let is_long = input.len() % 8 == 1;
        let name =
            RawName::from_bytes(&input.repeat(if is_long { 1 + 5000 / input.len() } else { 1 }));
        let mut event = Event::Exec(exec_named(&name));
        truncate::shorten(&mut event);
        let line = record(event);
        let json = serde_json::to_string(&line).unwrap();
        assert_fit_to_show(&json, MAX_LINE_BYTES - 1);
        assert_eq!(Record::parse(&json).unwrap(), line);
        let path = line.path().unwrap();
        assert!(*path == name || name.as_bytes().len() > 4096);
    });
}
