//! A process, through `/proc`.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, OFlag, openat, readlinkat};
use nix::sys::stat::Mode;
use parking_lot::Mutex;

use super::cgroup::Container;
use super::workload;
use crate::model::{Capabilities, Credentials, Gid, Pid, RawName, Uid, UserNamespace, Workload};
use crate::sys::mountinfo::{self, Mount};
use crate::sys::{file, status_words};

/// One process or thread. Once it is gone every read fails, even if its id is used again.
pub struct Process {
    pub id: Pid,
    /// `None` for a thread that cannot go while it is read.
    dir: Option<OwnedFd>,
}

/// The part of `/proc/PID/status` that says who a thread is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The process that the thread belongs to.
    pub process: Pid,
    pub credentials: Credentials,
}

impl Identity {
    pub fn parse(status: &[u8]) -> Option<Self> {
        let field = |name| status_words(status, name);
        // The ids are listed as real, effective, saved and filesystem.
        let credentials = Credentials {
            uid: field("Uid:")?.nth(3)?.parse::<Uid>().ok()?,
            gid: field("Gid:")?.nth(3)?.parse::<Gid>().ok()?,
            groups: field("Groups:")?.map(str::parse).collect::<Result<_, _>>().ok()?,
            capabilities: Capabilities(u64::from_str_radix(field("CapEff:")?.next()?, 16).ok()?),
            user_namespace: None,
        };
        Some(Self { process: field("Tgid:")?.next()?.parse().ok()?, credentials })
    }
}

impl Process {
    pub fn open(id: Pid) -> io::Result<Self> {
        Ok(Self { id, dir: Some(file::open_path(format!("/proc/{id}").as_ref())?) })
    }

    /// A thread that sleeps in a FUSE request which we have read. Not even SIGKILL ends it before
    /// the reply, so until then its id is enough to name it.
    pub fn waiting(id: Pid) -> Self {
        Self { id, dir: None }
    }

    /// The file `name` of this process, as a directory and a path for openat(2).
    fn locate(&self, name: &str) -> (BorrowedFd<'_>, PathBuf) {
        match &self.dir {
            Some(dir) => (dir.as_fd(), name.into()),
            None => (AT_FDCWD, format!("/proc/{}/{name}", self.id).into()),
        }
    }

    /// Every process that can be seen.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::open(entry.file_name().to_str()?.parse().ok()?).ok())
    }

    pub fn file(&self, name: &str) -> io::Result<File> {
        let (dir, path) = self.locate(name);
        Ok(openat(dir, &path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut contents = Vec::with_capacity(4096);
        // Through `take`, which skips asking for a size that /proc does not know.
        self.file(name)?.take(u64::MAX).read_to_end(&mut contents)?;
        Ok(contents)
    }

    /// As [`read_record`].
    pub fn read_record(&self, name: &str) -> io::Result<Vec<u8>> {
        read_record(&self.file(name)?)
    }

    /// An `O_PATH` descriptor for what a link such as `root`, `cwd` or `fd/3` leads to.
    pub fn follow(&self, link: &str) -> io::Result<OwnedFd> {
        let (dir, path) = self.locate(link);
        Ok(openat(dir, &path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?)
    }

    pub fn read_link(&self, link: &str) -> io::Result<RawName> {
        let (dir, path) = self.locate(link);
        Ok(RawName::new(readlinkat(dir, &path)?))
    }

    pub fn identity(&self) -> io::Result<Identity> {
        let mut identity =
            Identity::parse(&self.read_record("status")?).ok_or(io::ErrorKind::InvalidData)?;
        let credentials = &mut identity.credentials;
        if credentials.capabilities != Capabilities::NONE && !self.shares_our_namespace("user") {
            let capabilities = std::mem::take(&mut credentials.capabilities);
            let (uids, gids) = (self.mapped_ids("uid_map"), self.mapped_ids("gid_map"));
            credentials.user_namespace = Some(Box::new(UserNamespace { capabilities, uids, gids }));
        }
        Ok(identity)
    }

    pub fn parent(&self) -> Option<Pid> {
        status_words(&self.read_record("status").ok()?, "PPid:")?.next()?.parse().ok()
    }

    /// Each line of `map` has the first id inside the namespace, the first one here, and a count.
    fn mapped_ids(&self, map: &str) -> Vec<Range<u64>> {
        let text = self.read(map).unwrap_or_default();
        let range = |line: &str| {
            let mut numbers = line.split_ascii_whitespace().skip(1).map(str::parse::<u32>);
            let (first, count) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
            Some(first.into()..u64::from(first) + u64::from(count))
        };
        String::from_utf8_lossy(&text).lines().filter_map(range).collect()
    }

    /// `kind` is a name in `/proc/PID/ns`. On a kernel without that kind, both links are missing.
    pub fn shares_our_namespace(&self, kind: &str) -> bool {
        let ours = std::fs::read_link(format!("/proc/self/ns/{kind}")).ok().map(RawName::new);
        self.read_link(&format!("ns/{kind}")).ok() == ours
    }

    /// Waits at most a second, and only the first time that it meets a container.
    pub fn workload(&self) -> Workload {
        self.read_record("cgroup").map(|cgroup| workload::of(&cgroup)).unwrap_or_default()
    }

    pub fn container(&self) -> Container {
        self.read_record("cgroup").map(|cgroup| Container::parse(&cgroup)).unwrap_or_default()
    }

    pub fn mounts(&self) -> io::Result<Vec<Mount>> {
        Ok(mountinfo::parse(&self.read("mountinfo")?))
    }
}

/// For a file that the kernel makes in one piece, so that a short read is all of it.
pub(super) fn read_record(file: &File) -> io::Result<Vec<u8>> {
    let mut contents = vec![0; 2048];
    loop {
        let length = file.read_at(&mut contents, 0)?;
        if length < contents.len() {
            contents.truncate(length);
            return Ok(contents);
        }
        contents.resize(8 * length, 0);
    }
}

/// Keeps such a file open for its next read, because opening one costs more than reading it. The
/// kernel makes the contents anew for each read, so nothing here can be out of date.
pub(super) struct LastOpened(Mutex<Option<(PathBuf, File)>>);

impl LastOpened {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let kept = self.0.lock().take().filter(|(last, _)| last == path);
        // The read fails if the thread or the cgroup has gone. Another may have its name by now.
        let (contents, file) = match kept.map(|(_, file)| (read_record(&file), file)) {
            Some((Ok(contents), file)) => (contents, file),
            _ => File::open(path).and_then(|file| Ok((read_record(&file)?, file)))?,
        };
        *self.0.lock() = Some((path.to_owned(), file));
        Ok(contents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_filesystem_ids() {
        let status = b"Name:\t\xffUid: 0 0 0 0\nTgid:\t7\nUid:\t1\t2\t3\t4\nGid:\t5\t6\t7\t8\nGroups:\t9 10 \nCapEff:\t0000000000000002\n";
        let credentials = Credentials {
            uid: Uid(4),
            gid: Gid(8),
            groups: vec![Gid(9), Gid(10)],
            capabilities: Capabilities::DAC_OVERRIDE,
            user_namespace: None,
        };
        assert_eq!(Identity::parse(status), Some(Identity { process: Pid(7), credentials }));
    }
}
