//! Whether a waiting thread is inside execve, and what it asked for.
//!
//! Of the caller's memory, only the path, 16 bytes where the verb is, and root's `CNI_ARGS` are
//! read. To find a variable, the start of each one before it is read too, as far as the wanted name
//! is long.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::Process;
use super::thread_state::{Registers, ThreadState};
use crate::model::RawName;

/// execve and execveat for a 32-bit program on this kernel. libc has only the native numbers.
const COMPAT_EXECS: Option<(libc::c_long, libc::c_long)> = if cfg!(target_arch = "x86_64") {
    Some((11, 358))
} else if cfg!(target_arch = "aarch64") {
    Some((11, 387))
} else {
    None
};

/// How far to look for a variable.
const MAX_VARIABLES: usize = 1024;

/// A runtime's `CNI_ARGS` has two names, two ids and their keys, which is at most 500 bytes.
const MAX_CNI_ARGS: usize = 2048;

/// What a thread is doing, as far as an exec is concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syscall {
    /// The thread has not gone to sleep yet. Ask again.
    Running,
    Exec(ExecCall),
    /// execveat with `AT_EXECVE_CHECK`, which opens the file as an exec does, and runs nothing.
    Check,
    Other,
}

/// The registers of an execve or execveat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ExecCall {
    /// What a relative path starts from, if not the working directory.
    pub dir_fd: Option<i32>,
    path: u64,
    argv: u64,
    #[serde(default)]
    envp: u64,
    stack: u64,
    pointer_size: usize,
}

/// Where a call carries its verb.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VerbLocation {
    /// `argv[1]`.
    FirstArgument,
    /// The value of this variable.
    Variable(&'static str),
    /// A call has none, and neither its arguments nor its environment may be read.
    None,
}

/// The arguments of an execve, from the caller's memory. They are untrusted: the caller may have
/// changed them since the kernel read them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExecArgs {
    pub path: Option<RawName>,
    pub verb: Option<&'static str>,
    pub for_pod: Option<RawName>,
}

impl From<ThreadState> for Syscall {
    fn from(state: ThreadState) -> Self {
        let registers = match state {
            ThreadState::Running => return Self::Running,
            ThreadState::OutsideSyscall => return Self::Other,
            ThreadState::InSyscall(registers) => registers,
        };
        let Registers { number, arguments: [first, second, third, fourth, fifth], stack } =
            registers;
        let (is_at, pointer_size) = match COMPAT_EXECS.filter(|_| registers.is_32_bit()) {
            Some((execve, execveat)) if number == execve || number == execveat => {
                (number == execveat, 4)
            }
            _ if number == libc::SYS_execve || number == libc::SYS_execveat => {
                (number == libc::SYS_execveat, size_of::<usize>())
            }
            _ => return Self::Other,
        };
        if is_at && fifth as i32 & libc::AT_EXECVE_CHECK != 0 {
            return Self::Check;
        }
        let (dir_fd, path, argv, envp) = if is_at {
            (first as i32, second, third, fourth)
        } else {
            (libc::AT_FDCWD, first, second, third)
        };
        let dir_fd = (dir_fd != libc::AT_FDCWD).then_some(dir_fd);
        Self::Exec(ExecCall { dir_fd, path, argv, envp, stack, pointer_size })
    }
}

