//! The checks of the security modules. Those of SELinux and AppArmor are put to the running kernel,
//! with the caller's label.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::statfs::fstatfs;
use nix::sys::statvfs::FsFlags;

use super::apparmor::{self, Profile};
use super::capabilities::PrivilegeLimits;
use crate::exec::error::{Denial, ExecError};
use crate::exec::label::{LabelCheck, LabelError};
use crate::exec::predict::{CheckedFile, Operation, SecurityModule};
use crate::exec::{ExecContext, SourceView};
use crate::model::{FileKind, RawName, reason};
use crate::policy::Grant;
use crate::proc::Process;
use crate::sys::file;
use crate::sys::selinux::{self, Class, Label};

/// What the security modules know of a caller.
#[derive(Clone, Debug)]
pub struct Confinement {
    label: CallerLabel,
    limits: PrivilegeLimits,
}

impl Confinement {
    pub fn of(process: &Process) -> Self {
        let limits = PrivilegeLimits::of(process).unwrap_or(PrivilegeLimits::NONE);
        Self { label: CallerLabel::of(process), limits }
    }

    /// Of a caller that is only a user.
    pub fn of_user() -> Self {
        Self { label: CallerLabel::of_user(), limits: PrivilegeLimits::NONE }
    }
}

#[derive(Clone, Debug)]
enum CallerLabel {
    None,
    Selinux(Domains),
    AppArmor(Profile),
    /// Why that is not known.
    Unknown(String),
}

/// The kernel opens an interpreter and a loader with the caller's label, although it has chosen the
/// new program's by then.
#[derive(Clone, Debug)]
struct Domains {
    current: Label,
    /// Differs from `current` only from [`Operation::Run`] until [`Operation::Start`].
    next: Label,
}

impl CallerLabel {
    fn of(process: &Process) -> Self {
        let read = || -> io::Result<_> {
            if selinux::is_enabled() {
                let current = Label::parse(&process.read("attr/current")?)?;
                return Ok(Self::Selinux(Domains { next: current.clone(), current }));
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

    /// Under SELinux every process has a label, and under AppArmor only those with a profile.
    fn of_user() -> Self {
        match selinux::is_enabled() && selinux::is_enforcing().unwrap_or(true) {
            true => Self::Unknown("SELinux is enforcing, and only a process has a label".into()),
            false => Self::None,
        }
    }
}

/// Follows the caller's label through one exec.
pub struct SecurityCheck {
    label: RefCell<CallerLabel>,
    limits: PrivilegeLimits,
    has_started: Cell<bool>,
    /// The first question that got no answer.
    unanswered: RefCell<Option<String>>,
}

impl SecurityCheck {
    pub fn new(confinement: &Confinement) -> Self {
        let (label, limits) = (RefCell::new(confinement.label.clone()), confinement.limits);
        Self { label, limits, has_started: Cell::new(false), unanswered: RefCell::new(None) }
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
            Operation::Search
            | Operation::FollowLink
            | Operation::OpenForExec
            | Operation::Start => return Ok(None),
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
        if operation == Operation::Start && !is_nosuid(object) && self.limits.refuse(object.fd) {
            return Err(ExecError::Denied { denial: Denial::FileCapabilities, fails_execve: true });
        }
        let answer = match &mut *self.label.borrow_mut() {
            CallerLabel::None => Ok(None),
            CallerLabel::Unknown(why) => Err(why.clone()),
            CallerLabel::Selinux(domains) => ask_selinux(domains, self.limits, object, operation)
                .map_err(|error| format!("SELinux cannot be asked: {}", reason(error))),
            CallerLabel::AppArmor(profile) => {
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
        let CallerLabel::Selinux(Domains { current: caller, .. }) = &*self.label.borrow() else {
            return Ok(());
        };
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

/// A file in the source is run through an execfs mount, which is always `nosuid`.
fn is_nosuid(object: &CheckedFile) -> bool {
    object.is_in_source
        || fstatfs(object.fd).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOSUID))
}

fn ask_selinux(
    Domains { current, next }: &mut Domains,
    limits: PrivilegeLimits,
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
    match operation {
        Operation::Search => ask(current, &target, Class::DIR, &["search"]),
        Operation::FollowLink => ask(current, &target, FileKind::Symlink.into(), &["read"]),
        Operation::OpenForExec => ask(current, &target, Class::FILE, &["execute", "read", "open"]),
        Operation::Run => {
            let new = current.transition(&target, Class::PROCESS, OsStr::new(""))?;
            let obstacles =
                [(is_nosuid(object), "nosuid_transition"), (limits.no_new_privs, "nnp_transition")];
            let needed = obstacles.into_iter().filter_map(|(is, name)| is.then_some(name));
            if new == *current || !may_transition(current, &new, &Vec::from_iter(needed))? {
                return ask(current, &target, Class::FILE, &["execute_no_trans"]);
            }
            *next = new;
            let denial = ask(current, next, Class::PROCESS, &["transition"])?;
            Ok(denial.or(ask(next, &target, Class::FILE, &["entrypoint"])?))
        }
        Operation::Start => {
            current.clone_from(next);
            Ok(None)
        }
        Operation::Read => ask(next, &target, Class::FILE, &["read", "open"]),
        Operation::Map => ask(next, &target, Class::FILE, &["map", "read", "execute"]),
    }
}

/// On a nosuid mount, or with no_new_privs, a program keeps its caller's label unless the policy
/// gives the `needed` permissions.
fn may_transition(from: &Label, to: &Label, needed: &[&str]) -> io::Result<bool> {
    Ok(needed.is_empty()
        || (selinux::has_policy_capability("nnp_nosuid_transition")
            && from.denied(to, Class::PROCESS2, needed)?.is_none()))
}

/// AppArmor's paths start at the top of the mount namespace, even after a chroot.
fn path_in_namespace(context: &ExecContext, path: &Path) -> io::Result<PathBuf> {
    let start = if path.has_root() { Some(context.root) } else { context.cwd };
    let start = fs::read_link(file::magic_link(&start.ok_or(io::ErrorKind::NotFound)?))?;
    Ok(start.join(path.strip_prefix("/").unwrap_or(path)))
}
