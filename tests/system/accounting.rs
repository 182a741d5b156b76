//! Each exec has exactly one line, or is counted as lost, whatever happens to the daemon.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, fs};

use fastrand::Rng;
use rustix::io::Errno;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::supervisor::Supervisor;
use crate::support::*;

suite! {
    [Root] a_crowd_gets_one_line_each, an_exec_is_logged_with_no_descriptor_left,
        records_outlive_a_stop_with_a_full_disk, a_killed_writer_is_replaced,
        an_exec_that_walks_its_path_twice_gets_one_line, a_file_that_comes_and_goes_gets_true_lines;
    [Root, Tool("setfacl"), Architecture("x86_64")] an_exec_is_logged_if_the_acl_is_too_long;
    [Root, Tool("strace")] an_exec_is_logged_if_the_acl_cannot_be_read;
    [Root, Tool("strace"), Tool("setfacl")] an_exec_ends_as_its_line_says_although_the_file_changes;
    [Root, Linux(6, 15)] a_driver_that_runs_through_a_crash_gets_its_exit_line_or_is_counted;
    [Root, Linux(6, 15), Tool("mkfs.ext4"), Tool("fsfreeze")] random_faults;
}

fn install() {
    put(scratch("source").join(DRIVER), 0o550, program());
}

fn lost(lines: &[Value]) -> usize {
    lines.iter().filter_map(|line| line["count"].as_u64()).sum::<u64>() as usize
}

/// A missing file whose line takes over 16 KiB.
fn long_path() -> String {
    vec!["\x01".repeat(250); 12].join("/")
}

/// More callers than may wait for an inspection, each of which sends three requests.
fn a_crowd_gets_one_line_each() {
    const CROWD: usize = 600;
    put("source/a/true", 0o755, program());
    put("source/a/script", 0o755, format!("#!{}\n", scratch("mnt/a/true").display()));
    symlink("script", "source/a/link").unwrap();
    let mount = Mount::beside(&[]);
    assert_eq!(exec_as(NOBODY, "mnt/a/link"), Ok(true));
    mount.freeze();
    std::thread::scope(|scope| {
        for _ in 0..CROWD {
            scope.spawn(|| assert_eq!(exec_as(NOBODY, "mnt/a/link"), Ok(true)));
        }
        let callers = || {
            let children = thread_files(std::process::id(), "children");
            children.filter(|pids| !pids.is_empty()).count()
        };
        wait_until("the crowd", || callers() > CROWD);
        mount.signal(Signal::CONT);
    });
    assert_eq!(mount.stop().len(), CROWD + 1);
}

fn an_exec_is_logged_with_no_descriptor_left() {
    install();
    let mount = Mount::beside(&[]);
    let limit = |files| sh(&format!("prlimit --pid {} --nofile={files}:", mount.daemon.id()));
    limit(3);
    assert_eq!(fs::metadata(mount.path(DRIVER)).map_err(errno).err(), Some(Errno::MFILE));
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Err(Errno::MFILE));
    mount.wait_for(1, "exec");
    limit(1024);
    let [line] = &mount.stop()[..] else { panic!("not one exec line") };
    assert_eq!(json!([line["uid"], line["errno"]]), json!([NOBODY, "EMFILE"]));
}

/// The kernel takes one page of it, and tmpfs stores more.
fn an_exec_is_logged_if_the_acl_is_too_long() {
    sh("mkdir source; mount -t tmpfs none source");
    put("source/a/true", 0o555, program());
    sh("seq -f u:%g:rx 3000 3600 | setfacl -M- source/a/true");
    let mount = Mount::beside(&[]);
    assert_eq!(exec_as(STRANGER, "mnt/a/true"), Err(Errno::TOOBIG));
    let [line] = &mount.stop()[..] else { panic!("not one exec line") };
    assert_eq!(json!([line["path"], line["errno"]]), json!(["a/true", "E2BIG"]));
    assert!(line["detail"].as_str().unwrap().contains("ACL of a/true"), "{line}");
}

fn an_exec_is_logged_if_the_acl_cannot_be_read() {
    put("source/a/true", 0o555, program());
    let mount = Mount::beside(&[]);
    // The kernel then has the attributes, and for their owner it has not needed an ACL.
    fs::metadata("mnt/a/true").unwrap();
    let mut strace = trace_with(mount.daemon.id(), &["-e", "inject=statx:error=EIO"]);
    assert_eq!(exec_as(STRANGER, "mnt/a/true"), Err(Errno::IO));
    sh(&format!("kill {}", strace.id()));
    strace.wait().unwrap();
    let [line] = &mount.stop()[..] else { panic!("not one exec line") };
    assert_eq!(json!([line["path"], line["errno"]]), json!(["a/true", "EIO"]));
}

