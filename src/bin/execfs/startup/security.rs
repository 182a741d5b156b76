//! The checks of SELinux and AppArmor. Each is put to the running kernel, with the caller's label.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::statfs::fstatfs;
use nix::sys::statvfs::FsFlags;

use super::apparmor::{self, Profile};
use crate::exec::error::{Denial, ExecError};
use crate::exec::label::{LabelCheck, LabelError};
use crate::exec::predict::{CheckedFile, Operation, SecurityModule};
use crate::exec::{ExecContext, SourceView};
use crate::model::{FileKind, RawName, reason};
use crate::policy::Grant;
use crate::proc::Process;
use crate::sys::file;
use crate::sys::selinux::{self, Class, Label};

/// What a security module knows the caller as.
#[derive(Clone, Debug)]
pub enum Confinement {
    None,
    Selinux(Label),
    AppArmor(Profile),
    /// Why that is not known.
    Unknown(String),
}

impl Confinement {
    pub fn of(process: &Process) -> Self {
        let read = || -> io::Result<_> {
            if selinux::is_enabled() {
                return Ok(Self::Selinux(Label::parse(&process.read("attr/current")?)?));
            }
            match process.read("attr/apparmor/current") {
                // The kernel has no AppArmor, or it is turned off.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL)) => {
                    Ok(Self::None)
                }
                current => Ok(Profile::parse(&current?).map_or(Self::None, Self::AppArmor)),
            }
        };
        read().unwrap_or_else(|error| {
            Self::Unknown(format!("its label cannot be read: {}", reason(error)))
        })
    }

    /// Of a caller that is only a user. Under SELinux every process has a label, and under
    /// AppArmor only those that were given a profile.
    pub fn of_user() -> Self {
        match selinux::is_enabled() && selinux::is_enforcing().unwrap_or(true) {
            true => Self::Unknown("SELinux is enforcing, and only a process has a label".into()),
            false => Self::None,
        }
    }
}

/// Follows the caller's label through one exec.
pub struct SecurityCheck {
    confinement: RefCell<Confinement>,
    has_started: Cell<bool>,
    /// The first question that got no answer.
    unanswered: RefCell<Option<String>>,
}

impl SecurityCheck {
    pub fn new(confinement: &Confinement) -> Self {
        let confinement = RefCell::new(confinement.clone());
        Self { confinement, has_started: Cell::new(false), unanswered: RefCell::new(None) }
    }

    pub fn unanswered(&self) -> Option<ExecError> {
        self.unanswered.take().map(ExecError::SecurityUnknown)
    }

    fn ask_apparmor(
        &self,
        profile: &Profile,
        context: &ExecContext,
        object: &CheckedFile,
        operation: Operation,
    ) -> Result<Option<Denial>, String> {
        let (wanted, verb) = match operation {
            Operation::Search | Operation::FollowLink | Operation::OpenForExec => return Ok(None),
            Operation::Run => (apparmor::EXECUTE, "execute"),
            Operation::Read => (apparmor::READ, "read"),
            Operation::Map => (apparmor::MAP, "map"),
        };
        let failed = |error| format!("AppArmor cannot be asked: {}", reason(error));
        let path = path_in_namespace(context, object.path).map_err(failed)?;
        if profile.allows(&path, object.owner == context.credentials.uid, wanted).map_err(failed)? {
            return Ok(None);
        }
        let (profile, path) = (profile.name.clone(), RawName::new(path));
        if self.has_started.get() {
            return Err(format!(
                "the AppArmor profile {} may not {verb} {}, and AppArmor does not tell whether \
                 the program would keep that profile",
                profile.shell(),
                path.shell()
            ));
        }
        Ok(Some(Denial::AppArmor { profile, path }))
    }
}

