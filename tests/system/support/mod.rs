//! What the tests share: files, users, commands and a running daemon.

pub mod cgroup;
pub mod consumer;
pub mod container;
pub mod kubernetes;
pub mod manual;
mod mount;
pub mod node;
pub mod supervisor;
pub mod systemd;
pub mod trace;
pub mod watcher;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub use mount::{Mount, daemon_status, grant, run_directory};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use serde_json::Value;

pub const NOBODY: u32 = 65534;
/// A user that no grant names.
pub const STRANGER: u32 = 1234;
pub const DRIVER: &str = "nodeagent~uds/uds";
pub const SCRIPT: &str =
    "#!/bin/sh\necho '{\"status\":\"Success\",\"capabilities\":{\"attach\":false}}'\n";

/// A path in the test's own directory.
pub fn scratch(name: impl AsRef<Path>) -> PathBuf {
    std::env::current_dir().unwrap().join(name)
}

/// Writes a file, and the directories above it.
pub fn put(path: impl AsRef<Path>, mode: u32, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    chmod(path, mode);
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Polls until `check` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

/// Runs `work`, and whatever it spawns, with this uid, the same gid and no capabilities.
pub fn as_user<T: Send>(uid: u32, work: impl FnOnce() -> T + Send) -> T {
    as_ids(uid, uid, &[], work)
}

pub fn as_ids<T: Send>(uid: u32, gid: u32, groups: &[u32], work: impl FnOnce() -> T + Send) -> T {
    let in_thread = || {
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        rustix::thread::set_thread_groups(
            &groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>(),
        )
        .unwrap();
        rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
        rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(in_thread).join().unwrap())
}

/// One real execve of `path init`: how the driver ended, or what the kernel answered.
pub fn exec(path: impl AsRef<Path>) -> Result<ExitStatus, Errno> {
    let status = Command::new(path.as_ref())
        .arg("init")
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status();
    status.map_err(errno)
}

/// Whether `uid` can run `path` to a successful end, or the error that it gets.
pub fn exec_as(uid: u32, path: impl AsRef<Path> + Send) -> Result<bool, Errno> {
    as_user(uid, || exec(path)).map(|status| status.success())
}

pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap()
}

/// As the log spells it.
pub fn errno_name(errno: Errno) -> String {
    format!("{:?}", nix::errno::Errno::from_raw(errno.raw_os_error()))
}

/// Stops a process, and returns once every one of its threads has stopped.
pub fn freeze(pid: u32) {
    sh(&format!("kill -STOP {pid}"));
    wait_until("the process to stop", || {
        thread_files(pid, "status").all(|status| status.contains("State:\tT"))
    });
}

/// What is in the file `name` of each thread of a process.
pub fn thread_files(pid: u32, name: &str) -> impl Iterator<Item = String> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    tasks.filter_map(move |task| fs::read_to_string(task.path().join(name)).ok())
}

pub fn courier_of(daemon: u32) -> u32 {
    child_of(daemon, "courier")
}

/// The child process that runs `execfs COMMAND`.
pub fn child_of(daemon: u32, command: &str) -> u32 {
    let runs_it = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains(command))
    };
    wait_for(command, || {
        thread_files(daemon, "children").filter_map(|pid| pid.trim().parse().ok()).find(runs_it)
    })
}

/// Builds a static program from `tests/fixtures/NAME.c`, in the test's directory.
pub fn compile(name: &str, options: &[&str]) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/{name}.c"));
    finish(Command::new("cc").args(["-static", "-o", name]).args(options).arg(source)).exits(0);
    scratch(name)
}

/// A real program that succeeds.
pub fn program() -> Vec<u8> {
    fs::read("/bin/true").unwrap()
}

/// How many rounds to run of a test that repeats something: fewer under emulation.
pub fn rounds(full: usize) -> usize {
    full.div_ceil(std::env::var("EXECFS_TEST_SLOWDOWN").map_or(1, |factor| factor.parse().unwrap()))
}

/// Keeps what this thread opens from the children of other threads. Their copy of a file that is
/// open for writing would make it busy, and closing that copy would wait for the daemon.
pub fn keep_descriptors_private() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_FILES).unwrap();
}

/// Runs `background` over and over on another thread, for as long as `work` takes.
pub fn meanwhile<T>(mut background: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    let (_working, done) = std::sync::mpsc::channel::<()>();
    std::thread::scope(move |scope| {
        let _working = _working;
        scope.spawn(move || {
            while done.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
                background();
            }
        });
        work()
    })
}

/// The binary under test.
pub fn binary() -> PathBuf {
    std::env::var_os("EXECFS").map_or(env!("CARGO_BIN_EXE_execfs").into(), PathBuf::from)
}

/// What a finished command left.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\nstdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    /// Checks that `words` are on stdout or stderr.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(
            self.stdout.contains(words) || self.stderr.contains(words),
            "no {words:?} in\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

pub fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

pub fn execfs(arguments: &[&str]) -> Finished {
    finish(Command::new(binary()).args(arguments))
}

/// As `uid`, from a copy: the build directory may be closed to that user.
pub fn execfs_as(uid: u32, arguments: &[&str]) -> Finished {
    fs::copy(binary(), "execfs").unwrap();
    as_user(uid, || finish(Command::new("./execfs").args(arguments)))
}

/// Runs a shell script that must succeed, and returns its output.
#[track_caller]
pub fn sh(script: &str) -> String {
    finish(Command::new("sh").args(["-ec", script])).exits(0).stdout
}

/// The whole lines of a log.
pub fn log_lines(path: impl AsRef<Path>) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap_or_default();
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Whether execfs is mounted at `path`, dead or alive.
pub fn is_mounted(path: impl AsRef<Path>) -> bool {
    let entry = format!(" {} fuse.execfs ", scratch(path).display());
    fs::read_to_string("/proc/self/mounts").unwrap().contains(&entry)
}

/// Holds up each `call` of process `pid` for so many microseconds, until the tracer is killed.
pub fn delay(pid: u32, call: &str, microseconds: u32) -> std::process::Child {
    trace_with(
        pid,
        &[&format!("--trace={call}"), &format!("--inject={call}:delay_exit={microseconds}")],
    )
}

pub fn trace_with(pid: u32, options: &[&str]) -> std::process::Child {
    let tracer = Command::new("strace")
        .args(["-fqq", "-o/dev/null", "-p", &pid.to_string()])
        .args(options)
        .spawn()
        .unwrap();
    wait_until("strace to attach", || {
        thread_files(pid, "status").all(|status| !status.contains("TracerPid:\t0\n"))
    });
    tracer
}

/// execfs, with strace doing `what` to each of its system calls named `call`.
pub fn tampered(call: &str, what: &str) -> Command {
    let (mut command, trace, inject) =
        (Command::new("strace"), format!("--trace={call}"), format!("--inject={call}:{what}"));
    command.args(["-Dfqq", "--seccomp-bpf", "-o/dev/null", &trace, &inject]).arg(binary());
    command
}

pub fn is_in_syscall(pid: u32, number: libc::c_long) -> bool {
    thread_files(pid, "syscall").any(|line| line.starts_with(&format!("{number} ")))
}