fn records_outlive_a_stop_with_a_full_disk() {
    const FLOOD: usize = 300;
    sh("mkdir disk; mount -t tmpfs -o size=8m,mode=755 tmpfs disk");
    let start = || Mount::start_logging(Command::new(binary()), "source", "mnt", "disk/log", &[]);
    let mount = start();
    sh("cat /dev/zero >disk/filler 2>/dev/null || true");
    let path = mount.path(long_path());
    as_user(STRANGER, || (0..FLOOD).for_each(|_| assert_eq!(exec(&path), Err(Errno::NOENT))));
    assert_eq!(mount.stop().len(), 0);
    sh("rm disk/filler");
    start().stop();
    let written = start().stop().len();
    assert!(written < FLOOD && written + lost(&log_lines("disk/log")) == FLOOD, "{written}");
}

fn a_killed_writer_is_replaced() {
    let mount = Mount::beside(&[]);
    sh(&format!("kill -KILL {}", child_of(mount.daemon.id(), "log-writer")));
    assert_eq!(exec_as(NOBODY, "mnt/a/absent"), Err(Errno::NOENT));
    mount.wait_for(1, "exec");
    assert_eq!(mount.events("start").len(), 1);
    assert_eq!(mount.stop().len(), 1);
}

/// A new daemon has no descriptor for a replaced file whose name the kernel has cached. The daemon
/// replies ESTALE, and the kernel reads the symlink again.
fn an_exec_that_walks_its_path_twice_gets_one_line() {
    put("source/a/true", 0o755, program());
    put("source/a/script", 0o755, format!("#!{}\n", scratch("mnt/a/link").display()));
    symlink("true", "source/a/link").unwrap();
    let mut supervisor = Supervisor::start(&[]);
    for path in ["mnt/a/link", "mnt/a/script"] {
        fs::metadata("mnt/a/link").unwrap();
        supervisor.end(Signal::USR2);
        sh("cd source/a; cp -p true .true; mv .true true");
        std::thread::scope(|scope| {
            scope.spawn(|| assert_eq!(exec_as(NOBODY, path), Ok(true)));
            supervisor.revive();
        });
    }
    supervisor.end(Signal::TERM);
    let facts = |line: &Value| json!([line["path"], line["outcome"]]);
    assert_eq!(
        Value::from_iter(supervisor.events("exec").iter().map(facts)),
        json!([["a/link", "started"], ["a/script", "started"]])
    );
}

/// The kernel asks twice about a cached name that has gone, and it asks about a symlink before its
/// target. A file with two names is looked up for each exec, so most removals meet such requests.
fn a_file_that_comes_and_goes_gets_true_lines() {
    // So deep that the daemon does not watch it, and only the execs look it up.
    put("source/a/b/kept", 0o755, program());
    symlink("driver", "source/a/b/link").unwrap();
    let churn = || {
        fs::hard_link("source/a/b/kept", "source/a/b/driver").unwrap();
        std::thread::sleep(Duration::from_micros(fastrand::u64(..2000)));
        fs::remove_file("source/a/b/driver").unwrap();
        std::thread::sleep(Duration::from_micros(fastrand::u64(..500)));
    };
    let counts = |mut errnos: Vec<Option<String>>| {
        errnos.sort();
        Vec::from_iter(errnos.chunk_by(|a, b| a == b).map(|run| (run[0].clone(), run.len())))
    };
    for path in ["mnt/a/b/driver", "mnt/a/b/link"] {
        let mount = Mount::beside(&[]);
        let run = |_| exec_as(NOBODY, path).err().map(errno_name);
        let results = meanwhile(churn, || (0..rounds(500)).map(run).collect());
        let errno = |line: &Value| line["errno"].as_str().map(String::from);
        assert_eq!(counts(mount.stop().iter().map(errno).collect()), counts(results), "{path}");
        fs::remove_file("exec.jsonl").unwrap();
    }
}

