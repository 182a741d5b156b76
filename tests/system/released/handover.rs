//! The binary under test takes over from the state that a released daemon left.
//!
//! It gets the saved INIT request, and must give the saved reply. If these tests fail after an
//! update of fuser, that update would drop every mount on an upgrade.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::UNIX_EPOCH;

use command_fds::{CommandFdExt, FdMapping};
use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};
use serde_json::{Value, json};

use super::golden::{self, Release};
use super::kernel::Kernel;
use crate::runner::{Need, Test};
use crate::support::supervisor::Supervisor;
use crate::support::*;

suite! {
    [Root] nodes_handles_drivers_and_grants_survive, a_crash_has_the_kernel_resend,
        a_crash_without_resend_fails_the_requests_under_way, a_released_daemon_is_understood;
    [Root, Linux(6, 15)] a_running_driver_gets_its_exit_line;
}

/// In a test's name: the mount has a narrowed grant, so the state has version 2.
const NARROWED: &str = "::narrowed";

pub fn tests_of(release: Release) -> Vec<Test> {
    let recorder =
        || Test { name: "released::handover::record".into(), needs: &[Need::Root], body: record };
    let plain = || if golden::is_recording() { vec![recorder()] } else { tests() };
    let narrowed = plain().into_iter().map(|test| Test { name: test.name + NARROWED, ..test });
    match release {
        Release::V1 => plain(),
        Release::V2 => plain().into_iter().chain(narrowed).collect(),
    }
}

fn is_narrowed() -> bool {
    std::env::args().any(|argument| argument.contains(NARROWED))
}

/// The golden name of a file of this test's handover.
fn saved(file: &str) -> String {
    format!("{}/{file}", if is_narrowed() { "handover-narrowed" } else { "handover" })
}

const FILES: [&str; 6] = ["state.json", "mount.json", "nodes", "handles", "drivers", "progress"];
/// What the kernel has looked up, and the drivers.
const PATHS: [&str; 9] = [
    "",
    "data",
    "data/open",
    "data/deleted",
    "acme~cifs",
    "acme~cifs/cifs",
    "acme~nfs/nfs",
    "acme~old/old",
    "acme~wait/wait",
];
/// No real connection has this device, so a daemon that gives up can abort none.
const MINOR: u32 = (1 << 20) - 1;
const RUN_DIRECTORY: &str = "/run/execfs/0:1048575";

fn make_source() {
    for driver in ["acme~cifs/cifs", "acme~nfs/nfs", "acme~old/old"] {
        put(Path::new("source").join(driver), 0o550, SCRIPT);
    }
    put("source/acme~wait/wait", 0o755, "#!/bin/sh\nread -r line; exit 7\n");
    put("source/data/open", 0o644, "still open");
    put("source/data/deleted", 0o644, "deleted");
    sh("touch -d @1700000000 source/*/*; mkdir mnt");
}

