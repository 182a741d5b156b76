//! One real execve, and the checks that the kernel, `why` and the log say the same of it.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::mpsc;

use rustix::io::Errno;
use rustix::process::Pid;
use serde_json::{Value, json};

use crate::support::*;

/// Where a jailed caller finds the plugin directory.
pub const PLUGINS_IN_JAIL: &str = "/plugins";

#[derive(Clone, Debug)]
pub struct Attempt {
    /// Relative to the plugin directory.
    pub path: String,
    pub cause: &'static str,
    pub errno: Option<&'static str>,
    pub uid: u32,
    /// The caller's root, which has the plugin directory bound at [`PLUGINS_IN_JAIL`].
    pub jail: Option<PathBuf>,
    /// The caller's working directory, below the plugin directory. `path` is then relative to it.
    pub cwd: Option<&'static str>,
    /// The program starts, and the log has the cause in the `exit` line.
    pub is_found_at_exit: bool,
}

pub fn fails(path: &str, cause: &'static str, errno: &'static str) -> Attempt {
    Attempt { errno: Some(errno), ..starts(path, cause) }
}

pub fn starts(path: &str, cause: &'static str) -> Attempt {
    let (path, uid) = (path.into(), STRANGER);
    Attempt { path, cause, errno: None, uid, jail: None, cwd: None, is_found_at_exit: false }
}

impl Attempt {
    pub fn by(self, uid: u32) -> Self {
        Self { uid, ..self }
    }

    pub fn found_at_exit(self) -> Self {
        Self { is_found_at_exit: true, ..self }
    }

    pub fn jailed(self, jail: &str) -> Self {
        Self { jail: Some(scratch(jail)), ..self }
    }

    pub fn from(self, cwd: &'static str) -> Self {
        Self { cwd: Some(cwd), ..self }
    }

    /// Makes the execve, and returns what `why` says once that is found to match the kernel.
    pub fn make(&self, plugins: &Path) -> Value {
        let plugins = match &self.jail {
            Some(jail) => {
                let inside = jail.join(&PLUGINS_IN_JAIL[1..]);
                if std::fs::create_dir(&inside).is_ok() {
                    rustix::mount::mount_bind(plugins, inside).unwrap();
                }
                Path::new(PLUGINS_IN_JAIL)
            }
            None => plugins,
        };
        let cwd = self.cwd.map(|cwd| plugins.join(cwd));
        let path = if cwd.is_some() { PathBuf::from(&self.path) } else { plugins.join(&self.path) };
        let (end, why) = self.as_caller(cwd.as_deref(), &path, |caller| {
            let pid = caller.as_raw_nonzero().to_string();
            execfs(&["why", "--json", "--pid", &pid, path.to_str().unwrap()])
        });

        assert_eq!(end.err().map(errno_name).as_deref(), self.errno, "the kernel, on {self:?}");
        if let Ok(status) = end {
            assert_eq!(status.success(), self.cause == "ok", "{status}, on {self:?}");
        }
        let verdict = why.json();
        let outcome = if self.errno.is_some() { "failed" } else { "started" };
        let said = [&verdict["outcome"], &verdict["errno"], &verdict["cause"]];
        assert_eq!(json!(said), json!([outcome, self.errno, self.cause]), "{verdict} on {self:?}");
        for sentence in ["detail", "remedy"] {
            assert_eq!(verdict[sentence].is_null(), self.cause == "ok", "{verdict}");
        }
        why.exits(i32::from(self.cause != "ok"));
        verdict
    }

    /// Runs `path` from a thread that is the caller, and then `inspect` while that thread waits.
    fn as_caller<T>(
        &self,
        cwd: Option<&Path>,
        path: &Path,
        inspect: impl FnOnce(Pid) -> T,
    ) -> (Result<ExitStatus, Errno>, T) {
        let (report, reported) = mpsc::channel();
        let (_release, released) = mpsc::channel::<()>();
        let (attempt, cwd, path) = (self.clone(), cwd.map(Path::to_owned), path.to_owned());
        std::thread::spawn(move || {
            nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).unwrap();
            if let Some(jail) = &attempt.jail {
                rustix::process::chroot(jail).unwrap();
            }
            rustix::process::chdir(cwd.as_deref().unwrap_or(Path::new("/"))).unwrap();
            as_user(attempt.uid, move || {
                // Not `exec`, which needs /dev/null.
                let end = Command::new(path).arg("init").status().map_err(errno);
                report.send((rustix::thread::gettid(), end)).unwrap();
                _ = released.recv();
            });
        });
        let (caller, end) = reported.recv().unwrap();
        (end, inspect(caller))
    }
}

/// Makes each attempt through `mount`, and returns the one line that each must leave.
pub fn through(mount: Mount, attempts: &[Attempt]) -> Vec<Value> {
    let mut lines = Vec::new();
    for attempt in attempts {
        println!("{attempt:?}");
        let verdict = attempt.make(&mount.point);
        let line = mount.wait_for(lines.len() + 1, "exec").swap_remove(lines.len());
        assert_eq!(line["uid"], attempt.uid, "{line}");
        let mut logged = line.clone();
        if attempt.is_found_at_exit && line["cause"] == "ok" {
            if mount.status()["features"]["exit_status"] == false {
                lines.push(line);
                continue;
            }
            let exit = wait_for("its exit line", || {
                mount.events("exit").into_iter().find(|exit| exit["id"] == line["id"])
            });
            ["cause", "detail", "remedy"]
                .into_iter()
                .for_each(|key| logged[key] = exit[key].clone());
        }
        for (field, value) in verdict.as_object().unwrap() {
            assert_eq!(&logged[field], value, "the log has {logged}\nwhy says {verdict}");
        }
        lines.push(line);
    }
    assert_eq!(mount.stop(), lines);
    lines
}
