//! The credentials of one thread. These are raw system calls, since libc's change every thread.

use std::marker::PhantomData;

use nix::Result;
use nix::errno::Errno;
use nix::sys::prctl::{set_dumpable, set_no_new_privs};
use nix::sys::resource::{Resource, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::nix_errno;
use crate::model::{Capabilities, Credentials, Gid, Uid};

/// The capabilities that change the result of a filesystem operation. The others affect only checks
/// that the kernel has already made on the mount.
const DROPPED_CAPS: u64 = Capabilities::FSETID.0 | Capabilities::SYS_RESOURCE.0;

fn set_groups(groups: &[Gid]) -> Result<()> {
    let raw = |gid: &Gid| rustix::thread::Gid::from_raw_unchecked(gid.0);
    rustix::thread::set_thread_groups(&groups.iter().map(raw).collect::<Vec<_>>())
        .map_err(nix_errno)
}

fn set_fs_ids(uid: Uid, gid: Gid) -> Result<()> {
    let uid = uid.0.into();
    let gid = gid.0.into();
    nix::unistd::setfsgid(gid);
    nix::unistd::setfsuid(uid);
    // These report no error, only the id that was in force before.
    let succeeded = nix::unistd::setfsgid(gid) == gid && nix::unistd::setfsuid(uid) == uid;
    if succeeded { set_dumpable(false) } else { Err(Errno::EPERM) }
}

/// A piped `core_pattern` ignores every `RLIMIT_CORE` but 1, which a hard limit of 0 prevents. And
/// each change of fsuid or fsgid resets `PR_SET_DUMPABLE` to `fs.suid_dumpable`. So we use both.
pub fn forbid_core_dumps() -> Result<()> {
    _ = setrlimit(Resource::RLIMIT_CORE, 1, 1);
    set_dumpable(false)
}

/// Makes this process a user that owns nothing and has no capability. This cannot be undone. Unlike
/// `nobody`, that user has no other process which could trace this one.
pub fn give_up_root() -> Result<()> {
    const UNUSED_ID: u32 = u32::MAX - 1;
    let (uid, gid) = (UNUSED_ID.into(), UNUSED_ID.into());
    nix::unistd::setgroups(&[])?;
    nix::unistd::setresgid(gid, gid, gid)?;
    nix::unistd::setresuid(uid, uid, uid)?;
    set_dumpable(false).and_then(|()| set_no_new_privs())
}

/// Makes `call` as root with another fsgid. It is not made if the ids cannot be set.
pub(super) fn with_fsgid(gid: Gid, call: impl FnOnce() -> Result<()>) -> Result<()> {
    let result = set_fs_ids(Uid::ROOT, gid).and_then(|()| call());
    set_fs_ids(Uid::ROOT, Gid(0)).and(result)
}

/// While this lives, the thread's file operations run with a caller's credentials.
#[must_use]
pub struct CredentialsGuard {
    own: CapabilitySets,
    this_thread: PhantomData<*const ()>,
}

impl CredentialsGuard {
    pub fn as_caller(caller: &Credentials) -> Result<Self> {
        let mut sets = capabilities(None).map_err(nix_errno)?;
        let guard = Self { own: sets, this_thread: PhantomData };
        set_groups(&caller.groups)?;
        set_fs_ids(caller.uid, caller.gid)?;
        // Leaving fsuid 0 cleared the file capabilities, so this also brings those back.
        sets.effective -= CapabilitySet::from_bits_retain(DROPPED_CAPS & !caller.capabilities.0);
        set_capabilities(None, sets).map_err(nix_errno)?;
        Ok(guard)
    }
}

/// Sets the umask of this thread alone. The filesystem applies it, or a default ACL in its place.
pub fn set_thread_umask(umask: u32) -> Result<()> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS)?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(umask));
    Ok(())
}

impl Drop for CredentialsGuard {
    fn drop(&mut self) {
        let restored = set_fs_ids(Uid::ROOT, Gid(0))
            .and_then(|()| set_groups(&[]))
            .and_then(|()| set_capabilities(None, self.own).map_err(nix_errno));
        if let Err(errno) = restored {
            // The next request would be served with the wrong credentials.
            tracing::error!("cannot restore a worker's credentials: {errno}");
            std::process::abort();
        }
    }
}
