//! Reading, recording and comparing golden files.

use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use serde_json::{Value, json};

use crate::runner::Test;
use crate::support::{Finished, put, sh};

suite! {
    [] only_additions_and_new_wording_are_compatible;
}

/// Fields that hold sentences. Only their type is promised.
const SENTENCES: &[&str] = &[
    "detail",
    "remedy",
    "note",
    "error",
    "config_error",
    "daemon_error",
    "warnings",
    "commands",
    "restart",
];

/// Each has a directory in `tests/golden`.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    V1,
    V2,
}

impl Release {
    pub const ALL: [Self; 2] = [Self::V1, Self::V2];

    fn directory(self) -> &'static str {
        match self {
            Self::V1 => "v1",
            Self::V2 => "v2",
        }
    }

    pub fn name_test(self, test: Test) -> Test {
        Test { name: format!("{}::{}", test.name, self.directory()), ..test }
    }

    /// Each test runs in a process of its own, whose last argument is the test's name.
    pub fn of_this_test() -> Self {
        let name = env::args().next_back().unwrap();
        Self::ALL.into_iter().find(|release| name.ends_with(release.directory())).unwrap()
    }
}

/// Where to record, if the binary under test is a release whose golden files are being made.
fn recording() -> Option<PathBuf> {
    env::var_os("EXECFS_RECORD").map(PathBuf::from)
}

pub fn is_recording() -> bool {
    recording().is_some()
}

pub fn path(name: &str) -> PathBuf {
    let all = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden");
    recording().unwrap_or_else(|| all.join(Release::of_this_test().directory())).join(name)
}

pub fn read(name: &str) -> Vec<u8> {
    fs::read(path(name)).unwrap_or_else(|error| panic!("cannot read golden {name}: {error}"))
}

pub fn text(name: &str) -> String {
    String::from_utf8(read(name)).unwrap()
}

pub fn json(name: &str) -> Value {
    serde_json::from_slice(&read(name)).unwrap()
}

/// Does nothing unless recording.
pub fn record(name: &str, contents: impl AsRef<[u8]>) {
    if is_recording() {
        put(path(name), 0o644, contents);
    }
}

pub fn record_json(name: &str, value: &Value) {
    record(name, format!("{value:#}\n"));
}

/// Moves to a directory and a host name that are the same on every machine. It needs `Root`.
pub fn enter_neutral_host() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWUTS).unwrap();
    nix::unistd::sethostname("node1").unwrap();
    sh("mkdir /run/test; mount --bind . /run/test");
    env::set_current_dir("/run/test").unwrap();
}

/// Checks the exit status and the JSON of a command against `output/NAME.json`.
#[track_caller]
pub fn check_output(name: &str, finished: &Finished, varying: &[&str]) {
    check(name, &json!({"exit": finished.code, "stdout": finished.json()}), varying);
}

/// Checks that `now` has all that `output/NAME.json` has. Of the fields in `varying`, which differ
/// from run to run, only the type is compared.
#[track_caller]
pub fn check(name: &str, now: &Value, varying: &[&str]) {
    let file = format!("output/{name}.json");
    record_json(&file, now);
    assert_compatible(&file, &json(&file), now, varying);
}

#[track_caller]
pub fn assert_compatible(what: &str, released: &Value, now: &Value, varying: &[&str]) {
    if let Err(difference) = compare(released, now, varying) {
        panic!("{what} differs from the release at {difference}\nnow: {now:#}");
    }
}

fn compare(released: &Value, now: &Value, varying: &[&str]) -> Result<(), String> {
    match (released, now) {
        (Value::Object(released), Value::Object(now)) => {
            released.iter().try_for_each(|(key, released)| {
                let now = now.get(key).ok_or(format!(".{key}: it is gone"))?;
                let is_free = varying.contains(&key.as_str()) || SENTENCES.contains(&key.as_str());
                match is_free {
                    true if has_type_of(released, now) => Ok(()),
                    true => Err(format!(".{key}: {now} has not the type of {released}")),
                    false => compare(released, now, varying).map_err(|at| format!(".{key}{at}")),
                }
            })
        }
        // The released items, in their order, with any others between them.
        (Value::Array(released), Value::Array(now)) => {
            let mut rest = now.iter();
            released.iter().enumerate().try_for_each(|(index, released)| {
                let mut results = rest.by_ref().map(|now| compare(released, now, varying));
                let first = results.next().unwrap_or(Err(format!(": {released} is gone")));
                first.or_else(|at| {
                    results.find(Result::is_ok).unwrap_or(Err(format!("[{index}]{at}")))
                })
            })
        }
        _ if released == now => Ok(()),
        _ => Err(format!(": {released} has become {now}")),
    }
}

fn has_type_of(released: &Value, now: &Value) -> bool {
    match (released, now) {
        (Value::Null, _) => true,
        (Value::Array(released), Value::Array(now)) => {
            released.iter().zip(now).all(|(released, now)| has_type_of(released, now))
        }
        (Value::Number(released), Value::Number(now)) => released.is_f64() || !now.is_f64(),
        _ => mem::discriminant(released) == mem::discriminant(now),
    }
}

fn only_additions_and_new_wording_are_compatible() {
    let released = json!({"pid": 1, "detail": "old", "rows": [{"uid": 1}, {"uid": 2}]});
    let is_compatible = |key: &str, value: Value| {
        let mut now = released.clone();
        now[key] = value;
        compare(&released, &now, &["pid"]).is_ok()
    };
    assert!(is_compatible("new", json!(true)));
    assert!(is_compatible("pid", json!(2)));
    assert!(is_compatible("detail", json!("new")));
    assert!(is_compatible("rows", json!([{"uid": 0}, {"uid": 1, "gid": 1}, {"uid": 2}])));
    assert!(!is_compatible("pid", json!("1")));
    assert!(!is_compatible("pid", json!(1.5)));
    assert!(!is_compatible("detail", Value::Null));
    assert!(!is_compatible("rows", json!([{"uid": 1}])));
    assert!(!is_compatible("rows", json!([{"uid": 2}, {"uid": 1}])));
    assert!(!is_compatible("rows", json!([{"uid": 1}, {"user": 2}])));
}
