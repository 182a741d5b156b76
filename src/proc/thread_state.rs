//! `/proc/PID/syscall`: the system call that a thread sleeps in.
//!
//! This comes from the thread's registers, which it cannot change while it waits for a reply.

use std::io;

use super::Process;
use super::process::LastOpened;
use crate::sys::threads;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadState {
    /// The thread has not gone to sleep yet. Ask again.
    Running,
    InSyscall(Registers),
    /// It sleeps for another reason, such as a page fault.
    OutsideSyscall,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    pub number: libc::c_long,
    pub arguments: [u64; 5],
    pub stack: u64,
}

impl Registers {
    /// A 32-bit program numbers its calls differently, and only its stack gives it away.
    pub fn is_32_bit(&self) -> bool {
        self.stack <= u32::MAX.into()
    }
}

impl ThreadState {
    pub fn of(thread: &Process) -> io::Result<Self> {
        Self::parse(&thread.read_record("syscall")?).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// The same for the sender of a FUSE request. One exec sends three requests that need this.
    pub(super) fn of_waiting(thread: &Process) -> io::Result<Self> {
        static FILE: LastOpened = LastOpened::new();
        match FILE.read(format!("/proc/{}/syscall", thread.id).as_ref()) {
            Ok(line) => Self::parse(&line).ok_or(io::ErrorKind::InvalidData.into()),
            // That may be why the request has failed, and such an exec needs its line too.
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                threads::with_own_descriptors(|| Self::of(thread))
            }
            Err(error) => Err(error),
        }
    }

    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace();
        let number = match words.next()? {
            "running" => return Some(Self::Running),
            number => number.parse().ok()?,
        };
        let registers = words.map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        Some(match <[u64; 8]>::try_from(registers.collect::<Option<Vec<_>>>()?) {
            Ok([arguments @ .., _, stack, _]) => {
                Self::InSyscall(Registers { number, arguments, stack })
            }
            Err(_) => Self::OutsideSyscall,
        })
    }
}
