//! Which system call on a file a thread is waiting in.
//!
//! A FUSE request does not say why the kernel sends it. A GETATTR may be for stat(2) or for a
//! permission check, and the two can need different answers.

use std::io;
use std::time::Duration;

use super::thread_state::{Registers, ThreadState};
use super::{CallerProc, Process, syscall};
use crate::model::RawName;

/// The number of execve(2) for a 32-bit program, on x86 and on Arm.
const COMPAT_EXECVE: libc::c_long = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileCall {
    /// stat(2) and its relatives that take a path.
    Stat,
    Fstat,
    /// With the flags of open(2).
    Open(PathArgument, i32),
    Chmod,
    /// write(2), and the other calls that change the contents of an open file.
    Write,
    /// mkdir(2), or else a call that makes a symlink or a special file.
    Create {
        path: PathArgument,
        is_directory: bool,
    },
    /// From, to, and the flags of renameat2(2).
    Rename(PathArgument, PathArgument, u32),
    /// rmdir(2), or else unlink(2).
    Delete {
        path: PathArgument,
        is_directory: bool,
    },
    /// Another call that leaves its caller no descriptor, such as execve(2), access(2) or chown(2).
    Other,
    /// The thread has not gone to sleep yet.
    Running,
    /// Any other call, one through io_uring, most calls of a 32-bit program, or a thread that
    /// cannot be read.
    Unknown,
}

/// Where a path is in the caller's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathArgument {
    /// What a relative path starts from, if not the working directory.
    pub dir_fd: Option<i32>,
    address: u64,
}

impl PathArgument {
    fn new(address: u64) -> Self {
        Self { dir_fd: None, address }
    }

    fn at(dir_fd: u64, address: u64) -> Self {
        Self { dir_fd: Some(dir_fd as i32).filter(|&fd| fd != libc::AT_FDCWD), address }
    }

    /// This can block for ever, and the caller may have changed the path since the kernel read it.
    pub fn read(self, thread: &Process) -> io::Result<RawName> {
        let path =
            syscall::read_string(&thread.file("mem")?, self.address, libc::PATH_MAX as usize);
        Ok(RawName::from_bytes(&path?))
    }
}

impl FileCall {
    /// See [`CallerProc::state`] for `patience`.
    pub fn of(caller: &CallerProc, patience: Duration) -> Self {
        match caller.state(patience) {
            Ok(ThreadState::Running) => Some(Self::Running),
            Ok(ThreadState::InSyscall(call)) if call.is_32_bit() => {
                (call.number == COMPAT_EXECVE).then_some(Self::Other)
            }
            Ok(ThreadState::InSyscall(Registers { number, arguments, .. })) => {
                Self::common_call(number, arguments).or_else(|| Self::older_call(number, arguments))
            }
            Ok(ThreadState::OutsideSyscall) | Err(_) => None,
        }
        .unwrap_or(Self::Unknown)
    }

    fn common_call(number: libc::c_long, arguments: [u64; 5]) -> Option<Self> {
        use libc::*;
        /// libc has this number for only some targets.
        const FCHMODAT2: c_long = 452;
        let [first, second, third, fourth, fifth] = arguments;
        let path = PathArgument::at(first, second);
        #[expect(non_upper_case_globals, reason = "libc's names")]
        Some(match number {
            SYS_newfstatat | SYS_statx => Self::Stat,
            SYS_fstat => Self::Fstat,
            SYS_openat => Self::Open(path, third as i32),
            SYS_truncate => Self::Open(PathArgument::new(first), O_WRONLY),
            SYS_fchmod | SYS_fchmodat | FCHMODAT2 => Self::Chmod,
            SYS_write | SYS_pwrite64 | SYS_writev | SYS_pwritev | SYS_pwritev2 | SYS_fallocate
            | SYS_splice | SYS_copy_file_range => Self::Write,
            SYS_mkdirat | SYS_mknodat => Self::Create { path, is_directory: number == SYS_mkdirat },
            SYS_symlinkat => {
                Self::Create { path: PathArgument::at(second, third), is_directory: false }
            }
            SYS_renameat2 => Self::Rename(path, PathArgument::at(third, fourth), fifth as u32),
            SYS_unlinkat => Self::Delete { path, is_directory: third as i32 & AT_REMOVEDIR != 0 },
            SYS_execve
            | SYS_execveat
            | SYS_faccessat
            | SYS_faccessat2
            | SYS_readlinkat
            | SYS_statfs
            | SYS_getxattr
            | SYS_lgetxattr
            | SYS_listxattr
            | SYS_llistxattr
            | SYS_setxattr
            | SYS_lsetxattr
            | SYS_removexattr
            | SYS_lremovexattr
            | SYS_chdir
            | SYS_fchdir
            | SYS_fchown
            | SYS_fchownat
            | SYS_utimensat
            | SYS_linkat
            | SYS_inotify_add_watch
            | SYS_connect => Self::Other,
            _ => return None,
        })
    }

    #[cfg(target_arch = "x86_64")]
    fn older_call(number: libc::c_long, arguments: [u64; 5]) -> Option<Self> {
        use libc::*;
        let [first, second, third, fourth, _] = arguments;
        let path = PathArgument::new(first);
        #[expect(non_upper_case_globals, reason = "libc's names")]
        Some(match number {
            SYS_stat | SYS_lstat => Self::Stat,
            SYS_open => Self::Open(path, second as i32),
            SYS_creat => Self::Open(path, O_CREAT | O_WRONLY | O_TRUNC),
            SYS_chmod => Self::Chmod,
            SYS_mkdir | SYS_mknod => Self::Create { path, is_directory: number == SYS_mkdir },
            SYS_symlink => Self::Create { path: PathArgument::new(second), is_directory: false },
            SYS_rename => Self::Rename(path, PathArgument::new(second), 0),
            SYS_renameat => {
                Self::Rename(PathArgument::at(first, second), PathArgument::at(third, fourth), 0)
            }
            SYS_unlink | SYS_rmdir => Self::Delete { path, is_directory: number == SYS_rmdir },
            // Through `int 0x80` the same number is mount(2), which has a pointer here.
            SYS_access if second as u32 <= 7 => Self::Other,
            SYS_readlink | SYS_chown | SYS_lchown | SYS_link => Self::Other,
            _ => return None,
        })
    }

    /// arm64 has only renameat(2).
    #[cfg(not(target_arch = "x86_64"))]
    fn older_call(number: libc::c_long, arguments: [u64; 5]) -> Option<Self> {
        const RENAMEAT: libc::c_long = 38;
        let [first, second, third, fourth, _] = arguments;
        let (from, to) = (PathArgument::at(first, second), PathArgument::at(third, fourth));
        (number == RENAMEAT).then_some(Self::Rename(from, to, 0))
    }

    /// Whether the call may hand the attributes in a GETATTR reply to its caller.
    pub fn may_return_attributes(self) -> bool {
        matches!(self, Self::Stat | Self::Fstat | Self::Running | Self::Unknown)
    }

    /// Whether a call that looks a name up may leave its caller with a descriptor or a mount for
    /// the file, without a permission check on that file. fstat(2) and a write look no name up, but
    /// through `int 0x80` their numbers are other calls, such as open(2).
    pub fn may_keep_file_unchecked(self) -> bool {
        match self {
            Self::Open(_, flags) => flags & libc::O_PATH != 0,
            call => matches!(call, Self::Fstat | Self::Write | Self::Running | Self::Unknown),
        }
    }
}
