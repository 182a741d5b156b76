//! Any name can be written to the log.

use super::record::{Event, Record};
use super::truncate::{self, MAX_LINE_BYTES};
use crate::fuzz::{self, assert_fit_to_show};
use crate::model::RawName;
use crate::sample_records::{exec_named, record};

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
