//! A log from anywhere makes a table and a summary that are safe for a terminal.

use std::os::unix::fs::FileExt;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::*;
use crate::fuzz::{self, assert_fit_to_show};
use crate::log::record::{Event, Record};
use crate::sys::file::magic_link;

const LOG: &str = r#"{"time":"2024-01-01T00:00:00Z","event":"start","version":"1","mount":"/m","crashed":true}
{"time":"2024-01-01T00:00:01Z","event":"change","path":"a/b","change":"installed","mode":"0550"}
{"time":"2024-01-01T00:00:02Z","event":"exec","path":"a/b","uid":1,"exe":"/c\u001b","outcome":"failed","errno":"EACCES","cause":"no-permission","detail":"d","remedy":"r"}
{"time":"2024-01-02T00:00:03Z","event":"reload","grants":1,"error":"e"}
{"time":"2024-01-02T00:00:04Z","event":"exec","id":"1","path":"a/b","verb":"init","uid":1,"outcome":"started","cause":"ok","grant":"g"}
{"time":"2024-01-02T00:00:05Z","event":"exit","id":"1","path":"a/b","status":1,"signal":"SIGSEGV"}
{"time":"9999-12-30T00:00:00Z","event":"lost","count":18446744073709551615}
"#;

#[test]
fn log_views() {
    fuzz::run(&[LOG, &LOG.repeat(2)], |input| {
        let file = std::fs::File::from(memfd_create(c"log", MFdFlags::MFD_CLOEXEC).unwrap());
        file.write_all_at(input, 0).unwrap();
        let open = || LogReader::open(&magic_link(&file), false, drop).unwrap();

        let mut out = Vec::new();
        let mut listing = Listing::default();
        let mut execs = 0;
        let mut visit = |record: Record, line: &str| {
            execs += u64::from(matches!(record.event, Event::Exec(_)));
            words::json_line(&mut out, line)?;
            table::rows(&mut out, listing.add(record))
        };
        open().select(&Filter::default(), None, &mut visit).unwrap();
        table::rows(&mut out, listing.take_due(true)).unwrap();

        let summary = open().summarise(&Filter::default());
        assert_eq!(summary.execs, execs);
        assert_eq!(summary.drivers.iter().map(|row| row.execs).sum::<u64>(), execs);
        report::write(&mut out, &summary, &[]).unwrap();

        let shown = String::from_utf8(out).unwrap();
        for line in shown.split('\n').map(without_colour) {
            assert_fit_to_show(&line, 256 + 6 * input.len());
        }
    });
}

/// The views add colour of their own when the tests run on a terminal.
fn without_colour(line: &str) -> String {
    let has_colour = !output::paint(output::Style::Good, "").is_empty();
    line.replace(|c| has_colour && c == '\x1b', "")
}
