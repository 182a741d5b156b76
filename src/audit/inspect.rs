//! Works out how an exec ends, from its FUSE request and its caller. Any step here may block.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::sys::statfs::fstatfs;

use super::bad_end::CallContext;
use super::call::Verdict;
use super::dedup::Expected;
use super::request::{ExecRequest, Request};
use super::target;
use crate::exec::error::{ExecError, FailedPath, FilesystemRefusal, Place};
use crate::exec::predict::{self, FirstLook, Prediction};
use crate::exec::{ExecContext, SourceView};
use crate::model::{Cause, Credentials, Diagnosis, FileKind, Outcome, Perms, RawName, Uid, acl};
use crate::plugin::{Kind, Protocol};
use crate::policy::View;
use crate::proc::syscall::{ExecArgs, ExecCall};
use crate::sys::file;

pub struct Inspector {
    pub mount: Arc<dyn SourceView>,
    pub protocol: &'static Protocol,
    /// False under `--no-caller-memory`.
    pub reads_memory: bool,
    source_may_fix_modes: OnceLock<Option<&'static str>>,
}

/// What an inspection has found.
pub struct Finding {
    /// What the caller wanted to run, if that is more than the request's own path.
    pub path: Option<PathBuf>,
    pub verdict: Verdict,
    /// The further requests that this exec will cause.
    pub expected: Expected,
}

impl Inspector {
    pub fn new(mount: Arc<dyn SourceView>, kind: Kind, reads_memory: bool) -> Self {
        let source_may_fix_modes = OnceLock::new();
        Self { mount, protocol: kind.protocol(), reads_memory, source_may_fix_modes }
    }

    pub fn read_args(&self, request: &Request, execve: ExecCall) -> io::Result<ExecArgs> {
        if !self.reads_memory {
            return Ok(ExecArgs::default());
        }
        let needs_path = match &request.kind {
            ExecRequest::Getattr(view) => view.disk.kind == FileKind::Directory,
            // OPEN is of the file that was meant. Any other request may have stopped short of it.
            kind => !kind.is_open(),
        };
        let Protocol { verb_location, verbs, pod_variable, .. } = *self.protocol;
        let pod_variable = pod_variable.filter(|_| request.caller.who.uid == Uid::ROOT);
        let thread = request.caller.thread()?;
        Ok(execve.read_args(&thread, needs_path, verb_location, verbs, pod_variable))
    }

    /// Whether the request says too little by itself, and a later one will say more.
    pub fn leaves_line_to_later_request(
        &self,
        request: &Request,
        args: &ExecArgs,
    ) -> io::Result<bool> {
        Ok(match (&request.kind, &args.path) {
            (ExecRequest::Readlink | ExecRequest::LookupNotRunnable, None) => true,
            (ExecRequest::LookupNotRunnable, Some(argument)) => {
                !stops_at(&self.predict_path(request, argument)?, &request.path)
            }
            _ => false,
        })
    }

    /// Keeps what is needed to explain a failure after the reply.
    pub fn context(&self, request: &Request) -> io::Result<CallContext> {
        let caller = &request.caller;
        Ok(CallContext {
            root: caller.thread()?.follow("root")?,
            credentials: credentials(request)?.clone(),
            workload: caller.workload().clone(),
            oom_kills: caller.oom_counter().cloned(),
        })
    }

    /// For a request whose exec has failed, or leads through a symlink.
    pub fn judge(&self, request: &Request, args: &ExecArgs) -> io::Result<Finding> {
        let path = &request.path;
        let wanted = self.wanted_path(request, args.path.as_ref())?;
        let target = match &wanted {
            Some(wanted) => wanted.clone(),
            None if self.leads_further(request) => path.join("*"),
            None => path.clone(),
        };
        let mut expected = Expected::after(request);
        let mut missing = request.kind.may_be_repeated().then(|| path.clone());
        let diagnosis = match (&request.kind, &args.path) {
            (ExecRequest::Readlink | ExecRequest::LookupNotRunnable, Some(argument)) => {
                let prediction = self.predict_path(request, argument)?;
                if request.kind.may_start() {
                    // The first is this very symlink.
                    expected = Expected::paths(prediction.on_mount.get(1..).unwrap_or(&[]));
                    missing = missing_on_mount(&prediction);
                }
                prediction.diagnosis
            }
            (ExecRequest::OpenRefused { why, .. }, _) => {
                predict::failed_at(path, why.clone()).diagnosis
            }
            (ExecRequest::Getattr(view), _) => {
                let refusal = predict::refusal(view, credentials(request)?, path, &target);
                predict::failed_at(path, refusal.on_filesystem(self.source_may_fix_modes()))
                    .diagnosis
            }
            (ExecRequest::LookupFailed(errno) | ExecRequest::OpenFailed(errno), _) => {
                failed_in_source(path, *errno)
            }
            _ => predict::missing(&*self.mount, path, &target).diagnosis,
        };
        let verdict = match missing {
            Some(name) => Verdict::Missing { name, diagnosis },
            None => Verdict::Predicted(diagnosis),
        };
        Ok(Finding { path: wanted, verdict, expected })
    }