/// The line of a failure is written before the reply. Here a file that anyone may run takes the
/// place of the old one in between, and in some rounds the daemon then dies without replying.
fn an_exec_ends_as_its_line_says_although_the_file_changes() {
    let calls = [
        ("a/refused", false, Errno::ACCESS, "EACCES"),
        ("a/refused-before-a-crash", true, Errno::ACCESS, "EACCES"),
        ("a/missing-before-a-crash", true, Errno::NOENT, "ENOENT"),
    ];
    put("source/a/refused", 0o550, program());
    put("source/a/refused-before-a-crash", 0o550, program());
    grant(&["*/*"]);
    let mut supervisor = Supervisor::start(&["--config", "policy.toml"]);
    for (number, (path, crashes, errno, _)) in (1..).zip(calls) {
        // Only replies are written with writev.
        let delay = ["--trace=writev", "--inject=writev:delay_enter=300ms"];
        let mut tracer = trace_with(supervisor.pid(), &delay);
        std::thread::scope(|scope| {
            scope.spawn(|| assert_eq!(exec_as(STRANGER, format!("mnt/{path}")), Err(errno)));
            supervisor.wait_for(number, "exec");
            if crashes {
                supervisor.end(Signal::KILL);
                put("source/a/new", 0o755, program());
                fs::rename("source/a/new", format!("source/{path}")).unwrap();
                supervisor.revive();
            } else {
                sh(&format!("setfacl -m u:{STRANGER}:rx source/{path}"));
            }
        });
        _ = tracer.kill();
        tracer.wait().unwrap();
    }
    supervisor.end(Signal::TERM);
    let facts = |line: &Value| json!([line["path"], line["errno"]]);
    assert_eq!(
        Vec::from_iter(supervisor.events("exec").iter().map(facts)),
        calls.map(|(path, _, _, errno)| json!([path, errno]))
    );
}

fn a_driver_that_runs_through_a_crash_gets_its_exit_line_or_is_counted() {
    put("source/a/driver", 0o755, "#!/bin/sh\nread -r line; exit 7");
    let mut supervisor = Supervisor::start(&[]);
    let start = |number| {
        let mut command = Command::new("mnt/a/driver");
        let driver = command.stdin(Stdio::piped()).spawn().unwrap();
        supervisor.wait_for(number, "exec");
        driver
    };
    let [mut long, mut short] = [1, 2].map(start);
    wait_until("the script to be read", || is_in_syscall(short.id(), libc::SYS_read));
    supervisor.crash();
    supervisor.restart();
    supervisor.end(Signal::KILL);
    short.kill().unwrap();
    short.wait().unwrap();
    supervisor.revive();
    long.wait().unwrap();
    supervisor.end(Signal::TERM);
    let [exit] = &supervisor.events("exit")[..] else { panic!("not one exit line") };
    assert_eq!(json!([exit["id"], exit["status"]]), json!([supervisor.events("exec")[0]["id"], 7]));
    assert_eq!(lost(&supervisor.events("lost")), 1);
}

/// Fills its share of the backlog, and is the only user who may lose lines.
const FLOODER: u32 = 4321;

/// Who runs what, and how it ends.
const CALLS: [(u32, &str, Result<bool, Errno>); 9] = [
    (NOBODY, DRIVER, Ok(true)),
    (NOBODY, "a/script", Ok(false)),
    (NOBODY, "a/link", Ok(true)),
    (NOBODY, "a/interpreted", Ok(true)),
    (NOBODY, "a/absent", Err(Errno::NOENT)),
    (NOBODY, "a/dangling", Err(Errno::NOENT)),
    (NOBODY, "a/data", Err(Errno::ACCESS)),
    (NOBODY, "a/broken", Err(Errno::NOENT)),
    (STRANGER, "a/true", Err(Errno::ACCESS)),
];

/// Scripts that begin and end a fault beside the daemon.
const FAULTS: [(&str, &str); 3] = [
    ("true", "true"),
    ("fallocate -l 1G filler || cat /dev/zero >>filler || true", "rm filler"),
    ("fsfreeze --freeze .", "fsfreeze --unfreeze ."),
];