impl SecurityModule for SecurityCheck {
    /// A question with no answer does not end the walk, which may still find a certain failure.
    fn check(
        &self,
        context: &ExecContext,
        object: &CheckedFile,
        operation: Operation,
    ) -> Result<(), ExecError> {
        let answer = match &mut *self.confinement.borrow_mut() {
            Confinement::None => Ok(None),
            Confinement::Unknown(why) => Err(why.clone()),
            Confinement::Selinux(label) => ask_selinux(label, object, operation)
                .map_err(|error| format!("SELinux cannot be asked: {}", reason(error))),
            Confinement::AppArmor(profile) => {
                self.ask_apparmor(profile, context, object, operation)
            }
        };
        self.has_started.set(self.has_started.get() || operation == Operation::Run);
        let denial = answer.unwrap_or_else(|why| {
            self.unanswered.borrow_mut().get_or_insert(why);
            None
        });
        let fails_execve = !matches!(operation, Operation::Read | Operation::Map);
        denial.map_or(Ok(()), |denial| Err(ExecError::Denied { denial, fails_execve }))
    }

    fn check_in_source(
        &self,
        context: &ExecContext,
        mount: &dyn SourceView,
        path: &Path,
        fd: BorrowedFd,
    ) -> Result<(), ExecError> {
        let Confinement::Selinux(caller) = &*self.confinement.borrow() else { return Ok(()) };
        let has_grant = |grant: &Grant| {
            grant.names(context.credentials)
                && context.workload.is_none_or(|workload| grant.workloads.include(workload))
        };
        match (LabelCheck { mount, caller, has_grant: &has_grant }).execute(path, fd) {
            Ok(()) => {}
            Err(LabelError::Denied(denial)) => {
                return Err(ExecError::Denied { denial, fails_execve: true });
            }
            Err(LabelError::Failed(errno)) => {
                let why = format!("SELinux cannot be asked: {}", reason(errno));
                self.unanswered.borrow_mut().get_or_insert(why);
            }
        }
        Ok(())
    }
}

/// After [`Operation::Run`], `source` is the new program's label.
fn ask_selinux(
    source: &mut Label,
    object: &CheckedFile,
    operation: Operation,
) -> io::Result<Option<Denial>> {
    let target = object.mount_label.cloned().map_or_else(|| Label::of_file(object.fd), Ok)?;
    let ask = |source: &Label, target: &Label, class, permissions: &[&'static str]| {
        let denial = |permission| Denial::Selinux {
            source: source.clone(),
            target: target.clone(),
            permission,
        };
        source.denied(target, class, permissions).map(|permission| permission.map(denial))
    };
    let (class, permissions): (_, &[_]) = match operation {
        Operation::Search => (Class::DIR, &["search"]),
        Operation::FollowLink => (FileKind::Symlink.into(), &["read"]),
        Operation::OpenForExec => (Class::FILE, &["execute", "read", "open"]),
        Operation::Read => (Class::FILE, &["read", "open"]),
        Operation::Map => (Class::FILE, &["map", "read", "execute"]),
        Operation::Run => {
            // On a nosuid mount, as execfs is, the program keeps the caller's label.
            let is_nosuid = object.mount_label.is_some()
                || fstatfs(object.fd)?.flags().contains(FsFlags::ST_NOSUID);
            let next = source.transition(&target, Class::PROCESS, OsStr::new(""))?;
            if !is_nosuid && next != *source {
                let denial = ask(source, &next, Class::PROCESS, &["transition"])?;
                *source = next;
                return Ok(denial.or(ask(source, &target, Class::FILE, &["entrypoint"])?));
            }
            (Class::FILE, &["execute_no_trans"])
        }
    };
    ask(source, &target, class, permissions)
}

/// AppArmor's paths start at the top of the mount namespace, even after a chroot.
fn path_in_namespace(context: &ExecContext, path: &Path) -> io::Result<PathBuf> {
    let start = if path.has_root() { Some(context.root) } else { context.cwd };
    let start = fs::read_link(file::magic_link(&start.ok_or(io::ErrorKind::NotFound)?))?;
    Ok(start.join(path.strip_prefix("/").unwrap_or(path)))
}
