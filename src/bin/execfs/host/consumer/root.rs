//! The files of another process, by the names that it uses. Any of this may hang.

use std::cell::Cell;
use std::collections::HashMap;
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
use crate::model::{Credentials, FileKind, RawName, reason};
use crate::plugin::settings::{self, ConfigFiles, FileFacts, Unreadable};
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
    pub fn into_config_files(
        self,
        environment: HashMap<String, String>,
    ) -> io::Result<impl ConfigFiles + use<>> {
        let Credentials { uid, gid, groups, capabilities, .. } = &self.context.credentials;
        let mut sets = thread::capabilities(None)?;
        sets.effective &= CapabilitySet::from_bits_retain(capabilities.0);
        // Without CAP_SETGID we keep our groups, so we read only for our own user.
        if sets.permitted.contains(CapabilitySet::SETGID) {
            unistd::setgroups(&groups.iter().map(|gid| gid.0.into()).collect::<Vec<_>>())?;
            unistd::setresgid(gid.0.into(), gid.0.into(), gid.0.into())?;
        } else if unistd::geteuid().as_raw() != uid.0 {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        prctl::set_keepcaps(true)?;
        unistd::setresuid(uid.0.into(), uid.0.into(), uid.0.into())?;
        thread::set_capabilities(None, sets)?;
        Ok(ProcessFiles { root: self, environment, bytes_left: Cell::new(MAX_CONFIG_BYTES) })
    }
}

struct ProcessFiles {
    root: ProcessRoot,
    environment: HashMap<String, String>,
    bytes_left: Cell<u64>,
}

impl ProcessFiles {
    /// `None` if there is no such file.
    fn open(&self, path: &Path) -> io::Result<Option<(OwnedFd, FileKind)>> {
        match self.root.open_path(path) {
            Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(None),
            opened => {
                let fd = opened?;
                let kind = file::stat(&fd)?.kind;
                Ok(Some((fd, kind)))
            }
        }
    }

    fn contents(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        let Some((fd, kind)) = self.open(path)? else { return Ok(None) };
        let mut bytes = Vec::new();
        match kind {
            FileKind::Regular => {
                file::reopen(&fd, OFlag::O_RDONLY)?
                    .take(self.bytes_left.get() + 1)
                    .read_to_end(&mut bytes)?;
            }
            // A link to this turns a drop-in off.
            FileKind::CharDevice if self.root.resolve(path) == Path::new("/dev/null") => {}
            // open(2) blocks on a FIFO, and may have an effect on a device.
            _ => return Err(io::Error::other("it is not a regular file")),
        }
        let left = self.bytes_left.get().checked_sub(bytes.len() as u64);
        let too_large = || io::Error::other("execfs reads at most 1 MiB of a consumer's files");
        self.bytes_left.set(left.ok_or_else(too_large)?);
        Ok(Some(bytes))
    }

    fn entries(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        let Some((dir, FileKind::Directory)) = self.open(path)? else { return Ok(Vec::new()) };
        let entries = fs::read_dir(file::magic_link(&dir))?;
        let paths = entries.map(|entry| Ok(path.join(entry?.file_name())));
        let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        Ok(paths)
    }
}

impl ConfigFiles for ProcessFiles {
    fn read(&self, path: &Path) -> settings::Read<Option<Vec<u8>>> {
        self.contents(path).map_err(|error| Unreadable::new(path, reason(error)))
    }

    fn list(&self, path: &Path) -> settings::Read<Vec<PathBuf>> {
        self.entries(path).map_err(|error| Unreadable::new(path, reason(error)))
    }

    fn stat(&self, path: &Path) -> Option<FileFacts> {
        let stat = file::stat(&self.root.open_path(path).ok()?).ok()?;
        Some(FileFacts {
            id: (stat.device.internal_number(), stat.inode),
            kind: stat.kind,
            has_execute_bit: stat.mode.has_execute_bit(),
            ctime: stat.changed.try_into().unwrap_or_default(),
        })
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.environment.get(name).cloned()
    }

    fn executable(&self) -> Option<&Path> {
        self.root.executable.as_ref().map(RawName::as_path)
    }
}
