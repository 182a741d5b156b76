//! Runs each test in a process of its own, and says which ones cannot run here.
//!
//! A test that needs root gets new mount and PID namespaces with an empty `/run`, so that it can
//! leave neither a mount nor a process behind, and a time limit. Its working directory is an empty
//! one on disk that every user can enter.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::{env, io};

use libtest_mimic::{Arguments, Failed, Trial};

const INSIDE: &str = "--inside";
/// Only a hang should reach it, even on an overloaded machine.
const TIME_LIMIT: &str = "600";

/// One node takes all of a small machine while it boots.
static NODE: Mutex<()> = Mutex::new(());

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// Root and `/dev/fuse`.
    Root,
    /// A kernel with BTF.
    Btf,
    /// A program on PATH.
    Tool(&'static str),
    /// A kernel of at least this version.
    Linux(u32, u32),
    /// This kind of processor.
    Architecture(&'static str),
    /// The binaries for `e2e/control-plane`.
    Kubernetes,
    /// The test runs inside `e2e/with-systemd`.
    Systemd,
    /// The test runs inside `e2e/node`, which has namespaces of its own. Leave `Root` out.
    Node,
}

pub struct Test {
    pub name: String,
    pub needs: &'static [Need],
    pub body: fn(),
}

/// `suite! { [Root, Tool("setfacl")] first, second; [] third; }`
macro_rules! suite {
    ($($needs:tt $($body:ident),+;)+) => {
        pub fn tests() -> Vec<$crate::runner::Test> {
            #[allow(unused_imports)]
            use $crate::runner::Need::*;
            let module = module_path!().trim_start_matches("system::");
            vec![$($($crate::runner::Test {
                name: format!("{module}::{}", stringify!($body)),
                needs: &$needs,
                body: $body,
            }),+),+]
        }
    };
}

impl Need {
    pub fn lacking(self) -> Option<String> {
        let (met, what) = match self {
            Self::Root => {
                let fuse = File::options().read(true).write(true).open("/dev/fuse");
                let unshare = Command::new("unshare").args(["--mount", "true"]).output();
                let may_mount = unshare.is_ok_and(|output| output.status.success());
                (fuse.is_ok() && may_mount, "root and /dev/fuse".into())
            }
            Self::Btf => (Path::new("/sys/kernel/btf/vmlinux").exists(), "BTF".into()),
            Self::Tool(name) => (on_path(name), name.into()),
            Self::Linux(major, minor) => {
                (kernel() >= (major, minor), format!("Linux {major}.{minor}"))
            }
            Self::Architecture(name) => (env::consts::ARCH == name, name.into()),
            Self::Kubernetes => {
                (env::var_os("KUBE_BIN").is_some(), "Kubernetes binaries in KUBE_BIN".into())
            }
            Self::Node => {
                let answer = Command::new(e2e("node")).arg("--lacks").output().unwrap();
                let what = String::from_utf8_lossy(&answer.stdout).trim().to_owned();
                let lacking = || [Self::Root, Self::Systemd].into_iter().find_map(Self::lacking);
                return if what.is_empty() { lacking() } else { Some(what) };
            }
            Self::Systemd => return Self::Tool("systemd-nspawn").lacking(),
        };
        (!met).then_some(what)
    }
}

fn on_path(name: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).is_file())
}

pub fn kernel() -> (u32, u32) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|digits| digits.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}

/// A file of `tests/e2e`.
pub fn e2e(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e").join(name)
}

