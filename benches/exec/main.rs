//! execfs against the bare directory and the other FUSE filesystems, interleaved in one run.
//!
//! usage: cargo bench --bench exec -- [--json] [--soak] [WORD...]
//!
//! A word picks the parts with that in their name. `EXECFS_BESIDE`, a list like `PATH`, names other
//! builds to measure in place of the peers. `docs/performance.md` has the method.

mod footprint;
mod pod;
mod report;
#[allow(dead_code, unused_macros)]
#[path = "../../tests/system/runner.rs"]
mod runner;
mod scale;
mod sides;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/system/support/mod.rs"]
mod support;
mod workloads;

use std::env;
use std::process::{Command, ExitCode};

use report::Report;
use support::{chmod, finish, scratch, sh};

const INSIDE: &str = "--inside";

type Part = (&'static str, fn(&mut Report));

const PARTS: &[Part] = &[
    ("go", workloads::go_driver),
    ("shell", workloads::shell_driver),
    ("idle", workloads::after_idleness),
    ("failures", workloads::failures),
    ("probe", workloads::probe),
    ("callers", workloads::many_callers),
    ("install", workloads::install),
    ("files", scale::files),
    ("grants", scale::grants),
    ("footprint", footprint::measure),
    ("crowd", footprint::crowd),
    ("pod", pod::measure),
    // Last, since it moves this process to another cgroup.
    ("narrowed", workloads::narrowed_grant),
];

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
    if has(pod::ON_NODE) {
        pod::on_node();
        return ExitCode::SUCCESS;
    }
    if !has(INSIDE) {
        return isolate(&arguments);
    }
    sh("mount -t tmpfs -o mode=755 tmpfs /run");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/exec/driver.go");
    finish(Command::new("go").args(["build", "-o", "go-driver", source]).env("CGO_ENABLED", "0"))
        .exits(0);

    let words: Vec<_> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    let is_picked =
        |(name, _): &Part| words.is_empty() || words.iter().any(|word| name.contains(*word));
    let parts = if has("--soak") {
        vec![("soak", footprint::soak as fn(&mut Report))]
    } else {
        PARTS.iter().copied().filter(is_picked).collect()
    };
    let (mut report, top) = (Report::default(), scratch(""));
    for (name, part) in parts {
        eprintln!("measuring: {name}");
        std::fs::create_dir(top.join(name)).unwrap();
        env::set_current_dir(top.join(name)).unwrap();
        part(&mut report);
    }
    if has("--json") {
        report.print_json()
    } else {
        report.print()
    }
    ExitCode::SUCCESS
}

/// Runs again in namespaces of its own, so that no mount and no process is left behind.
fn isolate(arguments: &[String]) -> ExitCode {
    if !rustix::process::geteuid().is_root() || Command::new("go").arg("version").output().is_err()
    {
        eprintln!("skipped: this benchmark needs root, and Go to build its driver");
        return ExitCode::SUCCESS;
    }
    let directory =
        tempfile::Builder::new().prefix("execfs-bench.").tempdir_in("/var/tmp").unwrap();
    chmod(&directory, 0o755);
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
        .arg(env::current_exe().unwrap());
    let status = command.arg(INSIDE).args(arguments).current_dir(&directory).status().unwrap();
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
