//! `execfs log --summary` on a million lines: its time, and the most memory that it holds.
//!
//! `cargo bench --bench log` exits 1 if the first log takes over 2 s, or any takes over 30 MiB.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

const LINES: u32 = 1_000_000;
const ROUNDS: usize = 5;
const MAX_TIME: Duration = Duration::from_secs(2);
const MAX_MIB: f64 = 30.0;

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

fn read_plainly(path: &Path) {
    let (mut file, mut buffer) = (File::open(path).unwrap(), vec![0; 256 << 10]);
    while file.read(&mut buffer).unwrap() > 0 {}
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

/// The processor time of all children so far, and the most MiB that any has held.
fn children() -> (Duration, f64) {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    let micros = (usage.user_time() + usage.system_time()).num_microseconds();
    (Duration::from_micros(micros as u64), usage.max_rss() as f64 / 1024.0)
}

fn main() -> ExitCode {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = directory.path().join("exec.jsonl");
    let logs = [
        ("control plane", control_plane as fn(u32) -> String, MAX_TIME),
        ("one failure", one_failure, Duration::MAX),
        ("ever new paths", ever_new_paths, Duration::MAX),
    ];
    println!("{LINES} lines     size  --summary  its CPU  plain read  ratio  peak memory so far");
    let mut is_met = true;
    for (name, event, limit) in logs {
        write_log(&path, event);
        let (before, _) = children();
        let [summary, plain] = medians([summarise, read_plainly], &path);
        let (after, peak) = children();
        let cpu = (after - before) / ROUNDS as u32;
        let (size, ratio) = (path.metadata().unwrap().len() >> 20, summary.div_duration_f64(plain));
        println!(
            "{name:14}{size:4} MiB{summary:>11.2?}{cpu:>9.2?}{plain:>12.0?}{ratio:7.1}  {peak:.1} MiB"
        );
        is_met &= summary < limit && peak < MAX_MIB;
    }
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
