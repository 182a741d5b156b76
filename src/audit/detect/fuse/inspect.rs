//! Works out which exec a FUSE request belongs to, and how it ends. Any step here may block.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::dedup::Expected;
use super::pending::PendingRequest;
use super::request::ExecRequest;
use super::target;
use crate::audit::attempt::{ExecResult, NotInspected};
use crate::audit::bad_end::CallContext;
use crate::exec::error::{ExecError, FilesystemRefusal};
use crate::exec::predict::{self, Prediction};
use crate::exec::{ExecContext, SourceView};
use crate::model::{Cause, Credentials, Diagnosis, FileKind, Perms, RawName, Workload, reason};
use crate::plugin::Kind;
use crate::policy::View;
use crate::proc::process::Identity;
use crate::proc::syscall::{ExecArgs, ExecCall, Syscall};
use crate::proc::{CallerProc, Process};
use crate::sys::file;

/// How long to wait for the RELEASE of a writer that has just closed the file.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(300);

pub struct Inspector {
    mount: Arc<dyn SourceView>,
    kind: Kind,
    reads_memory: bool,
}

impl Inspector {
    pub fn new(mount: Arc<dyn SourceView>, kind: Kind, reads_memory: bool) -> Self {
        Self { mount, kind, reads_memory }
    }

    /// Always replies to the request.
    pub fn run(&self, pending: &PendingRequest) {
        match self.inspect(pending) {
            Ok(()) => pending.skip(),
            Err(error) => {
                pending.caller.load();
                pending.record_unknown(NotInspected::Failed(reason(error)));
            }
        }
    }

    /// Records the attempt, or returns early if the request needs no line of its own.
    ///
    /// Meanwhile the worker reads the caller's ids and cgroup. Each is asked for as late as it can be,
    /// because to sleep and wake costs more than any of these reads.
    fn inspect(&self, pending: &PendingRequest) -> io::Result<()> {
        let PendingRequest { caller, request, .. } = pending;
        let Some(call) = wait_for_exec_call(pending)? else { return Ok(()) };
        caller.exe();
        if pending.is_passed_check() {
            return Ok(());
        }
        let protocol = self.kind.protocol();
        let args = match self.reads_memory {
            true => call.read_args(
                caller.thread()?,
                // OPEN is of the file that was meant. Any other request may have stopped short of it.
                !request.is_open(),
                protocol.verb_location,
                protocol.verbs,
                protocol.pod_variable.filter(|_| caller.who.uid == crate::model::Uid::ROOT),
            ),
            false => ExecArgs::default(),
        };
        pending.update(|known| (known.verb, known.for_pod) = (args.verb, args.for_pod.clone()));
        match (request, &args.path) {
            (ExecRequest::Open { view, file }, _) => self.inspect_opened(pending, view, file),
            (ExecRequest::Readlink | ExecRequest::LookupNotRunnable, None) => Ok(()),
            (ExecRequest::Readlink | ExecRequest::LookupNotRunnable, Some(full_path)) => {
                self.inspect_whole_path(pending, call, full_path)
            }
            (_, full_path) => self.inspect_failed(pending, full_path.as_ref()),
        }
    }

    /// Replies before it follows an interpreter or a loader, so the caller does not wait for that.
    fn inspect_opened(
        &self,
        pending: &PendingRequest,
        view: &View,
        file: &Arc<File>,
    ) -> io::Result<()> {
        let PendingRequest { caller, path, .. } = pending;
        if pending.continues_exec(pending.deadline) {
            return Ok(());
        }
        follow(pending)?;
        let is_static = predict::is_static_elf(file);
        let dirs = CallerDirs::open(caller.thread()?, (!is_static).then_some("cwd"))?;
        self.keep_context(pending, &dirs);
        let (credentials, workload) = (&identity(caller)?.credentials, caller.workload());
        let grant = || self.grant_used(path, view, credentials, workload);
        let prediction = match pending.reply_early(RELEASE_TIMEOUT, is_static) {
            Err(error) => predict::failed_at(path, error),
            Ok(()) if is_static => Diagnosis::ok(grant()).into(),
            Ok(()) => {
                let mounts = [&*self.mount];
                let context = dirs.context(credentials, workload, &mounts);
                predict::predict_opened(&context, path, view.clone(), Arc::clone(file), grant())
            }
        };
        let expected = Expected::paths(&prediction.on_mount);
        pending.record(ExecResult::Predicted(prediction.diagnosis), expected);
        Ok(())
    }

    /// For the requests that say too little by themselves.
    fn inspect_whole_path(
        &self,
        pending: &PendingRequest,
        call: ExecCall,
        full_path: &RawName,
    ) -> io::Result<()> {
        let PendingRequest { caller, path, request, .. } = pending;
        let cwd = call.dir_fd.map_or("cwd".into(), |fd| format!("fd/{fd}"));
        let dirs = CallerDirs::open(caller.thread()?, Some(&cwd))?;
        let mounts = [&*self.mount];
        let context = dirs.context(&identity(caller)?.credentials, caller.workload(), &mounts);
        let prediction = predict::predict(&context, full_path.as_path());
        let needs_line = request.may_start() || stops_at(&prediction, path);
        if !needs_line || pending.continues_exec(pending.deadline) {
            return Ok(());
        }
        self.complete_path(pending, Some(full_path))?;
        let mut expected = Expected::NONE;
        if request.may_start() {
            follow(pending)?;
            self.keep_context(pending, &dirs);
            expected = Expected::paths(prediction.on_mount.get(1..).unwrap_or(&[]));
        }
        pending.record(ExecResult::Predicted(prediction.diagnosis), expected);
        Ok(())
    }

