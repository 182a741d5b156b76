//! Why a program that did start has ended badly.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::{ExitStatusExt, parent_id};
use std::path::Path;
use std::process::ExitStatus;

use nix::unistd;

use super::Environment;
use super::cpu_level::CpuLevel;
use super::error::StartupError;
use crate::audit::bad_end::Question;
use crate::daemon_client::DaemonClient;
use crate::exec::ExecContext;
use crate::exec::error::{ExecError, FailedPath, LocatedError, Place};
use crate::exec::format::FileHeaders;
use crate::exec::predict::{self, Result, Started, Walker};
use crate::model::{Explanation, Outcome, Pid, RawName};
use crate::proc::Process;
use crate::sys::{creds, send_json};

/// The daemon may not kill a process of another user, so its child sets itself an alarm.
const CHILD_SECONDS: u32 = 10;

/// Explains `end`, if the files as they are now would end the program at `path` in just that way.
///
/// This reads files in the caller's root, so it may block. It reads none after a success.
pub fn explain_end(context: &ExecContext, path: &Path, end: ExitStatus) -> Option<Explanation> {
    let program = FailedPath { path: path.to_owned(), place: Place::OutsideExecfs };
    (!end.success()).then(|| OpenedProgram::open(context, program).explain(end))?
}

/// `execfs explain-end`: the same for the daemon, which is our parent.
pub fn answer_daemon() -> io::Result<()> {
    unistd::alarm::set(CHILD_SECONDS);
    let Question { path, wait_status, credentials, workload, device, grants, root_fd, source_fd } =
        serde_json::from_reader(io::stdin().lock())?;
    let daemon = Pid(parent_id());
    let root = Process::open(daemon)?.follow(&format!("fd/{root_fd}"))?;
    let mount =
        DaemonClient::of_process(daemon, device, source_fd, grants).map_err(io::Error::other)?;
    let context = ExecContext {
        credentials: &credentials,
        workload: Some(&workload),
        root: root.as_fd(),
        cwd: None,
        served: &[&mount],
    };
    // Only root can open a plugin that its caller runs by a grant. This much the daemon does too.
    let program = FailedPath { path: path.as_path().to_owned(), place: Place::Mount };
    let opened = OpenedProgram::open(&context, program);
    creds::give_up_root()?;
    send_json(io::stdout(), &opened.explain(ExitStatus::from_raw(wait_status)))
}

/// A program with its interpreter and its loader, as far as the kernel would open them.
struct OpenedProgram<'a> {
    walker: Walker<'a>,
    program: FailedPath,
    started: Result<Option<Started<'a>>>,
}

impl<'a> OpenedProgram<'a> {
    fn open(context: &'a ExecContext<'a>, program: FailedPath) -> Self {
        let mut walker = Walker::for_bad_end(context, program.place);
        let started = walker
            .open(&program.path)
            .and_then(|file| predict::exec_binprm(&mut walker, file, RawName::new(&program.path)));
        Self { walker, program, started }
    }

    fn explain(self, end: ExitStatus) -> Option<Explanation> {
        let Self { mut walker, program, started } = self;
        let fault = if end.signal() == Some(libc::SIGILL) {
            let needed = started.ok().flatten().and_then(|started| {
                CpuLevel::in_note(&started.elf, &FileHeaders::of(&started.file.file).ok()?)
            });
            let error = match (needed, CpuLevel::of_host()) {
                (Some(needed), Some(host)) if needed > host => {
                    StartupError::CpuLevel { needed, host }
                }
                (_, host) => StartupError::IllegalInstruction { host },
            };
            error.at(&program)
        } else {
            let checked = started
                .and_then(|started| super::check(&mut walker, &Environment::unknown(), started));
            checked.err().filter(|fault| ends_so(fault, end))?
        };
        let diagnosis =
            Some(fault.diagnosis(None)).filter(|found| found.outcome == Outcome::Started)?;
        Some(Explanation {
            cause: diagnosis.cause,
            detail: diagnosis.detail?,
            remedy: diagnosis.remedy?,
        })
    }
}

