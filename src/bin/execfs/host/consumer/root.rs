//! The files of another process, by the names that it uses. Any of this may hang.

use std::cell::Cell;
use std::fs;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Instant;

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::prctl;
use nix::unistd;
use rustix::thread::{self, CapabilitySet};

use crate::host::process_context::ProcessContext;
use crate::host::timeout::SCAN_TIMEOUT;
use crate::model::{Credentials, FileKind, RawName};
use crate::plugin::ConfigFiles;
use crate::proc::Process;
use crate::sys::file;

/// For all the files of one process together.
const MAX_CONFIG_BYTES: u64 = 1 << 20;

pub struct ProcessRoot {
    pub context: ProcessContext,
    /// Where the root is in its mount namespace: `/`, except after a chroot.
    top: PathBuf,
    cwd: PathBuf,
    executable: Option<RawName>,
}

impl ProcessRoot {
    pub fn of(process: &Process) -> io::Result<Self> {
        let top = process.read_link("root")?.as_path().to_owned();
        let cwd = process.read_link("cwd")?;
        Ok(Self {
            context: ProcessContext::of(process)?,
            cwd: Path::new("/").join(cwd.as_path().strip_prefix(&top).unwrap_or("".as_ref())),
            executable: process.read_link("exe").ok(),
            top,
        })
    }

    pub fn absolute(&self, path: &Path) -> PathBuf {
        self.cwd.join(path).components().collect()
    }

    /// The name of the absolute `path` outside the chroot, if there is one.
    pub fn unchrooted(&self, path: &Path) -> PathBuf {
        self.top.components().chain(path.components().skip(1)).collect()
    }

    pub fn open_path(&self, path: &Path) -> nix::Result<OwnedFd> {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        let (path, deadline) = (self.absolute(path), Instant::now() + SCAN_TIMEOUT);
        loop {
            match openat2(&self.context.root, &path, how) {
                // The path has a `..`, and something on the host was renamed or mounted meanwhile.
                Err(Errno::EAGAIN) if Instant::now() < deadline => {}
                result => return result,
            }
        }
    }

    /// `path` as mountinfo would spell it: with no symlink in the part of it that exists.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        let path = self.absolute(path);
        let through = |ancestor: &Path| {
            let real = fs::read_link(file::magic_link(&self.open_path(ancestor).ok()?)).ok()?;
            let real = real.strip_prefix(&self.top).ok()?;
            let is_deleted = real.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
            let rest = path.strip_prefix(ancestor).ok().filter(|_| !is_deleted)?;
            Some(Path::new("/").join(real).join(rest).components().collect())
        };
        path.ancestors().find_map(through).unwrap_or_else(|| path.clone())
    }

    /// Takes the process's file credentials for good, so call this only in a child. The kernel
    /// then refuses any file that the process could not read itself.
    pub fn into_config_files(self) -> io::Result<impl ConfigFiles> {
        let Credentials { uid, gid, groups, capabilities } = &self.context.credentials;
        let mut sets = thread::capabilities(None)?;
        sets.effective &= CapabilitySet::from_bits_retain(capabilities.0);
        // Without CAP_SETGID we keep our groups, so we read only for our own user.
        if sets.permitted.contains(CapabilitySet::SETGID) {
            unistd::setgroups(&groups.iter().map(|it| it.0.into()).collect::<Vec<_>>())?;
            unistd::setresgid(gid.0.into(), gid.0.into(), gid.0.into())?;
        } else if unistd::geteuid().as_raw() != uid.0 {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        prctl::set_keepcaps(true)?;
        unistd::setresuid(uid.0.into(), uid.0.into(), uid.0.into())?;
        thread::set_capabilities(None, sets)?;
        Ok(ProcessFiles { root: self, bytes_left: Cell::new(MAX_CONFIG_BYTES) })
    }
}

struct ProcessFiles {
    root: ProcessRoot,
    bytes_left: Cell<u64>,
}

impl ConfigFiles for ProcessFiles {
    fn read(&self, path: &Path) -> Option<String> {
        let fd = self.root.open_path(path).ok()?;
        // open(2) blocks on a FIFO, and may have an effect on a device.
        file::inode_perms(&fd).ok().filter(|it| it.kind == FileKind::Regular)?;
        let mut file = file::reopen(&fd, OFlag::O_RDONLY).ok()?.take(self.bytes_left.get());
        let text = io::read_to_string(&mut file).ok();
        self.bytes_left.set(file.limit());
        text
    }

    fn list(&self, path: &Path) -> Vec<PathBuf> {
        let Ok(dir) = self.root.open_path(path) else { return Vec::new() };
        let Ok(entries) = fs::read_dir(file::magic_link(&dir)) else { return Vec::new() };
        let mut paths: Vec<_> = entries.flatten().map(|it| path.join(it.file_name())).collect();
        paths.sort();
        paths
    }

    fn kind(&self, path: &Path) -> Option<FileKind> {
        Some(file::stat(&self.root.open_path(path).ok()?).ok()?.kind)
    }

    fn executable(&self) -> Option<&Path> {
        self.root.executable.as_ref().map(RawName::as_path)
    }
}
