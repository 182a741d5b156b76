//! Random operations by several users: each ends on the mount as it does on a plain directory.
//!
//! Grants are in force, but for another user, who keeps using them, and for another unit.

use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use rustix::fs::{Access, AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags, XattrFlags};
use rustix::fs::{Timespec, Timestamps, UTIME_NOW};
use rustix::io::{Errno, Result};

use super::acl::{self, Acl};
use super::grants::Policy;
use super::{GIDS, NAMES, UIDS, User, mount, path_of, pick, walk};
use crate::support::*;

const OPERATIONS: usize = 300;
const OPEN_FILES: usize = 3;
/// A few pages.
const SIZE: u64 = 20_000;
/// No time that the tests set is later. Others come from the clock, and are not compared.
const LONG_AGO: i64 = 1_000_000;

#[derive(Debug)]
enum Operation {
    OnPath(PathBuf, OnPath),
    OnFile(usize, OnFile),
}

#[derive(Debug)]
enum OnPath {
    /// The file stays open in a slot, whatever becomes of its name.
    Open(usize, OFlags, u32),
    MakeDirectory(u32),
    MakeFifo(u32),
    Symlink(PathBuf),
    Link(PathBuf),
    Rename(PathBuf, RenameFlags),
    Unlink,
    RemoveDirectory,
    Chmod(u32),
    Chown(Option<u32>, Option<u32>),
    SetTimes(Timespec),
    SetAcl(&'static str, Acl),
    SetXattr(&'static str, XattrFlags),
    RemoveXattr(&'static str),
    List,
    Describe,
}

#[derive(Debug)]
enum OnFile {
    Read(u64),
    Write(u8, u64),
    WriteAt(u64, u8, u64),
    Truncate(u64),
    Allocate(FallocateFlags, u64, u64),
    Chmod(u32),
    Stat,
    Close,
}

/// A directory, and the files that are open in it.
struct Side {
    root: PathBuf,
    files: [Option<File>; OPEN_FILES],
}

pub fn case(random: &mut Rng, story: &mut Vec<String>) {
    let mode = pick(random, &[0o777, 0o777, 0o1777, 0o2777]);
    for root in ["source", "plain"] {
        fs::create_dir(root).unwrap();
        chmod(root, mode);
    }
    story.push(format!("{:?}", Policy::for_others(random)));
    let users = UIDS.map(|uid| User::random(random, uid));
    story.push(format!("{users:?}, in a directory of mode {mode:o}"));
    let mount = mount(random, story);
    let mut sides =
        ["mnt", "plain"].map(|root| Side { root: scratch(root), files: Default::default() });

    for _ in 0..OPERATIONS {
        let user = random.choice(&users).unwrap();
        let (umask, operation) = (pick(random, &[0, 0, 0o022, 0o077]), Operation::random(random));
        if let Operation::OnPath(path, _) = &operation {
            _ = as_user(NOBODY, || rustix::fs::access(scratch("mnt").join(path), Access::READ_OK));
        }
        let usual = rustix::process::umask(umask.into());
        let [got, due] = user.does(|| sides.each_mut().map(|side| side.apply(&operation)));
        rustix::process::umask(usual);
        story.push(format!("uid {}, umask {umask:03o}: {operation:?}: {due:?}", user.uid));
        assert_eq!(got, due, "the mount, and a plain directory");
    }
    drop(sides);
    assert_same_tree("mnt");
    mount.stop();
    assert_same_tree("source");
}

fn assert_same_tree(root: &str) {
    let paths = walk(&scratch("plain"));
    assert_eq!(walk(&scratch(root)), paths, "in {root}");
    for path in paths {
        let [got, due] = [root, "plain"].map(|root| describe(&scratch(root).join(&path)));
        assert_eq!(got, due, "{path:?} in {root}");
    }
}

impl Operation {
    fn random(random: &mut Rng) -> Self {
        match random.u8(..3) {
            0 => Self::OnFile(random.usize(..OPEN_FILES), OnFile::random(random)),
            _ => Self::OnPath(path_of(random, &NAMES), OnPath::random(random)),
        }
    }
}

/// Mostly generous, so that most operations are allowed.
fn mode(random: &mut Rng) -> u32 {
    random.u32(..0o10000) | pick(random, &[0, 0o700, 0o777, 0o777])
}

impl OnPath {
    fn random(random: &mut Rng) -> Self {
        let xattr = pick(random, &["user.a", "user.a", "trusted.a"]);
        match random.u8(..24) {
            0..5 => {
                let mut flags = pick(random, &[OFlags::RDONLY, OFlags::WRONLY, OFlags::RDWR]);
                flags |= pick(random, &[OFlags::empty(), OFlags::CREATE, OFlags::CREATE]);
                let rare = [OFlags::EXCL, OFlags::TRUNC, OFlags::APPEND, OFlags::NOFOLLOW];
                flags.extend(rare.into_iter().filter(|_| random.u8(..4) == 0));
                Self::Open(random.usize(..OPEN_FILES), flags, mode(random))
            }
            5..8 => Self::MakeDirectory(mode(random)),
            8 if random.bool() => Self::MakeFifo(mode(random)),
            // With no "..", no link leads out of the tree.
            8 => Self::Symlink(path_of(random, &NAMES)),
            9 => Self::Link(path_of(random, &NAMES)),
            10..13 => {
                let flags = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE];
                Self::Rename(path_of(random, &NAMES), pick(random, &flags))
            }
            13 | 14 => Self::Unlink,
            15 => Self::RemoveDirectory,
            16 => Self::Chmod(mode(random)),
            17 => {
                let (uid, gid) = (random.choice(UIDS), random.choice(GIDS));
                let (uid, gid) = pick(random, &[(uid, None), (None, gid), (uid, gid)]);
                Self::Chown(uid, gid)
            }
            18 => {
                let (tv_sec, nanoseconds) = (random.i64(-LONG_AGO..LONG_AGO), random.i64(0..999));
                Self::SetTimes(Timespec {
                    tv_sec,
                    tv_nsec: pick(random, &[nanoseconds, UTIME_NOW]),
                })
            }
            19 => Self::SetAcl(pick(random, &[acl::ACCESS, acl::DEFAULT]), Acl::random(random)),
            20 => Self::SetXattr(xattr, XattrFlags::from_bits_retain(random.u32(..3))),
            21 => Self::RemoveXattr(pick(random, &[xattr, acl::ACCESS, acl::DEFAULT])),
            22 => Self::List,
            _ => Self::Describe,
        }
    }
}

impl OnFile {
    fn random(random: &mut Rng) -> Self {
        let (offset, length) = (random.u64(..SIZE), random.u64(1..SIZE));
        match random.u8(..12) {
            0 | 1 => Self::Read(length),
            2 | 3 => Self::Write(random.u8(..), length),
            4 | 5 => Self::WriteAt(offset, random.u8(..), length),
            6 => Self::Truncate(offset),
            7 => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                Self::Allocate(pick(random, &[FallocateFlags::empty(), punch]), offset, length)
            }
            8 => Self::Chmod(mode(random)),
            9 | 10 => Self::Stat,
            _ => Self::Close,
        }
    }
}

impl Side {
    /// Returns what the caller has learnt.
    fn apply(&mut self, operation: &Operation) -> Result<String> {
        match operation {
            Operation::OnPath(path, operation) => self.on_path(&self.root.join(path), operation),
            Operation::OnFile(slot, operation) => on_file(&mut self.files[*slot], operation),
        }
    }

