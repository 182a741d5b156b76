//! `execfs log --summary` on a million lines: its time, and the most memory that it holds.
//!
//! The yardstick is `jq empty`, which parses the same file and does nothing with it.
//! `cargo bench --bench log` exits 1 if a summary takes over half as long as that, or holds more
//! than a sixteenth of the file's size in memory.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use nix::sys::resource::{UsageWho, getrusage};

const LINES: u32 = 1_000_000;
const ROUNDS: usize = 3;
const MAX_TIME_RATIO: f64 = 0.5;
const MAX_MEMORY_RATIO: f64 = 1.0 / 16.0;

fn exec(number: u32, uid: u32, path: &str, verdict: &str) -> String {
    format!(
        r#""event":"exec","id":"5f3a9c0e7b21d846-{number}","path":"{path}","verb":"init","pid":{},"uid":{uid},"gid":{uid},"groups":[{uid}],"exe":"/usr/local/bin/kube-controller-manager","container":"{:064x}","pod_uid":"0b6a7c1e-52d4-4f0b-9a55-3c1d2e8f7a90",{verdict}"#,
        1000 + number % 30_000,
        u128::MAX / 7,
    )
}

fn refusal(number: u32, uid: u32, path: &str) -> String {
    let verdict = format!(
        r#""outcome":"failed","errno":"EACCES","cause":"no-permission","grant":null,"detail":"Uid {uid} may not execute {path} (mode 0550, owner 0:0).","remedy":"Add a grant with users = [{uid}], paths = [\"{path}\"] and access = \"execute\", then run `execfs reload`.""#
    );
    exec(number, uid, path, &verdict)
}

/// Ten drivers that run and exit, and one that is refused as often as they all start.
fn control_plane(number: u32) -> String {
    let path = format!("vendor~driver{0}/driver{0}", number / 3 % 10);
    let ok = r#""outcome":"started","errno":null,"cause":"ok","grant":"default","detail":null,"remedy":null"#;
    match number % 3 {
        0 => exec(number, 65534, &path, ok),
        1 => format!(
            r#""event":"exit","id":"5f3a9c0e7b21d846-{}","path":"{path}","status":0,"signal":null,"duration_ms":3.217"#,
            number - 1
        ),
        _ => refusal(number, 65534, "nodeagent~uds/uds"),
    }
}

fn one_failure(number: u32) -> String {
    refusal(number, 65534, "nodeagent~uds/uds")
}

fn ever_new_paths(number: u32) -> String {
    refusal(number, 1000 + number % 100, &format!("vendor~driver/{number}"))
}

fn write_log(path: &Path, event: fn(u32) -> String) {
    let mut out = BufWriter::new(File::create(path).unwrap());
    let start: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
    for number in 0..LINES {
        let (time, event) =
            (start + SignedDuration::new(0, 86_400_123) * number as i32, event(number));
        let place = r#""host":"controller-0","mount":"/var/lib/kubelet/volumeplugins""#;
        writeln!(out, r#"{{"v":1,"time":"{time}",{place},{event}}}"#).unwrap();
    }
    out.into_inner().unwrap().sync_all().unwrap();
}

fn parse_with_jq(path: &Path) {
    let status = Command::new("jq").arg("empty").arg(path).status();
    assert!(status.expect("this benchmark needs jq").success());
}

fn summarise(path: &Path) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_execfs"));
    let output = command.args(["log", "--summary", "--file"]).arg(path).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(output.stdout.starts_with(b"Still failing"));
}

/// The median time of each job. They take turns, so that both meet the same load.
fn medians(jobs: [fn(&Path); 2], path: &Path) -> [Duration; 2] {
    let time = |job: fn(&Path)| {
        let start = Instant::now();
        job(path);
        start.elapsed()
    };
    let mut rounds = [(); ROUNDS].map(|()| jobs.map(time));
    [0, 1].map(|job| rounds.select_nth_unstable_by_key(ROUNDS / 2, |round| round[job]).1[job])
}

/// The most MiB that any child has held so far.
fn peak_memory() -> f64 {
    getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() as f64 / 1024.0
}

fn main() -> ExitCode {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = directory.path().join("exec.jsonl");
    let logs = [
        ("control plane", control_plane as fn(u32) -> String),
        ("one failure", one_failure),
        ("ever new paths", ever_new_paths),
    ];
    println!("{LINES} lines     size  --summary   jq empty  ratio  peak memory so far");
    let mut is_met = true;
    for (name, event) in logs {
        write_log(&path, event);
        let [summary, jq] = medians([summarise, parse_with_jq], &path);
        let (size, peak) = (path.metadata().unwrap().len() >> 20, peak_memory());
        let ratio = summary.div_duration_f64(jq);
        println!("{name:14}{size:4} MiB{summary:>11.2?}{jq:>11.2?}{ratio:7.2}  {peak:.1} MiB");
        is_met &= ratio <= MAX_TIME_RATIO && peak / size as f64 <= MAX_MEMORY_RATIO;
    }
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