/// Ends a fault even if the test fails: a frozen disk would keep its processes for ever.
struct Repair(&'static str);

impl Drop for Repair {
    fn drop(&mut self) {
        sh(self.0);
    }
}

/// The daemon cannot save its state meanwhile, and must have done so before the next step.
fn fill_run() {
    sh("mount -o remount,size=16m /run; cat /dev/zero >/run/filler 2>/dev/null || true");
    sh("cd source/a; cp -p true .true; mv .true true");
    execfs(&["reload"]);
    sh("rm /run/filler");
    wait_until("the saved state", || daemon_status(&scratch("mnt"))["no_takeover"].is_null());
}

/// `EXECFS_SEED`, `EXECFS_KILLS` and `EXECFS_PASSTHROUGH=0` change the run.
fn random_faults() {
    let setting = |name, usual| env::var(name).map_or(usual, |it| it.parse::<usize>().expect(name));
    let mut random = Rng::with_seed(setting("EXECFS_SEED", 0) as u64);
    let kills = setting("EXECFS_KILLS", 12);
    // The log is in the working directory.
    sh("truncate -s 96M image; mkfs.ext4 -q image; mkdir disk; mount -o loop image disk");
    env::set_current_dir("disk").unwrap();
    sh("mkdir source; mount -t tmpfs -o mode=755 tmpfs source");
    install();
    put("source/a/true", 0o550, program());
    put("source/a/script", 0o550, "#!/bin/sh\nexit 3\n");
    put("source/a/interpreted", 0o550, format!("#!{}\n", scratch("mnt/a/true").display()));
    put("source/a/broken", 0o550, "#!/absent\n");
    put("source/a/data", 0o644, "");
    sh("ln -s true source/a/link; ln -s absent source/a/dangling");
    grant(&["*/*"]);
    let mut options = vec!["--config", "policy.toml"];
    options.extend((setting("EXECFS_PASSTHROUGH", 1) == 0).then_some("--no-passthrough"));
    let mut supervisor = Supervisor::start(&options);

    let made = Mutex::new(HashMap::<String, usize>::new());
    let wrong = Mutex::new(Vec::new());
    let call = |(uid, path, expected): (u32, &str, Result<bool, Errno>)| {
        let result = exec_as(uid, scratch("mnt").join(path));
        wrong.lock().unwrap().extend((result != expected).then(|| format!("{path}: {result:?}")));
        *made.lock().unwrap().entry(path.into()).or_default() += 1;
    };
    let total = || made.lock().unwrap().values().sum::<usize>();
    // Or a slow step could let the granted user, too, fill its share of the backlog.
    let limit = AtomicUsize::new(0);
    let [first, second] = [random.fork(), random.fork()].map(|mut random| {
        let (call, total, limit) = (&call, &total, &limit);
        move || match total() < limit.load(Ordering::Relaxed) {
            true => call(random.choice(CALLS).unwrap()),
            false => std::thread::sleep(Duration::from_millis(1)),
        }
    });
    let disturb = || {
        // Each fault comes in turn, and lasts for two kills.
        for (round, (fault, repair)) in (0..kills / 2).zip(FAULTS.into_iter().cycle()) {
            sh(fault);
            let _repair = Repair(repair);
            if round == 1 {
                (0..300).for_each(|_| call((FLOODER, &long_path(), Err(Errno::NOENT))));
            }
            let mut steps = ["kill", "kill", "restart", "reload", "install", "fill /run"];
            random.shuffle(&mut steps);
            for step in steps {
                let target = total() + random.usize(..8);
                limit.store(target + 50, Ordering::Relaxed);
                wait_until("more execs", || total() >= target);
                match step {
                    "kill" => supervisor.crash(),
                    "restart" => supervisor.restart(),
                    "reload" => drop(execfs(&["reload"]).exits(0)),
                    "fill /run" => fill_run(),
                    _ => drop(sh("cd source/nodeagent~uds; cp -p uds .uds; mv .uds uds")),
                }
            }
        }
    };
    meanwhile(first, || meanwhile(second, disturb));
    wait_until("the log", || daemon_status(&scratch("mnt"))["counters"]["write_error"].is_null());
    supervisor.restart();
    supervisor.end(Signal::TERM);

    assert_eq!(*wrong.lock().unwrap(), [""; 0]);
    let lines = [log_lines("exec.jsonl.1"), log_lines("exec.jsonl")].concat();
    let events = |event: &str| Vec::from_iter(lines.iter().filter(|line| line["event"] == event));
    let (execs, exits) = (events("exec"), events("exit"));
    let mut due = total();
    for (_, path, result) in CALLS {
        let logged = || execs.iter().filter(|line| line["path"] == path);
        let count = made.lock().unwrap().get(path).copied().unwrap_or(0);
        let processes = HashSet::<_>::from_iter(logged().map(|line| &line["pid"])).len();
        assert_eq!([logged().count(), processes], [count; 2], "{path}");
        // An exec that a crash left `unknown` is followed to its exit, in case it started.
        let unknown = logged().filter(|line| line["outcome"] == "unknown").count();
        assert!(path != "a/dangling" || unknown == 0, "a crash has hidden a missing file");
        due += if result.is_ok() { count } else { unknown };
    }
    for all in [&execs, &exits] {
        assert_eq!(all.iter().map(|line| &line["id"]).collect::<HashSet<_>>().len(), all.len());
    }
    let figures = [execs.len(), exits.len(), lost(&lines)];
    eprintln!("{} execs; exec lines, exit lines, lost: {figures:?}", total());
    assert!(figures[2] > 0 && figures.iter().sum::<usize>() == due, "{figures:?} of {due}");
    assert_eq!(events("start").len(), 2 + kills / 2 * 3);
}