    fn on_path(&mut self, path: &Path, operation: &OnPath) -> Result<String> {
        match operation {
            &OnPath::Open(slot, flags, mode) => {
                let flags = flags | OFlags::NONBLOCK | OFlags::CLOEXEC;
                self.files[slot] = Some(rustix::fs::open(path, flags, mode.into())?.into());
            }
            &OnPath::MakeDirectory(mode) => rustix::fs::mkdir(path, mode.into())?,
            &OnPath::MakeFifo(mode) => rustix::fs::mkfifoat(CWD, path, mode.into())?,
            OnPath::Symlink(target) => symlink(target, path).map_err(errno)?,
            OnPath::Link(to) => rustix::fs::link(path, self.root.join(to))?,
            OnPath::Rename(to, flags) => {
                rustix::fs::renameat_with(CWD, path, CWD, self.root.join(to), *flags)?;
            }
            OnPath::Unlink => rustix::fs::unlink(path)?,
            OnPath::RemoveDirectory => rustix::fs::rmdir(path)?,
            &OnPath::Chmod(mode) => rustix::fs::chmod(path, mode.into())?,
            &OnPath::Chown(uid, gid) => lchown(path, uid, gid).map_err(errno)?,
            &OnPath::SetTimes(time) => {
                let times = Timestamps { last_access: time, last_modification: time };
                rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            OnPath::SetAcl(name, acl) => acl.write(path, name)?,
            &OnPath::SetXattr(name, flags) => rustix::fs::lsetxattr(path, name, b"value", flags)?,
            &OnPath::RemoveXattr(name) => rustix::fs::lremovexattr(path, name)?,
            OnPath::List => return list(path),
            OnPath::Describe => return describe(path),
        }
        Ok(String::new())
    }
}

fn on_file(slot: &mut Option<File>, operation: &OnFile) -> Result<String> {
    let file = slot.as_mut().ok_or(Errno::BADF)?;
    match *operation {
        OnFile::Read(length) => {
            let mut bytes = Vec::new();
            file.take(length).read_to_end(&mut bytes).map_err(errno)?;
            return Ok(digest(&bytes));
        }
        OnFile::Write(byte, length) => {
            file.write_all(&vec![byte; length as usize]).map_err(errno)?;
        }
        OnFile::WriteAt(offset, byte, length) => {
            file.write_all_at(&vec![byte; length as usize], offset).map_err(errno)?;
        }
        OnFile::Truncate(size) => rustix::fs::ftruncate(file, size)?,
        OnFile::Allocate(how, offset, length) => rustix::fs::fallocate(file, how, offset, length)?,
        OnFile::Chmod(mode) => rustix::fs::fchmod(file, Mode::from(mode))?,
        OnFile::Stat => return Ok(attributes(&file.metadata().map_err(errno)?)),
        OnFile::Close => *slot = None,
    }
    Ok(String::new())
}

fn list(directory: &Path) -> Result<String> {
    let entries = fs::read_dir(directory).map_err(errno)?.map(|entry| entry.unwrap());
    let mut entries: Vec<_> =
        entries.map(|entry| (entry.file_name(), entry.file_type().unwrap())).collect();
    entries.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok(format!("{entries:?}"))
}

/// All that can be learnt of `path` and that two trees should have in common.
fn describe(path: &Path) -> Result<String> {
    let inode = path.symlink_metadata().map_err(errno)?;
    let contents =
        inode.is_file().then(|| fs::read(path).map(|bytes| digest(&bytes)).map_err(errno));
    let mut names = [0; 256];
    let length = rustix::fs::llistxattr(path, &mut names)?;
    let xattr = |name| {
        let mut value = [0; 256];
        let length = rustix::fs::lgetxattr(path, name, &mut value);
        format!("{name}={:?}", length.map(|length| digest(&value[..length])))
    };
    let names = str::from_utf8(&names[..length]).unwrap().split_terminator('\0');
    let user = User { uid: rustix::process::geteuid().as_raw(), gid: 0, groups: Vec::new() };
    let is_compared = |name: &&str| *name != acl::ACCESS || acl::is_shown(&inode, &user);
    let mut xattrs: Vec<_> = names.filter(is_compared).map(xattr).collect();
    xattrs.sort();
    Ok(format!("{} {contents:?} {:?} {xattrs:?}", attributes(&inode), path.read_link().ok()))
}

fn attributes(inode: &Metadata) -> String {
    let (mode, links, uid, gid) = (inode.mode(), inode.nlink(), inode.uid(), inode.gid());
    let size = (!inode.is_dir()).then_some(inode.size());
    let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(LONG_AGO as u64);
    // What passes through a FIFO never reaches a FUSE daemon.
    let is_compared = |&time: &_| time <= long_ago && !inode.file_type().is_fifo();
    let modified = inode.modified().ok().filter(is_compared);
    format!("{mode:o} {links} {uid}:{gid} {size:?} {modified:?}")
}

fn digest(bytes: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    format!("{} bytes, hash {:x}", bytes.len(), hasher.finish())
}
