//! Requests to our own mount, from a thread that does not hold the FUSE connection open.
//!
//! A thread cannot be killed while it waits for a request that the daemon has read. If it shared
//! the process's descriptors, it would keep /dev/fuse open after the daemon and the courier are
//! killed. The kernel would then never abort the connection, and every caller would hang.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::{Mode, UtimensatFlags, mkdirat, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};

use super::creds::with_fsgid;
use super::{file, mount, nix_errno, threads};
use crate::model::acl::ACCESS_XATTR;
use crate::model::{Device, Gid};

/// Plain data only: a descriptor means nothing on the other thread.
pub enum MountRequest {
    Statfs,
    /// Asks twice for a file's size, and twice for its ACL. EEXIST means that an answer came again.
    AskTwice(PathBuf),
    SetTimes {
        directory: PathBuf,
        time: TimeSpec,
    },
    /// Unmounts execfs, and attaches the mounts that were at `paths` on it below `to`.
    UnmountAndMove {
        paths: Vec<PathBuf>,
        to: PathBuf,
    },
    /// A call that is made with `gid` as the fsgid, or not at all.
    Name {
        call: NameCall,
        path: PathBuf,
        gid: Gid,
    },
}

pub enum NameCall {
    /// Makes the kernel send a LOOKUP even if it has the name cached, and changes nothing.
    LookUp,
    Mkdir,
    Unlink,
    Rmdir,
}

pub struct MountClient {
    requests: Sender<MountRequest>,
    finished: Receiver<nix::Result<()>>,
}

impl MountClient {
    pub fn spawn(mountpoint: PathBuf, device: Device) -> io::Result<Self> {
        let (requests, received) = mpsc::channel();
        let (finish, finished) = mpsc::channel();
        threads::spawn("mount-client", move || {
            // SAFETY: this closes descriptors only in a copy of the table that is this thread's
            // own. The thread runs no code but that below, which is given no descriptor, uses no
            // global one (it does not log), and lets none that it opens reach another thread.
            unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
            for request in received {
                _ = finish.send(perform(&request, &mountpoint, device));
            }
        })?;
        Ok(Self { requests, finished })
    }

    /// Returns when the request has succeeded or failed. This wait can be killed.
    pub fn send(&self, request: MountRequest) -> nix::Result<()> {
        _ = self.requests.send(request);
        self.finished.recv().unwrap_or(Err(Errno::EPIPE))
    }
}

fn perform(request: &MountRequest, mountpoint: &Path, device: Device) -> nix::Result<()> {
    let root = file::open_path(mountpoint)?;
    match perform_in(&root, request, mountpoint, device) {
        // A call that only raises an event changes nothing, but the kernel does not know that.
        Err(Errno::EROFS) => {
            let writable = mount::clone_mount(root)?;
            mount::set_read_only(&writable, false)?;
            perform_in(&writable, request, mountpoint, device)
        }
        result => result,
    }
}

fn perform_in(
    root: &OwnedFd,
    request: &MountRequest,
    mountpoint: &Path,
    device: Device,
) -> nix::Result<()> {
    // EXDEV once the path leads to another filesystem, which would really change.
    let open = |path: &Path| -> nix::Result<OwnedFd> {
        let fd = file::open_path_beneath(root, path)?;
        let is_ours = file::stat_cached(&fd, "".as_ref())?.device == device;
        if is_ours { Ok(fd) } else { Err(Errno::EXDEV) }
    };
    match request {
        MountRequest::Statfs => nix::sys::statfs::fstatfs(open(Path::new(""))?).map(drop),
        MountRequest::AskTwice(name) => {
            let path = mountpoint.join(name);
            let size = || nix::sys::stat::stat(&path).map(|stat| stat.st_size);
            let acl = || {
                let mut value = [0; 64];
                rustix::fs::getxattr(&path, ACCESS_XATTR, &mut value).map_err(nix_errno)?;
                nix::Result::Ok(value)
            };
            // An open file keeps the inode, and with it whatever the kernel has cached.
            let _held = file::open_path(&path)?;
            if size()? == size()? || acl()? == acl()? { Err(Errno::EEXIST) } else { Ok(()) }
        }
        MountRequest::SetTimes { directory, time } => {
            utimensat(open(directory)?, ".", time, time, UtimensatFlags::NoFollowSymlink)
        }
        MountRequest::UnmountAndMove { paths, to } => {
            open(Path::new(""))?;
            let copy = |path| mount::clone_tree(file::open_path_beneath(root, path)?);
            let copies: Vec<_> = paths.iter().map(copy).collect();
            mount::detach(mountpoint)?;
            let attach =
                |(copy, path): (nix::Result<_>, _)| mount::attach_tree(copy?, &to.join(path));
            // One failure must not lose the others.
            let results: Vec<_> = copies.into_iter().zip(paths).map(attach).collect();
            results.into_iter().collect()
        }
        MountRequest::Name { call, path, gid } => {
            let (parent, leaf) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
            let parent = open(parent)?;
            with_fsgid(*gid, || match call {
                // The new name is looked up afresh, and then a link to a directory is refused.
                NameCall::LookUp => linkat(&parent, ".", &parent, leaf, AtFlags::empty()),
                NameCall::Mkdir => mkdirat(&parent, leaf, Mode::S_IRWXU),
                NameCall::Unlink => unlinkat(&parent, leaf, UnlinkatFlags::NoRemoveDir),
                NameCall::Rmdir => unlinkat(&parent, leaf, UnlinkatFlags::RemoveDir),
            })
        }
    }
}
