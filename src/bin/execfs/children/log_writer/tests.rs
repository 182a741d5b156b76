//! The writer, on real files.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

use super::file::LogFile;
use crate::log::open;
use crate::log::record::{Change, ChangeKind, Event, Record};
use crate::log::truncate::MAX_LINE_BYTES;
use crate::log::write::{Append, Backlog, Log};
use crate::model::{Cause, Gid, Outcome, RawName};
use crate::sample_records::exec;

const TIMEOUT: Duration = Duration::from_secs(60);

struct Fixture {
    log: Log,
    path: PathBuf,
    _directory: tempfile::TempDir,
}

impl Fixture {
    fn new(max_bytes: u64) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("logs/exec.jsonl");
        let mut file = LogFile::new(&path);
        file.max_bytes = max_bytes;
        open::create(&path).unwrap();
        let log = Log::with_file(file, &path, Path::new("/mnt"), Backlog::create().unwrap());
        Self { log: log.unwrap(), path, _directory: directory }
    }

    fn record(&self, event: &Event) {
        let uid = if let Event::Exec(exec) = event { Some(exec.caller.uid) } else { None };
        self.log.record(uid, Timestamp::now(), event.clone());
    }

    /// Returns whether it reached the file.
    fn write(&self, event: &Event) -> bool {
        self.record(event);
        self.log.flush(TIMEOUT)
    }

    fn events(&self, suffix: &str) -> Vec<Event> {
        let text = fs::read_to_string(format!("{}{suffix}", self.path.display())).unwrap();
        text.lines().map(|line| Record::parse(line).unwrap().event).collect()
    }
}

#[test]
fn two_busy_users_lose_nothing() {
    let fixture = Fixture::new(u64::MAX);
    std::thread::scope(|scope| {
        for event in [exec(1, "a/b", Cause::Ok), exec(2, "a/b", Cause::NoPermission)] {
            let fixture = &fixture;
            scope.spawn(move || (0..3000).for_each(|_| fixture.record(&event)));
        }
    });
    assert!(fixture.log.flush(TIMEOUT));
    assert_eq!(fixture.events("").len(), 6000);
    let counters = fixture.log.counters();
    assert_eq!((counters.lost, counters.outcomes[&Outcome::Failed]), (0, 3000));
    assert_eq!(fs::metadata(&fixture.path).unwrap().permissions().mode() & 0o7777, 0o640);
}

#[test]
fn a_torn_line_does_not_spoil_the_next() {
    let fixture = Fixture::new(u64::MAX);
    fs::write(&fixture.path, "{\"v\":1,\"time\":\"1999").unwrap();
    assert!(fixture.write(&exec(1, "a/b", Cause::Ok)));
    let text = fs::read_to_string(&fixture.path).unwrap();
    let whole: Vec<_> = text.lines().map(|line| Record::parse(line).is_ok()).collect();
    assert_eq!(whole, [false, true]);
}

#[test]
fn lines_that_a_killed_writer_wrote_are_not_repeated() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("log");
    let lines = "first\nsecond\nthird\n";
    for written in 0..=lines.len() {
        fs::write(&path, format!("older\n{}", &lines[..written])).unwrap();
        assert_eq!(LogFile::new(&path).append(lines.as_bytes()).lines, 3);
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("older\n{lines}"));
    }
    fs::rename(&path, directory.path().join("log.1")).unwrap();
    assert_eq!(LogFile::new(&path).append(b"third\nfourth\n").lines, 2);
    assert_eq!(fs::read_to_string(&path).unwrap(), "fourth\n");
}

#[test]
fn lines_and_losses_wait_until_the_file_can_be_written() {
    let fixture = Fixture::new(u64::MAX);
    let target = fixture.path.with_file_name("bait");
    fs::remove_file(&fixture.path).unwrap();
    symlink(&target, &fixture.path).unwrap();
    let event = exec(1, "a/b", Cause::Ok);
    assert!(!fixture.write(&event));
    for _ in 0..7 {
        fixture.log.count_lost(None);
        assert!(!fixture.log.flush(TIMEOUT));
    }
    assert_eq!(fixture.log.counters().write_error.as_deref(), Some("it is a symlink"));

    fs::remove_file(&fixture.path).unwrap();
    assert!(fixture.log.flush(TIMEOUT));
    assert_eq!(fixture.events(""), [event, Event::Lost { count: 7 }]);
    assert_eq!(fixture.log.counters().lost, 7);
    assert!(!target.exists());
}

#[test]
fn the_longest_names_fit_in_a_line() {
    let fixture = Fixture::new(u64::MAX);
    let Event::Exec(mut huge) = exec(1, &"\x01".repeat(100_000), Cause::Busy) else { panic!() };
    let long = Some(huge.path.clone());
    (huge.caller.exe, huge.caller.workload.container) = (long.clone(), long);
    huge.caller.groups = Some(vec![Gid(u32::MAX); 1024]);
    huge.diagnosis.detail = Some(huge.path.to_string());
    huge.diagnosis.remedy = Some("\\é".repeat(100_000));
    assert!(fixture.write(&Event::Exec(huge)));
    assert!(matches!(fixture.events("")[..], [Event::Exec(_)]));
    assert!(fs::metadata(&fixture.path).unwrap().len() <= MAX_LINE_BYTES as u64);
}

#[test]
fn rotation_keeps_when_a_failure_began_and_what_changed_before() {
    let fixture = Fixture::new(64 << 10);
    let change = Change {
        path: RawName::new("a/b"),
        change: ChangeKind::Replaced,
        now: Default::default(),
        was: None,
        caller: None,
    };
    let events = [
        exec(1, "a/b", Cause::Ok),
        exec(1, "a/b", Cause::Ok),
        exec(1, "a/b", Cause::Ok),
        Event::Change(change),
        exec(1, "a/b", Cause::NotExecutable),
    ];
    events.iter().for_each(|event| fixture.record(event));
    for _ in 0..100 {
        (0..10).for_each(|_| fixture.record(&exec(1, "a/b", Cause::NotExecutable)));
        assert!(fixture.log.flush(TIMEOUT));
    }
    let history = fixture.events(".history");
    assert_eq!((&history[0], &history[1..4]), (&events[0], &events[2..]));
    let files: Vec<_> = fs::read_dir(fixture.path.parent().unwrap()).unwrap().flatten().collect();
    assert_eq!(files.len(), 4);
    assert!(files.iter().all(|file| file.metadata().unwrap().len() <= 64 << 10));
}