    /// For a file that has been opened. If the kernel `confirms_start`, a first look is enough for
    /// a healthy one.
    pub fn judge_opened(
        &self,
        request: &Request,
        (view, file): (&View, &Arc<File>),
        context: &CallContext,
        confirms_start: bool,
    ) -> io::Result<Finding> {
        let look = predict::first_look(context.root.as_fd(), &context.credentials, view, file);
        if confirms_start && look != FirstLook::Doubtful {
            let grant = self.grant_used(request, view, context, look == FirstLook::Script);
            let verdict = Verdict::LooksHealthy { grant };
            return Ok(Finding { path: None, verdict, expected: Expected::after(request) });
        }
        let cwd = request.caller.thread()?.follow("cwd").ok();
        Ok(self.predict_opened(request, (view, file), context, cwd))
    }

    /// Follows an opened file to its interpreter and its loader. It reads nothing in `/proc`, so it
    /// still works when the caller has gone.
    pub fn predict_opened(
        &self,
        request: &Request,
        (view, file): (&View, &Arc<File>),
        context: &CallContext,
        cwd: Option<OwnedFd>,
    ) -> Finding {
        let grant = self.grant_used(request, view, context, false);
        let (root, cwd) = (context.root.as_fd(), cwd.as_ref().map(AsFd::as_fd));
        let Prediction { diagnosis, on_mount, .. } =
            self.as_caller(request, &context.credentials, root, cwd, |context| {
                predict::predict_opened(context, &request.path, view.clone(), file.clone(), grant)
            });
        let expected = Expected::paths(&on_mount);
        Finding { path: None, verdict: Verdict::Predicted(diagnosis), expected }
    }

    /// Walks the whole path that the caller gave to execve.
    fn predict_path(&self, request: &Request, argument: &RawName) -> io::Result<Prediction> {
        let thread = request.caller.thread()?;
        let dir_fd = request.execve().and_then(|execve| execve.dir_fd);
        let cwd = thread.follow(&dir_fd.map_or("cwd".into(), |fd| format!("fd/{fd}"))).ok();
        let (root, cwd) = (thread.follow("root")?, cwd.as_ref().map(AsFd::as_fd));
        Ok(self.as_caller(request, credentials(request)?, root.as_fd(), cwd, |context| {
            predict::predict(context, argument.as_path())
        }))
    }

    fn as_caller(
        &self,
        request: &Request,
        credentials: &Credentials,
        root: BorrowedFd,
        cwd: Option<BorrowedFd>,
        predict: impl FnOnce(&ExecContext) -> Prediction,
    ) -> Prediction {
        let workload = Some(request.caller.workload());
        predict(&ExecContext { credentials, workload, root, cwd, served: &[&*self.mount] })
    }

