//! Logs made by hand, for what no daemon would write or would take long to.

use serde_json::{Value, json};

use crate::support::*;

pub const LOG: &str = "exec.jsonl";

/// `second` counts from noon UTC on 2026-03-10.
pub fn time(second: u32) -> String {
    format!("2026-03-10T{:02}:{:02}:{:02}Z", 12 + second / 3600, second / 60 % 60, second % 60)
}

pub fn event(second: u32, event: &str, fields: Value) -> Value {
    let head = json!({"v": 1, "time": time(second), "host": "h", "mount": "/mnt", "event": event});
    with(head, fields)
}

pub fn with(mut record: Value, fields: Value) -> Value {
    record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    record
}

pub fn attempt(second: u32, uid: u32, path: &str, cause: &str) -> Value {
    let common = json!({
        "id": format!("id-{second}"), "path": path, "verb": "init", "pid": 7, "uid": uid,
        "gid": uid, "groups": [], "exe": "/usr/bin/caller", "cause": cause,
    });
    let errno = if cause.starts_with("missing") { "ENOENT" } else { "EACCES" };
    let verdict = match cause {
        "ok" => json!({"outcome": "started", "grant": "default"}),
        "unknown" => json!({"outcome": "unknown", "detail": "Too slow.", "remedy": "Ask why."}),
        _ => json!({
            "outcome": "failed", "errno": errno,
            "detail": format!("It is {cause}."), "remedy": format!("Mend {cause}."),
        }),
    };
    event(second, "exec", with(common, verdict))
}

/// The end of the exec that began in the same second.
pub fn exit(second: u32, end: Value) -> Value {
    event(second, "exit", with(json!({"id": format!("id-{second}"), "path": DRIVER}), end))
}

pub fn text(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

pub fn write(name: &str, records: impl IntoIterator<Item = Value>) {
    put(scratch(name), 0o644, text(records));
}

/// `execfs log --file exec.jsonl`, two hours east of UTC.
pub fn log(options: &[&str]) -> Finished {
    let mut command = std::process::Command::new(binary());
    finish(command.env("TZ", "EET-2").args(["log", "--file", LOG]).args(options))
}

/// The second of each record in JSON Lines.
pub fn seconds_in(lines: &str) -> Vec<u32> {
    let second = |line: &str| {
        let record: Value = serde_json::from_str(line).unwrap();
        (0..7200).find(|&second| record["time"] == time(second)).unwrap()
    };
    lines.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(second).collect()
}

#[track_caller]
pub fn seconds(options: &[&str]) -> Vec<u32> {
    seconds_in(&log(&[options, &["--json"]].concat()).exits(0).stdout)
}
