//! Which system call on a file a thread is waiting in.
//!
//! A FUSE request does not say why the kernel sends it. A GETATTR may be for stat(2) or for a
//! permission check, and the two can need different answers. This reads only the thread's
//! registers, which it cannot change while it waits, and none of its memory.

use std::time::{Duration, Instant};

use super::CallerProc;

/// The number of execve(2) for a 32-bit program, on x86 and on Arm.
const COMPAT_EXECVE: libc::c_long = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileCall {
    /// stat(2) and its relatives that take a path.
    Stat,
    Fstat,
    /// Another call that only asks about a file, such as access(2) or getxattr(2).
    Query,
    Exec,
    /// With the flags of open(2).
    Open(i32),
    ChangeDirectory,
    Chmod,
    /// Any other change to a file's attributes or its size.
    SetAttributes,
    /// A new directory, link or special file.
    Create,
    Rename,
    Delete,
    /// Any other call, one through io_uring, most calls of a 32-bit program, or a thread that
    /// cannot be read.
    Unknown,
}

impl FileCall {
    /// A thread that has just sent a request may not be asleep yet. It gets `patience` for that.
    pub fn of(caller: &CallerProc, patience: Duration) -> Self {
        let deadline = Instant::now() + patience;
        while let Ok(line) = caller.thread().and_then(|thread| thread.read_record("syscall")) {
            if !line.starts_with(b"running") || Instant::now() >= deadline {
                return Self::parse(&line).unwrap_or(Self::Unknown);
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        Self::Unknown
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace();
        let number = words.next()?.parse().ok()?;
        let registers = words.map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        let [_, second, third, _, _, _, stack, _] = registers.collect::<Option<Vec<_>>>()?[..]
        else {
            return None;
        };
        if stack <= u32::MAX.into() {
            return (number == COMPAT_EXECVE).then_some(Self::Exec);
        }
        Self::common_call(number, third).or_else(|| Self::older_call(number, second))
    }

    fn common_call(number: libc::c_long, third: u64) -> Option<Self> {
        use libc::*;
        /// libc has this number for only some targets.
        const FCHMODAT2: c_long = 452;
        #[expect(non_upper_case_globals, reason = "libc's names")]
        Some(match number {
            SYS_newfstatat | SYS_statx => Self::Stat,
            SYS_fstat => Self::Fstat,
            SYS_faccessat
            | SYS_faccessat2
            | SYS_readlinkat
            | SYS_statfs
            | SYS_getxattr
            | SYS_lgetxattr
            | SYS_listxattr
            | SYS_llistxattr
            | SYS_inotify_add_watch
            | SYS_connect => Self::Query,
            SYS_execve | SYS_execveat => Self::Exec,
            SYS_openat => Self::Open(third as i32),
            SYS_chdir | SYS_fchdir => Self::ChangeDirectory,
            SYS_fchmod | SYS_fchmodat | FCHMODAT2 => Self::Chmod,
            SYS_fchown | SYS_fchownat | SYS_truncate | SYS_utimensat | SYS_setxattr
            | SYS_lsetxattr | SYS_removexattr | SYS_lremovexattr => Self::SetAttributes,
            SYS_mkdirat | SYS_mknodat | SYS_symlinkat | SYS_linkat => Self::Create,
            SYS_renameat2 => Self::Rename,
            SYS_unlinkat => Self::Delete,
            _ => return None,
        })
    }

    #[cfg(target_arch = "x86_64")]
    fn older_call(number: libc::c_long, second: u64) -> Option<Self> {
        use libc::*;
        #[expect(non_upper_case_globals, reason = "libc's names")]
        Some(match number {
            SYS_stat | SYS_lstat => Self::Stat,
            // Through `int 0x80` the same number is mount(2), which has a pointer here.
            SYS_access if second as u32 <= 7 => Self::Query,
            SYS_readlink => Self::Query,
            SYS_open => Self::Open(second as i32),
            SYS_creat => Self::Open(O_CREAT | O_WRONLY | O_TRUNC),
            SYS_chmod => Self::Chmod,
            SYS_chown | SYS_lchown => Self::SetAttributes,
            SYS_mkdir | SYS_mknod | SYS_symlink | SYS_link => Self::Create,
            SYS_rename | SYS_renameat => Self::Rename,
            SYS_unlink | SYS_rmdir => Self::Delete,
            _ => return None,
        })
    }

    /// arm64 has only one older call.
    #[cfg(not(target_arch = "x86_64"))]
    fn older_call(number: libc::c_long, _: u64) -> Option<Self> {
        const RENAMEAT: libc::c_long = 38;
        (number == RENAMEAT).then_some(Self::Rename)
    }

    /// Whether the call may hand the attributes in a GETATTR reply to its caller.
    pub fn may_return_attributes(self) -> bool {
        matches!(self, Self::Stat | Self::Fstat | Self::Unknown)
    }

    /// Whether a call that looks a name up may leave its caller with a descriptor or a mount for
    /// the file, without a permission check on that file. fstat(2) looks no name up, but through
    /// `int 0x80` its number is open(2).
    pub fn may_keep_file_unchecked(self) -> bool {
        match self {
            Self::Open(flags) => flags & libc::O_PATH != 0,
            call => matches!(call, Self::Fstat | Self::Unknown),
        }
    }
}
