//! The ways to reach `source/`, and timing them in turns.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::report::Samples;
use crate::support::*;

const TUNED: &str = "--map=@root/@nogroup --multithreaded -o allow_other,kernel_cache,attr_timeout=3600,entry_timeout=3600";

pub struct Side {
    pub name: String,
    pub root: PathBuf,
    /// Every caller is uid 65534. Where nothing grants it a 0550 driver, its group is root.
    gid: u32,
    pub execfs: Option<Mount>,
}

impl Side {
    pub fn bare() -> Self {
        Self { name: "bare".into(), root: scratch("source"), gid: 0, execfs: None }
    }

    /// As shipped, with a log of its own.
    pub fn execfs(name: &str, options: &[&str]) -> Self {
        Self::of_build(&binary(), name, options)
    }

    fn of_build(binary: &Path, name: &str, options: &[&str]) -> Self {
        let (top, source) = (scratch(""), scratch("source"));
        fs::create_dir(name).unwrap();
        std::env::set_current_dir(name).unwrap();
        let mut daemon = Command::new(binary);
        daemon.stderr(File::create("messages").unwrap());
        let mount = Mount::start_with(daemon, source.to_str().unwrap(), "mnt", options);
        std::env::set_current_dir(top).unwrap();
        Self { name: name.into(), root: mount.point.clone(), gid: NOBODY, execfs: Some(mount) }
    }

    /// `None` if the program is not installed.
    fn peer(name: &str, gid: u32, command: &str) -> Option<Self> {
        Command::new(command.split(' ').next()?).arg("--version").output().ok()?;
        let root = scratch(name.replace(' ', "-"));
        sh(&format!("mkdir {0}; {command} {0} >/dev/null 2>&1", root.display()));
        Some(Self { name: name.into(), root, gid, execfs: None })
    }

    /// The bare directory comes first.
    pub fn all() -> Vec<Self> {
        let mut sides = vec![Self::bare(), Self::execfs("execfs", &[])];
        match std::env::var_os("EXECFS_BESIDE") {
            Some(builds) => sides.extend(std::env::split_paths(&builds).map(|build| {
                Self::of_build(&build, build.file_name().unwrap().to_str().unwrap(), &[])
            })),
            None => {
                sides.push(Self::execfs("no-passthrough", &["--no-passthrough"]));
                sides.extend(Self::peers());
            }
        }
        sides
    }

    fn peers() -> impl Iterator<Item = Self> {
        sh("mkdir lower work");
        let source = scratch("source").display().to_string();
        let peers = [
            Self::peer("bindfs tuned", NOBODY, &format!("bindfs {TUNED} {source}")),
            Self::peer("bindfs", 0, &format!("bindfs {source}")),
            Self::peer(
                "fuse-overlayfs",
                0,
                "fuse-overlayfs -o allow_other,lowerdir=lower,upperdir=source,workdir=work",
            ),
            Self::peer(
                "mergerfs",
                0,
                &format!("mergerfs -o allow_other,minfreespace=0,cache.files=auto-full {source}"),
            ),
        ];
        peers.into_iter().flatten()
    }

    pub fn as_caller<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        as_ids(NOBODY, self.gid, &[], work)
    }

    /// Stops execfs, and checks that its log has `execs` lines, none of them unknown.
    pub fn check_log(self, execs: usize) {
        let Some(mount) = self.execfs else { return };
        let log = mount.log.clone();
        mount.stop();
        let lines = execfs(&["log", "--json", "--file", log.to_str().unwrap()]).stdout;
        assert_eq!(lines.matches(r#""event":"exec""#).count(), execs, "{}", self.name);
        assert!(!lines.contains(r#""outcome":"unknown""#) && !lines.contains(r#""event":"lost""#));
    }
}

pub fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Gives each side `turns` turns, after one to warm up, in an order that is shuffled every round.
pub fn in_turns(sides: &[Side], turns: usize, turn: impl Fn(&Side) -> Vec<Duration>) -> Samples {
    let mut samples: Vec<_> = sides.iter().map(|side| (side.name.clone(), Vec::new())).collect();
    let mut order: Vec<_> = (0..sides.len()).collect();
    sides.iter().for_each(|side| drop(turn(side)));
    for _ in 0..turns {
        fastrand::shuffle(&mut order);
        order.iter().for_each(|&index| samples[index].1.extend(turn(&sides[index])));
    }
    samples
}

pub fn run(driver: &Path) {
    assert!(exec(driver).unwrap().success(), "{driver:?}");
}

pub fn install_go_driver(path: &str) {
    put(scratch("source").join(path), 0o550, fs::read("../go-driver").unwrap());
}