/// Major, minor, inode number and birth time: how the journals identify a file.
fn identity(path: &str) -> [u64; 4] {
    let file = fs::metadata(Path::new("source").join(path)).unwrap();
    let birth =
        file.created().map_or(0, |time| time.duration_since(UNIX_EPOCH).unwrap().as_nanos());
    let (major, minor) = (rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
    [major.into(), minor.into(), file.ino(), birth as u64]
}

/// Has the release hand a real mount over, and notes what the kernel and systemd held.
fn record() {
    golden::enter_neutral_host();
    make_source();
    put("source/acme~gone/gone", 0o550, SCRIPT);
    grant(&["acme~cifs/cifs"]);
    if is_narrowed() {
        sh("echo >>policy.toml; echo \"pods = ['kube-system/manager-*']\" >>policy.toml");
    }
    let mut supervisor = Supervisor::start(&["--config", "policy.toml"]);
    supervisor.restart();
    // Enough requests for `progress` to be written.
    (0..20_000).for_each(|_| _ = rustix::fs::statfs("mnt").unwrap());
    let file = |path| {
        let node = fs::metadata(Path::new("mnt").join(path)).unwrap().ino();
        (path, json!({"node": node, "identity": identity(path)}))
    };
    let files: Value = PATHS.into_iter().map(file).collect();
    sh("cat mnt/acme~cifs/cifs; rm -r source/acme~gone");
    let _open = File::options().read(true).write(true).open("mnt/data/open").unwrap();
    let _deleted = File::open("mnt/data/deleted").unwrap();
    fs::remove_file("mnt/data/deleted").unwrap();
    // Through env, so that the caller's program is the same on every machine.
    let mut running =
        Command::new("env").arg("mnt/acme~wait/wait").stdin(Stdio::piped()).spawn().unwrap();
    supervisor.wait_for(1, "exec");
    supervisor.wait_for(1, "change");
    let directory = run_directory(&scratch("mnt"));
    let converse = |request| {
        let mut control = UnixStream::connect(directory.join("control")).unwrap();
        writeln!(control, "{request}").unwrap();
        (request, serde_json::from_reader::<_, Value>(control).unwrap())
    };
    let replies = [r#""status""#, r#""reload""#].into_iter().map(converse).collect();
    golden::record_json(&saved("control.json"), &replies);
    // The daemon does not write through a symlink, so the next line stays in the backlog.
    fs::remove_file("exec.jsonl").unwrap();
    symlink("absent", "exec.jsonl").unwrap();
    as_user(STRANGER, || sh("! env mnt/acme~cifs/cifs init"));
    supervisor.end(Signal::USR2);

    // Mostly holes.
    let backlog = supervisor.stored("backlog");
    let backlog = File::open(format!("/proc/self/fd/{}", backlog.as_raw_fd())).unwrap();
    let mut compressed = Vec::new();
    io::copy(&mut GzEncoder::new(backlog, Compression::best()), &mut compressed).unwrap();
    golden::record(&saved("backlog.gz"), compressed);
    for file in FILES {
        golden::record(&saved(file), fs::read(directory.join(file)).unwrap());
    }
    // Only the journal tells which handle the kernel was given for a node.
    type Opening = ((u64, i32, u32, u32), Option<u32>);
    let (journal, mut handles) = (golden::read(&saved("handles")), json!({}));
    let mut rest = &journal[..];
    while let Ok(((handle, opening), after)) =
        postcard::take_from_bytes::<(u64, Option<Opening>)>(rest)
    {
        if let Some(((node, ..), _)) = opening {
            handles[node.to_string()] = json!(handle);
        }
        rest = after;
    }
    let held = json!({"files": files, "handles": handles, "store": supervisor.stored_names()});
    golden::record_json(&saved("held.json"), &held);
    supervisor.empty_store();
    running.kill().unwrap();
    running.wait().unwrap();
}

/// A journal, with the identity of each file replaced by that of its copy here.
fn with_local_inodes(journal: &str, held: &Value) -> Vec<u8> {
    let mut bytes = golden::read(&saved(journal));
    // `drivers` has no device.
    let skipped = if journal == "drivers" { 2 } else { 0 };
    let encode = |identity: [u64; 4]| -> Vec<u8> {
        identity[skipped..].iter().flat_map(|it| postcard::to_stdvec(it).unwrap()).collect()
    };
    for path in PATHS {
        let old = encode(serde_json::from_value(held["files"][path]["identity"].clone()).unwrap());
        let places: Vec<_> = memchr::memmem::rfind_iter(&bytes, &old).collect();
        for place in places {
            bytes.splice(place..place + old.len(), encode(identity(path)));
        }
    }
    bytes
}

fn restore_backlog() -> OwnedFd {
    let mut backlog = File::from(memfd_create("backlog", MemfdFlags::CLOEXEC).unwrap());
    io::copy(&mut GzDecoder::new(&golden::read(&saved("backlog.gz"))[..]), &mut backlog).unwrap();
    backlog.into()
}

fn restore_mount_json() {
    let mut mount = golden::json(&saved("mount.json"));
    mount["device"]["minor"] = json!(MINOR);
    put(Path::new(RUN_DIRECTORY).join("mount.json"), 0o644, mount.to_string());
}

struct Successor {
    kernel: Kernel,
    held: Value,
    /// Stands for the driver that was running. It exits when its input is closed.
    running: Child,
    _daemon: Child,
}

impl Successor {
    /// `meanwhile` may change the source and `state.json`, while no daemon runs.
    fn start(meanwhile: impl FnOnce(&mut Value)) -> Self {
        golden::enter_neutral_host();
        let held = golden::json(&saved("held.json"));
        make_source();
        let restore = |file, bytes| put(Path::new(RUN_DIRECTORY).join(file), 0o600, bytes);
        for journal in ["nodes", "drivers"] {
            restore(journal, with_local_inodes(journal, &held));
        }
        for file in ["handles", "progress"] {
            restore(file, golden::read(&saved(file)));
        }
        restore_mount_json();

        let (kernel, connection) = Kernel::new();
        let running = Command::new("source/acme~wait/wait").stdin(Stdio::piped()).spawn().unwrap();
        let locate =
            |path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();
        let stored = |name: &Value| -> (String, OwnedFd) {
            let name = name.as_str().unwrap();
            match name.split('.').next().unwrap() {
                "fuse" => (format!("fuse.0.{MINOR}"), connection.try_clone().unwrap()),
                "source" => (name.into(), locate("source")),
                "backlog" => (name.into(), restore_backlog()),
                "node" => (name.into(), locate("source/data/deleted")),
                "running" => (
                    name.into(),
                    pidfd_open(Pid::from_child(&running), PidfdFlags::empty()).unwrap(),
                ),
                _ => panic!("{name} is in the store"),
            }
        };
        let (names, fds): (Vec<_>, Vec<_>) =
            held["store"].as_array().unwrap().iter().map(stored).unzip();
        fs::remove_file("source/data/deleted").unwrap();
        // With no policy to read, the grants can only come from the state.
        put(scratch("policy.toml"), 0o644, "[[grant");
        let mut state = golden::json(&saved("state.json"));
        meanwhile(&mut state);
        restore("state.json", state.to_string().into());

        let mappings =
            fds.into_iter().zip(3..).map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd });
        let daemon = Command::new("sh")
            .args(["-c", r#"LISTEN_PID=$$ exec "$@""#, "sh"])
            .arg(binary())
            .args(["mount", "source", "mnt", "--log", "exec.jsonl", "--config", "policy.toml"])
            .env("LISTEN_FDS", names.len().to_string())
            .env("LISTEN_FDNAMES", names.join(":"))
            .fd_mappings(mappings.collect())
            .unwrap()
            .spawn()
            .unwrap();
        Self { kernel, held, running, _daemon: daemon }
    }

    fn node(&self, path: &str) -> u64 {
        self.held["files"][path]["node"].as_u64().unwrap()
    }

    /// The node of a file that has been opened, and its handle.
    fn opened(&self, path: &str) -> (u64, u64) {
        let node = self.node(path);
        (node, self.held["handles"][node.to_string()].as_u64().unwrap())
    }
}

/// These `fields` of each line for `event`, once there are `count`.
fn logged(count: usize, event: &str, fields: &[&str]) -> Value {
    wait_for(&format!("{count} {event} lines"), || {
        let lines = log_lines("exec.jsonl").into_iter().filter(|line| line["event"] == event);
        let mut lines: Vec<Value> =
            lines.map(|line| fields.iter().map(|field| line[field].clone()).collect()).collect();
        lines.sort_by_key(Value::to_string);
        (lines.len() >= count).then(|| json!(lines))
    })
}

fn nodes_handles_drivers_and_grants_survive() {
    let mut successor = Successor::start(|_| {
        sh("chmod 500 source/acme~nfs/nfs; rm source/acme~old/old");
        put("source/acme~zfs/zfs", 0o550, SCRIPT);
    });
    let [directory, driver] = ["acme~cifs", "acme~cifs/cifs"].map(|path| successor.node(path));
    let [open, deleted, closed] =
        ["data/open", "data/deleted", "acme~cifs/cifs"].map(|path| successor.opened(path));
    let kernel = &mut successor.kernel;
    assert_eq!(kernel.size(driver), Ok(SCRIPT.len() as u64));
    assert_eq!(kernel.lookup(directory, "cifs"), Ok(driver));
    assert_eq!(kernel.read(open.0, open.1), Ok("still open".into()));
    assert_eq!(kernel.write(open.0, open.1, "STILL"), Ok(()));
    assert_eq!(fs::read_to_string("source/data/open").unwrap(), "STILL open");
    assert_eq!(kernel.read(deleted.0, deleted.1), Ok("deleted".into()));
    assert_eq!(kernel.read(closed.0, closed.1), Err(Errno::BADF));

    assert_eq!(logged(1, "start", &["takeover", "crashed"]), json!([[true, false]]));
    if Release::of_this_test() != Release::V1 {
        let unwritten = json!([["acme~cifs/cifs", STRANGER, "no-permission"]]);
        assert_eq!(logged(1, "exec", &["path", "uid", "cause"]), unwritten);
    }
    // Without the list of drivers, each one would be new.
    let changes = json!([
        ["acme~nfs/nfs", "permissions"],
        ["acme~old/old", "removed"],
        ["acme~zfs/zfs", "installed"]
    ]);
    assert_eq!(logged(3, "change", &["path", "change"]), changes);

    let status = wait_for("the control socket", || {
        let daemon = execfs(&["status", "--json"]).json()["mounts"][0]["daemon"].take();
        daemon.is_object().then_some(daemon)
    });
    let state = golden::json(&saved("state.json"));
    assert_eq!(state["version"], if is_narrowed() { 2 } else { 1 });
    let expected =
        json!({"mounted": state["mounted"], "takeovers": 2, "grants": state["config"]["grants"]});
    golden::assert_compatible("the status", &expected, &status, &[]);
}

fn a_running_driver_gets_its_exit_line() {
    let mut successor = Successor::start(|_| {});
    assert!(successor.kernel.size(successor.node("data")).is_ok());
    successor.running.wait().unwrap();
    let id = &golden::json(&saved("state.json"))["running"][0]["id"];
    assert_eq!(logged(1, "exit", &["id", "path", "status"]), json!([[id, "acme~wait/wait", 7]]));
}

fn a_crash_has_the_kernel_resend() {
    const FUSE_NOTIFY_RESEND: i32 = 7;
    let successor = Successor::start(|state| state["is_clean"] = json!(false));
    successor.kernel.receive(|message| (message.id, message.code) == (0, FUSE_NOTIFY_RESEND));
    assert_eq!(logged(1, "start", &["takeover", "crashed"]), json!([[true, true]]));
}

/// Before Linux 6.9, `progress` tells which request ids may be waiting.
fn a_crash_without_resend_fails_the_requests_under_way() {
    let successor = Successor::start(|state| {
        state["is_clean"] = json!(false);
        // FUSE_HAS_RESEND is the top bit of the first byte of `flags2`.
        let flags = &mut state["greeting"]["request"][56];
        *flags = json!(flags.as_u64().unwrap() & 0x7f);
    });
    let progress = u64::from_le_bytes(golden::read(&saved("progress")).try_into().unwrap());
    let failed = successor.kernel.receive(|message| message.id == progress + 2);
    assert_eq!(failed.code, -Errno::STALE.raw_os_error());
}

/// From the upgrade of the binary until the restart, new commands talk to the old daemon.
fn a_released_daemon_is_understood() {
    golden::enter_neutral_host();
    restore_mount_json();
    let listener = UnixListener::bind(Path::new(RUN_DIRECTORY).join("control")).unwrap();
    std::thread::spawn(move || {
        let replies = golden::json(&saved("control.json"));
        for mut stream in listener.incoming().flatten() {
            if let Some(Ok(request)) = BufReader::new(&stream).lines().next() {
                _ = writeln!(stream, "{}", replies[request]);
            }
        }
    });
    let status = execfs(&["status", "--json"]).json();
    let daemon = &status["mounts"][0]["daemon"];
    let expected = json!({"takeovers": 1, "counters": {"outcomes": {"started": 1}}});
    golden::assert_compatible("the status", &expected, daemon, &[]);
    assert_eq!(execfs(&["reload", "--json"]).exits(0).json()["grants"], 1);
}