impl ExecCall {
    /// This can block for ever: the memory may have to be paged in from a stalled filesystem.
    ///
    /// The verb is kept only if it is one of `verbs`. Any other may be a Secret.
    /// `pod_variable` must be `None` unless the caller is root, since anyone can claim any pod.
    pub fn read_args(
        &self,
        thread: &Process,
        with_path: bool,
        source: VerbLocation,
        verbs: &[&'static str],
        pod_variable: Option<&str>,
    ) -> ExecArgs {
        let Ok(memory) = thread.file("mem") else { return ExecArgs::default() };
        let path = with_path.then(|| read_string(&memory, self.path, libc::PATH_MAX as usize).ok());
        let path = path.flatten().map(|path| RawName::from_bytes(&path));
        let verb = self.read_verb(&memory, source, verbs);
        let for_pod = verb.and(pod_variable).and_then(|name| {
            let value = read_string(&memory, self.variable(&memory, name)?, MAX_CNI_ARGS);
            pod_in_cni_args(&value.ok()?)
        });
        ExecArgs { path, verb, for_pod }
    }

    fn read_verb(
        &self,
        memory: &File,
        source: VerbLocation,
        verbs: &[&'static str],
    ) -> Option<&'static str> {
        let address = match source {
            VerbLocation::FirstArgument => self.strings(memory, self.argv).nth(1)?,
            VerbLocation::Variable(name) => self.variable(memory, name)?,
            VerbLocation::None => return None,
        };
        let text = read_string(memory, address, 16).ok()?;
        verbs.iter().copied().find(|verb| verb.as_bytes() == text)
    }

    /// The address of the variable's value.
    fn variable(&self, memory: &File, name: &str) -> Option<u64> {
        let wanted = format!("{name}=");
        let mut start = vec![0; wanted.len()];
        let entry = self.strings(memory, self.envp).find(|&entry| {
            memory.read_exact_at(&mut start, entry).is_ok() && start == wanted.as_bytes()
        });
        entry?.checked_add(wanted.len() as u64)
    }

    /// The addresses in `argv` or `envp`.
    fn strings(&self, memory: &File, array: u64) -> impl Iterator<Item = u64> {
        let size = self.pointer_size;
        let mut bytes = bytes_from(memory, array, u64::MAX);
        let next_address = move || {
            let pointer = Vec::from_iter(bytes.by_ref().take(size));
            let address = match size {
                4 => u32::from_ne_bytes(pointer.try_into().ok()?).into(),
                _ => u64::from_ne_bytes(pointer.try_into().ok()?),
            };
            (address != 0).then_some(address)
        };
        std::iter::from_fn(next_address).take(MAX_VARIABLES)
    }
}

/// `namespace/name`, from `KEY=VALUE;…`. Text that Kubernetes would not take for a name is dropped.
pub fn pod_in_cni_args(args: &[u8]) -> Option<RawName> {
    let name = |key: &[u8], limit: usize| {
        let mut pairs = args.rsplit(|&byte| byte == b';');
        let value = pairs.find_map(|pair| pair.strip_prefix(key))?;
        let is_allowed = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
        ((1..=limit).contains(&value.len()) && value.iter().all(is_allowed)).then_some(value)
    };
    let names = [name(b"K8S_POD_NAMESPACE=", 63)?, name(b"K8S_POD_NAME=", 253)?];
    Some(RawName::from_bytes(&names.join(&b'/')))
}

/// At most `limit` bytes of memory from `start` on, read in blocks as they are wanted. A block is
/// aligned, so it never touches a page that the wanted bytes do not reach into.
fn bytes_from(memory: &File, mut start: u64, limit: u64) -> impl Iterator<Item = u8> {
    const BLOCK: u64 = 256;
    let end = start.saturating_add(limit);
    let next_block = move || {
        let mut block = vec![0; (BLOCK - start % BLOCK).min(end - start) as usize];
        memory.read_exact_at(&mut block, start).ok()?;
        start += block.len() as u64;
        (!block.is_empty()).then_some(block)
    };
    std::iter::from_fn(next_block).flatten()
}

/// Fails unless the string ends within `limit` bytes.
pub(super) fn read_string(memory: &File, start: u64, limit: usize) -> io::Result<Vec<u8>> {
    let mut string = Vec::new();
    for byte in bytes_from(memory, start, limit as u64) {
        if byte == 0 {
            return Ok(string);
        }
        string.push(byte);
    }
    Err(io::ErrorKind::InvalidData.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(number: libc::c_long) -> Option<Syscall> {
        parse_line(&format!("{number} 0x3 0x20 0x30 0x0 0x0 0x0 0x7ffc00000000 0x401000\n"))
    }

    fn parse_line(line: &str) -> Option<Syscall> {
        ThreadState::parse(line.as_bytes()).map(Syscall::from)
    }

    #[test]
    fn tells_an_exec_from_any_other_call() {
        assert!(matches!(
            parse(libc::SYS_execve),
            Some(Syscall::Exec(ExecCall { dir_fd: None, path: 3, argv: 0x20, .. }))
        ));
        assert!(matches!(
            parse(libc::SYS_execveat),
            Some(Syscall::Exec(ExecCall { dir_fd: Some(3), path: 0x20, argv: 0x30, .. }))
        ));
        assert_eq!(parse(libc::SYS_statx), Some(Syscall::Other));
        assert_eq!(parse(11), Some(Syscall::Other));
        assert_eq!(parse_line("-1 0x7ffc 0x4010\n"), Some(Syscall::Other));
        assert_eq!(parse_line("running\n"), Some(Syscall::Running));
    }
}