    fn inspect_failed(
        &self,
        pending: &PendingRequest,
        full_path: Option<&RawName>,
    ) -> io::Result<()> {
        let PendingRequest { caller, path, request, .. } = pending;
        if pending.continues_exec(pending.deadline) {
            return Ok(());
        }
        let target = self.complete_path(pending, full_path)?;
        let predicted = |prediction: Prediction| ExecResult::Predicted(prediction.diagnosis);
        let result = match request {
            ExecRequest::OpenRefused(error) => predicted(predict::failed_at(path, error.clone())),
            ExecRequest::Getattr(view) => {
                predicted(predict::refused(view, &identity(caller)?.credentials, path, &target))
            }
            ExecRequest::LookupFailed(errno) | ExecRequest::OpenFailed(errno) => {
                match ExecError::refused_by(FilesystemRefusal::Source, *errno) {
                    Some(error) => predicted(predict::failed_at(path, error)),
                    None => ExecResult::Observed(*errno),
                }
            }
            _ => predicted(predict::missing(&*self.mount, path, &target)),
        };
        caller.load();
        pending.record(result, Expected::after(request, path));
        Ok(())
    }

    /// For the cause of a bad end.
    fn keep_context(&self, pending: &PendingRequest, dirs: &CallerDirs) {
        let context =
            CallContext::of(&pending.caller, Arc::clone(&dirs.root), Arc::clone(&self.mount));
        pending.update(|known| {
            if let Some((_, process)) = &mut known.process {
                process.context = Some(context);
            }
        });
    }

    /// Sets the path to log, and returns the path to diagnose. They differ if only a directory is known.
    fn complete_path(
        &self,
        pending: &PendingRequest,
        full_path: Option<&RawName>,
    ) -> io::Result<PathBuf> {
        let PendingRequest { caller, path, request, .. } = pending;
        let is_directory = match request {
            ExecRequest::Getattr(view) if view.disk.kind == FileKind::Directory => true,
            ExecRequest::Getattr(_) => return Ok(path.clone()),
            _ if request.is_open() => return Ok(path.clone()),
            _ => self.mount.policy().expects_directory(path),
        };
        let goes_on = matches!(request, ExecRequest::Getattr(_));
        let thread = caller.thread()?;
        let completed = full_path.and_then(|full_path| {
            target::complete(path, goes_on, full_path.as_path(), thread, self.mount.device())
        });
        Ok(match completed {
            Some(target) => {
                pending.update(|known| known.path = RawName::new(&target));
                target
            }
            None if is_directory => path.join("*"),
            None => path.clone(),
        })
    }

    /// The grant that the caller needs for the file, or else for the nearest directory above it.
    fn grant_used(
        &self,
        path: &Path,
        file: &View,
        caller: &Credentials,
        workload: &Workload,
    ) -> Option<String> {
        let policy = self.mount.policy();
        let needed = |path, view: &View| {
            policy.grant_needed(path, view, caller, Some(workload), Perms::EXECUTE)
        };
        let for_directory = |path| {
            let disk =
                file::open_path_beneath(self.mount.source(), path).and_then(file::inode_perms);
            needed(path, &policy.view(path, disk.ok()?))
        };
        let grant = needed(path, file).or_else(|| path.ancestors().skip(1).find_map(for_directory));
        grant.map(|grant| grant.name.clone())
    }
}

/// From now on the process gets its `exit` line, even if the inspection fails or times out.
fn follow(pending: &PendingRequest) -> io::Result<()> {
    let caller = &pending.caller;
    let process = pending.recorder.follow(identity(caller)?.process, caller.thread()?.id);
    pending.update(|known| known.process = process);
    Ok(())
}

fn identity(caller: &CallerProc) -> io::Result<&Identity> {
    caller.identity().ok_or(io::ErrorKind::NotFound.into())
}

/// The execve in which the caller sleeps, or `None` if it is in another system call.
fn wait_for_exec_call(pending: &PendingRequest) -> io::Result<Option<ExecCall>> {
    while pending.call().is_none() {
        match Syscall::of(pending.caller.thread()?)? {
            Syscall::Exec(call) if !pending.is_finished() => {
                pending.update(|known| known.set_call(call))
            }
            Syscall::Running if !pending.is_finished() => {
                std::thread::sleep(Duration::from_micros(50));
            }
            Syscall::Other if pending.request.is_open() => {
                return Err(io::Error::other("its system call is not one that execfs knows"));
            }
            _ => return Ok(None),
        }
    }
    Ok(pending.call())
}

/// Whether the exec ends at `path`, because that is the wrong type of file.
fn stops_at(prediction: &Prediction, path: &Path) -> bool {
    matches!(prediction.diagnosis.cause, Cause::NotAFile | Cause::NotADirectory)
        && prediction.on_mount.last().is_some_and(|last| last == path)
}

/// Where the caller's absolute and relative paths begin.
struct CallerDirs {
    root: Arc<OwnedFd>,
    cwd: Option<OwnedFd>,
}

impl CallerDirs {
    /// `cwd` is the link in `/proc/PID` for relative paths, if there can be any.
    fn open(thread: &Process, cwd: Option<&str>) -> io::Result<Self> {
        Ok(Self {
            root: thread.follow("root")?.into(),
            cwd: cwd.and_then(|link| thread.follow(link).ok()),
        })
    }

    fn context<'a>(
        &'a self,
        credentials: &'a Credentials,
        workload: &'a Workload,
        served: &'a [&'a dyn SourceView],
    ) -> ExecContext<'a> {
        let cwd = self.cwd.as_ref().map(AsFd::as_fd);
        ExecContext { credentials, workload: Some(workload), root: self.root.as_fd(), cwd, served }
    }
}
