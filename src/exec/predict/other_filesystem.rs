//! Filesystems whose own server decides who may do what, whatever the modes say.

use nix::errno::Errno;
use nix::sys::statfs::Statfs;
use nix::unistd::geteuid;

use crate::exec::error::{ExecError, FilesystemRefusal};
use crate::model::{Credentials, ErrnoName};
use crate::sys::creds::CredentialsGuard;
use crate::sys::mountinfo::Mount;

/// Without `allow_other`, the kernel closes a FUSE mount to all but one user, even to root.
pub fn check_mount_owner(mount: &Mount, caller: &Credentials) -> Result<(), ExecError> {
    match mount.fuse.and_then(|fuse| fuse.only_for) {
        Some((owner, group)) if (owner, group) != (caller.uid, caller.gid) => {
            let by = FilesystemRefusal::OnlyFor { owner, caller: caller.uid };
            Err(ExecError::FilesystemRefuses { by, errno: ErrnoName::Eacces })
        }
        _ => Ok(()),
    }
}

/// Without `default_permissions`, the kernel checks only that a program has some execute bit.
pub fn ignores_modes(mount: &Mount) -> bool {
    mount.fuse.is_some_and(|fuse| !fuse.default_permissions)
}

/// The name of `filesystem`, if it is of a kind whose modes often come from its mount options.
pub fn may_fix_modes(filesystem: &Statfs) -> Option<&'static str> {
    const FUSE: u32 = 0x6573_5546;
    const FAT: u32 = 0x4d44;
    const EXFAT: u32 = 0x2011_bab0;
    const CIFS: u32 = 0xff53_4d42;
    const SMB2: u32 = 0xfe53_4d42;
    match filesystem.filesystem_type().0 as u32 {
        FUSE => Some("FUSE"),
        FAT | EXFAT => Some("FAT"),
        CIFS | SMB2 => Some("CIFS"),
        _ => None,
    }
}

/// Makes a request as `caller`, since a FUSE server may answer each user differently.
pub fn ask<T>(
    caller: &Credentials,
    request: impl FnOnce() -> nix::Result<T>,
) -> Result<nix::Result<T>, ExecError> {
    let guard = match geteuid().as_raw() {
        0 => CredentialsGuard::as_caller(caller).map(Some),
        own if own == caller.uid.0 => Ok(None),
        _ => Err(Errno::EPERM),
    };
    let _guard = guard.map_err(|_| {
        ExecError::InspectionFailed(
            "its FUSE server decides, and only root can ask it as another user".into(),
        )
    })?;
    refused(request(), FilesystemRefusal::Server { caller: caller.uid })
}

/// Takes a refusal out of `answer`, and leaves any other error in.
pub fn refused<T>(
    answer: nix::Result<T>,
    by: FilesystemRefusal,
) -> Result<nix::Result<T>, ExecError> {
    let refusal = answer.as_ref().err().and_then(|&errno| ExecError::refused_by(by, errno));
    refusal.map_or(Ok(answer), Err)
}
