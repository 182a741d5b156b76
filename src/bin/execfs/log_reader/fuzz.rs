//! Any file can be read as a log.

use std::io::Read;

use super::lines::Lines;
use crate::fuzz::{self, assert_fit_to_show};
use crate::log::failure::Failure;
use crate::log::record::{Event, Exit, Record, printable};
use crate::model::{Diagnosis, RawName};
use crate::sample_records::{exec_named, record};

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