/// A program that ends in another way got past `fault`, as with a library from its environment.
fn ends_so(fault: &LocatedError, end: ExitStatus) -> bool {
    match &fault.problem {
        ExecError::Startup { statuses, .. } => {
            end.code().is_some_and(|code| statuses.contains(&code))
        }
        ExecError::Format(_) => {
            matches!(end.signal(), Some(libc::SIGSEGV | libc::SIGBUS)) || end.code() == Some(127)
        }
        _ => end.code().is_some(),
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{BorrowedFd, OwnedFd};
    use std::path::PathBuf;
    use std::process::{Command, Stdio};
    use std::sync::Arc;

    use super::*;
    use crate::exec::SourceView;
    use crate::model::{Cause, Credentials, Device, Gid, Uid};
    use crate::policy::Policy;
    use crate::sys::file::open_path;

    struct Source(OwnedFd);

    impl SourceView for Source {
        fn device(&self) -> Device {
            Device { major: 0, minor: 0 }
        }

        fn source(&self) -> BorrowedFd<'_> {
            self.0.as_fd()
        }

        fn policy(&self) -> Arc<Policy> {
            Arc::new(Policy::new(Vec::new()))
        }

        fn path_of(&self, _: u64) -> Option<PathBuf> {
            None
        }
    }

    /// Runs the file `a/driver` that `build` makes, and explains how it ends, or else `end`.
    fn explain(build: &str, end: Option<ExitStatus>) -> Option<Cause> {
        let directory = tempfile::tempdir().unwrap();
        // A child writes it, since another test's fork could keep our descriptor open.
        let run = format!("mkdir a; cd a; {build}; chmod +x driver; ulimit -c 0; exec ./driver");
        let mut shell = Command::new("sh");
        shell.args(["-ec", &run]).current_dir(&directory).stderr(Stdio::null());
        let end = end.unwrap_or(shell.status().unwrap());

        let root = open_path(Path::new("/")).unwrap();
        let context = ExecContext {
            credentials: &Credentials::plain(Uid::ROOT, Gid(0)),
            workload: None,
            root: root.as_fd(),
            cwd: None,
            served: &[&Source(open_path(directory.path()).unwrap())],
        };
        let program = FailedPath { path: "a/driver".into(), place: Place::Mount };
        let on_mount = OpenedProgram::open(&context, program).explain(end).map(|found| found.cause);
        let outside = explain_end(&context, &directory.path().join("a/driver"), end);
        assert_eq!(outside.map(|found| found.cause), on_mount);
        on_mount
    }

    #[test]
    fn explains_only_the_end_that_the_fault_gives() {
        let script = |text: &str, end| explain(&format!("printf '{text}' >driver"), end);
        let lacks_command = r"#!/usr/bin/env no-such-command\n";
        assert_eq!(script(lacks_command, None), Some(Cause::MissingCommand));
        assert_eq!(script(lacks_command, Some(ExitStatus::from_raw(3 << 8))), None);
        assert_eq!(script(r"#!/usr/bin/env sh\nexit 127", None), None);
        assert_eq!(script(r"#!/bin/sh\nkill -ILL $$", None), Some(Cause::CpuLevel));
        assert_eq!(script(r"#!/bin/sh\nkill -TERM $$", None), None);
    }

    #[test]
    fn blames_a_library_only_if_it_is_missing() {
        let build = "echo 'int f(void) { return 127; }' | cc -shared -o ../libf.so -xc -
            echo 'int f(void); int main(void) { return f(); }' |
                cc -o driver -xc - -L.. -lf -Wl,-rpath,'$ORIGIN/..'";
        assert_eq!(explain(build, None), None);
        assert_eq!(explain(&format!("{build}; rm ../libf.so"), None), Some(Cause::MissingLibrary));
    }
}
