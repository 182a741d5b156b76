//! SELinux's checks against the labels in a mount's source.
//!
//! The kernel checks a caller only against the mount's one label, and the source sees only the
//! daemon. So the daemon asks the policy what the kernel would ask on the disk, and `why` and
//! `doctor` do the same. A grant gives its read, execute and search whatever the label says.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use nix::errno::Errno;

use super::SourceView;
use super::error::Denial;
use crate::model::Perms;
use crate::policy::Grant;
use crate::sys::file;
use crate::sys::selinux::{Class, Label};

pub enum LabelError {
    Denied(Denial),
    /// What cannot be checked is refused.
    Failed(Errno),
}

pub type Result<T = ()> = std::result::Result<T, LabelError>;

impl From<Errno> for LabelError {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

impl From<io::Error> for LabelError {
    fn from(error: io::Error) -> Self {
        tracing::debug!("cannot ask SELinux: {error}");
        match crate::sys::errno(error) {
            errno @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM) => Self::Failed(errno),
            _ => Self::Failed(Errno::EACCES),
        }
    }
}

/// An inode, as SELinux sees it.
pub struct Target {
    pub label: Label,
    pub class: Class,
}

impl Target {
    pub fn of(fd: impl AsFd) -> Result<Self> {
        Ok(Self { class: file::stat(&fd)?.kind.into(), label: Label::of_file(fd)? })
    }

    pub fn require(&self, caller: &Label, permissions: &[&'static str]) -> Result {
        let Some(permission) = caller.denied(&self.label, self.class, permissions)? else {
            return Ok(());
        };
        let denial = Denial::SelinuxOnDisk {
            source: caller.clone(),
            target: self.label.clone(),
            permission,
        };
        Err(LabelError::Denied(denial))
    }
}

pub struct LabelCheck<'a> {
    pub mount: &'a dyn SourceView,
    pub caller: &'a Label,
    /// Whether a grant is for this caller. It is asked only after a denial.
    pub has_grant: &'a dyn Fn(&Grant) -> bool,
}

impl LabelCheck<'_> {
    /// Checks the inode `fd` at `path`, and the search of each directory above it. LOOKUP cannot
    /// check that, since the kernel caches names for all callers. A grant of `granted` replaces
    /// `permissions`.
    pub fn path(
        &self,
        path: &Path,
        fd: impl AsFd,
        permissions: &[&'static str],
        granted: Option<Perms>,
    ) -> Result {
        for directory in path.ancestors().skip(1) {
            // It has just been renamed. On ESTALE, the kernel walks the path again.
            let stale = |errno| if errno == Errno::ENOENT { Errno::ESTALE } else { errno };
            let fd = file::open_path_beneath(self.mount.source(), directory).map_err(stale)?;
            self.inode(directory, fd, &["search"], Some(Perms::EXECUTE))?;
        }
        self.inode(path, fd, permissions, granted)
    }

    /// A type transition for the label on disk does not happen, since the kernel sees only the
    /// mount's label. So it cannot stand in for `execute_no_trans`.
    pub fn execute(&self, path: &Path, fd: impl AsFd) -> Result {
        self.path(path, fd, &["execute", "read", "open", "execute_no_trans"], Some(Perms::EXECUTE))
    }

    fn inode(
        &self,
        path: &Path,
        fd: impl AsFd,
        permissions: &[&'static str],
        granted: Option<Perms>,
    ) -> Result {
        let result = Target::of(&fd)?.require(self.caller, permissions);
        let (Err(_), Some(want)) = (&result, granted) else { return result };
        let policy = self.mount.policy();
        let disk = file::inode_perms(fd)?;
        let mut covering = policy.covering(path, &disk);
        let is_granted =
            covering.any(|(grant, perms)| perms.contains(want) && (self.has_grant)(grant));
        if is_granted { Ok(()) } else { result }
    }
}