    fn source_may_fix_modes(&self) -> Option<&'static str> {
        let ask = || predict::may_fix_modes(&fstatfs(self.mount.source()).ok()?);
        *self.source_may_fix_modes.get_or_init(ask)
    }

    /// Whether the request is about a directory on the way to the file.
    fn leads_further(&self, request: &Request) -> bool {
        match &request.kind {
            ExecRequest::Getattr(view) => view.disk.kind == FileKind::Directory,
            kind => !kind.is_open() && self.mount.policy().expects_directory(&request.path),
        }
    }

    /// The request's path, and whatever follows it in the caller's `argument`.
    fn wanted_path(
        &self,
        request: &Request,
        argument: Option<&RawName>,
    ) -> io::Result<Option<PathBuf>> {
        let Some(argument) = argument.map(RawName::as_path) else { return Ok(None) };
        let goes_on = matches!(request.kind, ExecRequest::Getattr(_));
        let thread = request.caller.thread()?;
        Ok(target::complete(&request.path, goes_on, argument, &thread, self.mount.device()))
    }

    /// The grant that the caller needs to run the file, or else for the nearest directory above it,
    /// or else for its interpreter to read it.
    fn grant_used(
        &self,
        request: &Request,
        file: &View,
        CallContext { credentials, workload, .. }: &CallContext,
        is_script: bool,
    ) -> Option<String> {
        let (policy, path) = (self.mount.policy(), request.path.as_path());
        // Most callers are root, and asking about each directory would cost them five system calls.
        policy.grants().iter().find(|grant| grant.names(credentials))?;
        let needed = |path, disk: &_, want| {
            policy.grant_needed(path, disk, credentials, Some(workload), want)
        };
        let for_directory = |path| {
            let disk =
                file::open_path_beneath(self.mount.source(), path).and_then(file::inode_perms);
            needed(path, &disk.ok()?, Perms::EXECUTE)
        };
        needed(path, &file.disk, Perms::EXECUTE)
            .or_else(|| path.ancestors().skip(1).find_map(for_directory))
            .or_else(|| needed(path, &file.disk, Perms::READ).filter(|_| is_script))
            .map(|grant| grant.name.clone())
    }
}

fn credentials(request: &Request) -> io::Result<&Credentials> {
    Ok(&request.caller.identity().ok_or(io::ErrorKind::NotFound)?.credentials)
}

/// Whether the exec ends at `path`, because that is the wrong type of file.
fn stops_at(prediction: &Prediction, path: &Path) -> bool {
    matches!(prediction.diagnosis.cause, Cause::NotAFile | Cause::NotADirectory)
        && prediction.on_mount.last().is_some_and(|last| last == path)
}

/// The name on the mount for lack of which the exec fails.
fn missing_on_mount(prediction: &Prediction) -> Option<PathBuf> {
    let FailedPath { path, place } = &prediction.fault.as_ref()?.subject;
    let is_missing =
        matches!(prediction.diagnosis.cause, Cause::MissingFile | Cause::MissingDirectory);
    (is_missing && *place == Place::Mount).then(|| path.clone())
}

/// The source's filesystem returned `errno` for `path`, and so does execve.
pub fn failed_in_source(path: &Path, errno: Errno) -> Diagnosis {
    if let Some(error) = ExecError::refused_by(FilesystemRefusal::Source, errno) {
        return predict::failed_at(path, error).diagnosis;
    }
    let unknown = match errno {
        Errno::EMFILE => Diagnosis::unknown(
            "The daemon had no file descriptor left.",
            "Raise its limit: LimitNOFILE= in the unit, or `ulimit -n`.",
        ),
        Errno::E2BIG => Diagnosis::unknown(
            format!("The ACL of {} is longer than the kernel takes from FUSE.", RawName::new(path)),
            format!("Cut it down to {} entries, for example by naming groups.", acl::MAX_ENTRIES),
        ),
        _ => Diagnosis::unknown(
            format!("The real directory's filesystem answered: {}.", errno.desc()),
            "Look for that filesystem's errors in `dmesg`.",
        ),
    };
    Diagnosis { outcome: Outcome::Failed, errno: Some(errno.into()), ..unknown }
}

/// The kernel shows that the program did not start. `predicted` may or may not say why.
pub fn not_started(predicted: Diagnosis) -> Diagnosis {
    if predicted.outcome != Outcome::Started {
        return Diagnosis { outcome: Outcome::Failed, ..predicted };
    }
    let unknown = Diagnosis::unknown(
        "The file was opened, and then execve failed, or the caller was killed in it.",
        "Run `execfs trace` to see the errno. It is usually E2BIG, for arguments or an environment \
         that are too large, or a security module's EACCES, which `execfs why --pid` explains.",
    );
    Diagnosis { outcome: Outcome::Failed, cause: Cause::NotStarted, ..unknown }
}

/// Why the outcome of an exec is not known.
#[derive(Debug, thiserror::Error)]
pub enum Unknown {
    #[error("the caller could not be inspected in time")]
    Timeout,
    #[error("the kernel did not show in time whether the program started")]
    Unconfirmed,
    #[error("the daemon ended while it inspected this exec")]
    Crashed,
    #[error("the caller could not be inspected ({0})")]
    Failed(String),
}

impl From<Unknown> for Diagnosis {
    fn from(why: Unknown) -> Self {
        Self::unknown(
            format!("The outcome is not known: {why}."),
            "Run `execfs why` on the path, with --user, to see how such an exec ends.",
        )
    }
}
