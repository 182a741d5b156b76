//! What the daemon itself uses.

use std::fs;
use std::time::Duration;

use crate::report::Report;
use crate::sides::{Side, install_go_driver, run, time};
use crate::support::supervisor::Supervisor;
use crate::support::*;

/// The daemon and its courier.
fn processes(mount: &Mount) -> Vec<u32> {
    let children = thread_files(mount.daemon.id(), "children").collect::<String>();
    children.split_whitespace().map(|pid| pid.parse().unwrap()).chain([mount.daemon.id()]).collect()
}

fn field(text: &str, name: &str) -> f64 {
    text.lines()
        .find_map(|line| line.strip_prefix(name))
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

fn mebibytes(pid: u32, name: &str) -> f64 {
    field(&fs::read_to_string(format!("/proc/{pid}/status")).unwrap(), name) / 1024.0
}

fn sum_of_threads(mount: &Mount, file: &str, name: &str) -> f64 {
    processes(mount)
        .into_iter()
        .flat_map(|pid| thread_files(pid, file))
        .map(|text| field(&text, name))
        .sum()
}

pub fn requests(mount: &Mount) -> f64 {
    mount.status()["requests"].as_f64().unwrap()
}

/// The courier runs the same binary, so only its own pages are added. The journals are in tmpfs.
pub fn note(report: &mut Report, when: &str, mount: &Mount) {
    let resident =
        |pid| mebibytes(pid, if pid == mount.daemon.id() { "VmRSS:" } else { "RssAnon:" });
    let journals = field(&sh(&format!("du -sk {}", run_directory(&mount.point).display())), "");
    report.figure(
        &format!("Memory {when}"),
        processes(mount).into_iter().map(resident).sum(),
        "MiB",
    );
    report.figure(&format!("State in /run {when}"), journals / 1024.0, "MiB");
    report.figure(&format!("Descriptors {when}"), mount.descriptors() as f64, "");
}

pub fn measure(report: &mut Report) {
    const EXECS: usize = 2000;
    install_go_driver(DRIVER);
    let side = Side::execfs("execfs", &[]);
    let (mount, driver) = (side.execfs.as_ref().unwrap(), side.root.join(DRIVER));
    side.as_caller(|| run(&driver));
    let cpu = || sum_of_threads(mount, "schedstat", "");
    let (requests_before, cpu_before) = (requests(mount), cpu());
    side.as_caller(|| (0..EXECS).for_each(|_| run(&driver)));
    report.figure("Daemon's CPU time per exec", (cpu() - cpu_before) / 1000.0 / EXECS as f64, "µs");
    report.figure("FUSE requests per exec", (requests(mount) - requests_before) / EXECS as f64, "");

    std::thread::sleep(Duration::from_secs(3));
    let wake_ups = || sum_of_threads(mount, "status", "voluntary_ctxt_switches:");
    let before = wake_ups();
    std::thread::sleep(Duration::from_secs(10));
    report.figure("Wake-ups in 10 idle seconds", wake_ups() - before, "");
    note(report, "when idle", mount);
    side.check_log(EXECS + 1);
    takeovers(report);
}

/// The pause is the longest that a caller waits for an answer, from the signal on.
fn takeovers(report: &mut Report) {
    let milliseconds = |duration: Duration| duration.as_secs_f64() * 1000.0;
    let mut supervisor = None;
    report.figure(
        "Time to mount",
        milliseconds(time(|| supervisor = Some(Supervisor::start(&[])))),
        "ms",
    );
    let mut supervisor = supervisor.unwrap();
    for (name, replace) in
        [("restart", Supervisor::restart as fn(&mut Supervisor)), ("crash", Supervisor::crash)]
    {
        let mut pause = || {
            let mut longest = Duration::ZERO;
            meanwhile(
                || longest = longest.max(time(|| _ = rustix::fs::statfs("mnt").unwrap())),
                || replace(&mut supervisor),
            );
            longest
        };
        let mut pauses: Vec<_> = (0..21).map(|_| pause()).collect();
        pauses.sort();
        report.figure(&format!("Pause at a {name}, median"), milliseconds(pauses[10]), "ms");
        report.figure(&format!("Pause at a {name}, longest"), milliseconds(pauses[20]), "ms");
    }
}

/// 50 callers make 100,000 execs. Each must get both of its lines, within 16 MiB of memory.
pub fn crowd(report: &mut Report) {
    const CALLERS: usize = 50;
    const EXECS: usize = 100_000;
    put(scratch("source").join(DRIVER), 0o550, fs::read(compile("retry", &[])).unwrap());
    let side = Side::execfs("execfs", &[]);
    let (mount, driver) = (side.execfs.as_ref().unwrap(), side.root.join(DRIVER));
    let call = || side.as_caller(|| (0..EXECS / CALLERS).for_each(|_| run(&driver)));
    std::thread::scope(|scope| (0..CALLERS).for_each(|_| drop(scope.spawn(call))));

    let peak = |pid| mebibytes(pid, if pid == mount.daemon.id() { "VmHWM:" } else { "RssAnon:" });
    let memory: f64 = processes(mount).into_iter().map(peak).sum();
    report.figure("Most memory during 100,000 execs by 50 callers", memory, "MiB");
    let log = mount.log.to_str().unwrap().to_owned();
    side.check_log(EXECS);
    let lines = execfs(&["log", "--json", "--file", &log]).stdout;
    assert_eq!(lines.matches(r#""event":"exit""#).count(), EXECS);
    assert!(memory <= 16.0, "{memory} MiB");
}

/// A million execs and 10,000 reinstalls, half through the mount and half in the source.
pub fn soak(report: &mut Report) {
    let program = fs::read(compile("retry", &[])).unwrap();
    put(scratch("source").join(DRIVER), 0o550, &program);
    let side = Side::execfs("execfs", &[]);
    let (mount, driver) = (side.execfs.as_ref().unwrap(), side.root.join(DRIVER));
    for tenth in 1..=10 {
        for round in 0..1000 {
            let directory = if round % 2 == 0 { side.root.clone() } else { scratch("source") };
            put(directory.join("nodeagent~uds/.uds"), 0o550, &program);
            fs::rename(directory.join("nodeagent~uds/.uds"), directory.join(DRIVER)).unwrap();
            side.as_caller(|| {
                std::thread::scope(|scope| {
                    (0..2).for_each(|_| drop(scope.spawn(|| (0..50).for_each(|_| run(&driver)))))
                })
            });
        }
        if [1, 5, 10].contains(&tenth) {
            let when = format!("after {} execs", tenth * 100_000);
            note(report, &when, mount);
            // The kernel evicts pages of the binary as it likes, which could hide a leak.
            let own = processes(mount).into_iter().map(|pid| mebibytes(pid, "RssAnon:"));
            report.figure(&format!("Heap and stacks {when}"), own.sum(), "MiB");
        }
    }
    wait_until("a million lines", || {
        mount.status()["counters"]["outcomes"]["started"] == 1_000_000
    });
    assert_eq!(mount.status()["counters"]["lost"], 0);
}