pub fn main(tests: Vec<Test>) -> ExitCode {
    if let [_, flag, name] = &env::args().collect::<Vec<_>>()[..]
        && flag == INSIDE
    {
        run_inside(tests.iter().find(|test| test.name == *name).unwrap());
        return ExitCode::SUCCESS;
    }

    let arguments = Arguments::from_args();
    let strict = env::var("CI").is_ok_and(|value| value == "true");
    // These are slow to check.
    let root = Need::Root.lacking();
    let node = Need::Node.lacking();
    let trial = |test: Test| {
        let lacking = |&need: &Need| match need {
            Need::Root => root.clone(),
            Need::Node => node.clone(),
            _ => need.lacking(),
        };
        match test.needs.iter().find_map(lacking) {
            None => Trial::test(test.name.clone(), move || run_isolated(&test)),
            Some(what) => {
                let failure = format!("needs {what}");
                let trial = Trial::test(test.name, move || Err(failure.into()));
                trial.with_kind(format!("needs {what}")).with_ignored_flag(!strict)
            }
        }
    };
    libtest_mimic::run(&arguments, tests.into_iter().map(trial).collect()).exit_code()
}

fn run_isolated(test: &Test) -> Result<(), Failed> {
    // /tmp is often a tmpfs, and is hidden inside the systemd container.
    let scratch = tempfile::Builder::new().prefix("execfs-test.").tempdir_in("/var/tmp")?;
    fs::set_permissions(&scratch, fs::Permissions::from_mode(0o755))?;
    // A file, not a pipe: a process that outlives the test must not keep us reading.
    let mut output = tempfile::tempfile()?;

    let is_on_node = test.needs.contains(&Need::Node);
    let _only_node = is_on_node.then(|| NODE.lock());
    let mut command = Command::new(if is_on_node { e2e("node") } else { "timeout".into() });
    for name in ["EXECFS_CASES", "EXECFS_SEED", "EXECFS_CONTAINERD", "EXECFS_SHIPPED_PERIODS"] {
        if is_on_node && let Ok(value) = env::var(name) {
            command.args(["env", &format!("{name}={value}")]);
        }
    }
    // On the inside, since a node that is killed would leave its cgroups behind.
    command.args(is_on_node.then_some("timeout"));
    // A long run of the random tests takes as long as it takes.
    let limit = if env::var_os("EXECFS_CASES").is_some() { "0" } else { TIME_LIMIT };
    command.args(["--signal=KILL", limit]);
    if test.needs.contains(&Need::Root) {
        command.args(["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    }
    let built = Path::new(env!("CARGO_BIN_EXE_execfs")).parent().map(Path::to_owned);
    let needed = [
        Some(env!("CARGO_MANIFEST_DIR").into()),
        built,
        env::var_os("KUBE_BIN").map(PathBuf::from),
    ];
    let shown = env::join_paths(needed.into_iter().flatten())?;
    command.env("WITH_SYSTEMD_SHOW", &shown).env("NODE_SHOW", &shown);
    if test.needs.contains(&Need::Systemd) {
        command.arg(e2e("with-systemd"));
    }
    command.arg(env::current_exe()?).args([INSIDE, &test.name]).current_dir(&scratch);
    let status = command
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .status()?;
    if status.success() {
        return Ok(());
    }
    io::Seek::rewind(&mut output)?;
    let mut bytes = Vec::new();
    io::Read::read_to_end(&mut output, &mut bytes)?;
    Err(format!("{}{status}", String::from_utf8_lossy(&bytes)).into())
}

fn run_inside(test: &Test) {
    rustix::process::umask(0o022.into());
    if test.needs.contains(&Need::Root) && !test.needs.contains(&Need::Systemd) {
        rustix::mount::mount(
            "tmpfs",
            "/run",
            "tmpfs",
            rustix::mount::MountFlags::empty(),
            c"mode=755",
        )
        .unwrap();
        // doctor would find the CNI plugins that podman or skopeo has installed on this machine.
        crate::support::sh("test ! -d /usr/lib/cni || mount -t tmpfs empty /usr/lib/cni");
    }
    (test.body)();
    // Everything is about to be killed at once, and must not be left waiting on a mount.
    if test.needs.contains(&Need::Root) {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        for point in mounts
            .lines()
            .filter(|line| line.contains(" fuse.execfs "))
            .filter_map(|line| line.split(' ').nth(1))
        {
            _ = rustix::mount::unmount(point, rustix::mount::UnmountFlags::FORCE);
        }
    }
}
