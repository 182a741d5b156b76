//! Translates each of fuser's calls into an operation of the filesystem.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, FileHandle, INodeNo, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags,
    ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLseek,
    ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags,
};
use nix::sys::time::TimeSpec;
use nix::unistd::UnlinkatFlags::{self, NoRemoveDir, RemoveDir};

use super::{FuseCall, negotiate, reply};
use crate::fs::Filesystem;
use crate::fs::courier::NameEvent;
use crate::fs::handles::HandleId;
use crate::fs::nodes::{Name, NodeId};
use crate::fs::ops::{NewAttributes, NewEntry, WriteOptions};
use crate::model::{Operation, Perms};
use crate::proc::CallerProc;

/// Set in the flags of the OPEN that an execve makes.
const FMODE_EXEC: i32 = 0x20;

pub struct Adapter {
    pub fs: Arc<Filesystem>,
}

impl Adapter {
    /// Every request that gets a reply starts here. `leaf` is a name in the directory `ino`.
    fn begin(&self, opcode: &str, req: &Request, ino: INodeNo, leaf: Option<&OsStr>) -> FuseCall {
        let call = FuseCall::new(&self.fs.tree.nodes, opcode, req, NodeId(ino.0), leaf);
        self.fs.requests.count(call.id);
        call
    }

    fn remove(&self, call: &FuseCall, name: &Name, what: UnlinkatFlags) -> nix::Result<()> {
        match NameEvent::raised_by(call.who) {
            Some(_) => self.fs.require_absent(name),
            None => self.logged(
                call,
                Operation::Delete,
                Some(name),
                self.fs.remove(call.who, name, what),
            ),
        }
    }

    fn make(&self, call: &FuseCall, name: &Name, new: NewEntry, reply: ReplyEntry) {
        let made = self.fs.make(call.who, name, new);
        call.reply(reply, self.logged(call, Operation::Create, Some(name), made));
    }

    /// Gives a refusal of the call's node, or of `name`, its `denied` line. The caller must still be
    /// waiting.
    fn logged<T>(
        &self,
        call: &FuseCall,
        operation: Operation,
        name: Option<&Name>,
        result: nix::Result<T>,
    ) -> nix::Result<T> {
        result.inspect_err(|&errno| {
            let own = || self.fs.tree.nodes.location(call.node).path;
            let path = name.map_or_else(own, |name| self.fs.path_to(name));
            self.fs.pipeline.log_refusal(&CallerProc::new(call.who), operation, &path, errno);
        })
    }
}

fn name(dir: INodeNo, leaf: &OsStr) -> Name {
    Name::new(NodeId(dir.0), leaf)
}

fn timespec(time: Option<TimeOrNow>) -> TimeSpec {
    match time {
        None => TimeSpec::UTIME_OMIT,
        Some(TimeOrNow::Now) => TimeSpec::UTIME_NOW,
        Some(TimeOrNow::SpecificTime(time)) => match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.into(),
            // tv_nsec is never negative: -0.25 s is -1 s + 0.75 s.
            Err(before) => {
                let nanos = -(before.duration().as_nanos() as i128);
                TimeSpec::new(
                    nanos.div_euclid(1_000_000_000) as i64,
                    nanos.rem_euclid(1_000_000_000) as i64,
                )
            }
        },
    }
}

impl fuser::Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        negotiate(config).map(|features| self.fs.set_kernel_features(features))
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.fs.tree.nodes.forget(NodeId(ino.0), lookups);
    }

    fn lookup(&self, req: &Request, dir: INodeNo, leaf: &OsStr, reply: ReplyEntry) {
        let call = self.begin("LOOKUP", req, dir, Some(leaf));
        if let Some(event) = NameEvent::raised_by(call.who) {
            return call.reply(reply, self.fs.lookup_before(call.who, event, &name(dir, leaf)));
        }
        self.fs.audited_lookup(call.who, &name(dir, leaf), move |result| call.reply(reply, result));
    }

    fn getattr(&self, req: &Request, ino: INodeNo, fh: Option<FileHandle>, reply: ReplyAttr) {
        let call = self.begin("GETATTR", req, ino, None);
        match fh {
            _ if call.node == NodeId::SELF_CHECK => {
                call.reply(reply, self.fs.self_check_getattr(call.who))
            }
            Some(_) => call.reply(reply, self.fs.attrs_for_io(call.node)),
            None => self
                .fs
                .audited_getattr(call.who, call.node, move |result| call.reply(reply, result)),
        }
    }

    fn setattr(
        &self,
        req: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        owner: Option<u32>,
        group: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        fh: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let call = self.begin("SETATTR", req, ino, None);
        let owner = owner.map(Into::into);
        let group = group.map(Into::into);
        let times = [atime, mtime].map(timespec);
        let new = NewAttributes { mode, owner, group, size, has_handle: fh.is_some(), times };
        let changed = self.fs.set_attributes(call.who, call.node, &new);
        call.reply(reply, self.logged(&call, Operation::Write, None, changed));
    }

    fn readlink(&self, req: &Request, ino: INodeNo, reply: ReplyData) {
        let call = self.begin("READLINK", req, ino, None);
        self.fs.audited_readlink(call.who, call.node, move |result| call.reply(reply, result));
    }

    fn mknod(
        &self,
        req: &Request,
        dir: INodeNo,
        leaf: &OsStr,
        mode: u32,
        umask: u32,
        rdev: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let call = self.begin("MKNOD", req, dir, Some(leaf));
        let new = NewEntry::Special { mode, umask, rdev };
        self.make(&call, &name(dir, leaf), new, reply);
    }

    fn mkdir(
        &self,
        req: &Request,
        dir: INodeNo,
        leaf: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let call = self.begin("MKDIR", req, dir, Some(leaf));
        if NameEvent::raised_by(call.who).is_some() {
            return call.reply(reply, self.fs.lookup(call.who, &name(dir, leaf)));
        }
        let new = NewEntry::Directory { mode, umask };
        self.make(&call, &name(dir, leaf), new, reply);
    }

    fn symlink(
        &self,
        req: &Request,
        dir: INodeNo,
        leaf: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let call = self.begin("SYMLINK", req, dir, Some(leaf));
        self.make(&call, &name(dir, leaf), NewEntry::Symlink(target), reply);
    }

    fn link(&self, req: &Request, ino: INodeNo, dir: INodeNo, leaf: &OsStr, reply: ReplyEntry) {
        let call = self.begin("LINK", req, dir, Some(leaf));
        self.make(&call, &name(dir, leaf), NewEntry::Link(NodeId(ino.0)), reply);
    }

    fn unlink(&self, req: &Request, dir: INodeNo, leaf: &OsStr, reply: ReplyEmpty) {
        let call = self.begin("UNLINK", req, dir, Some(leaf));
        call.reply(reply, self.remove(&call, &name(dir, leaf), NoRemoveDir));
    }

    fn rmdir(&self, req: &Request, dir: INodeNo, leaf: &OsStr, reply: ReplyEmpty) {
        let call = self.begin("RMDIR", req, dir, Some(leaf));
        call.reply(reply, self.remove(&call, &name(dir, leaf), RemoveDir));
    }

    fn rename(
        &self,
        req: &Request,
        dir: INodeNo,
        leaf: &OsStr,
        new_dir: INodeNo,
        new_leaf: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let call = self.begin("RENAME", req, dir, Some(leaf));
        let flags = nix::fcntl::RenameFlags::from_bits_retain(flags.bits());
        let (from, to) = (name(dir, leaf), name(new_dir, new_leaf));
        let renamed = self.fs.rename(call.who, &from, &to, flags);
        call.reply(reply, self.logged(&call, Operation::Rename, Some(&from), renamed));
    }

    fn open(&self, req: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let call = self.begin("OPEN", req, ino, None);
        let handle = HandleId(call.id);
        if flags.0 & FMODE_EXEC == 0 {
            let only_reads = Perms::to_open(flags.0) == Perms::READ;
            let operation = if only_reads { Operation::Read } else { Operation::Write };
            let opened = self.fs.open(call.who, handle, call.node, flags.0);
            call.reply(reply, self.logged(&call, operation, None, opened));
        } else {
            self.fs
                .audited_exec(call.who, handle, call.node, move |result| call.reply(reply, result));
        }
    }

    fn create(
        &self,
        req: &Request,
        dir: INodeNo,
        leaf: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let call = self.begin("CREATE", req, dir, Some(leaf));
        let name = name(dir, leaf);
        let created = self.fs.create(call.who, HandleId(call.id), &name, mode, umask, flags);
        call.reply(reply, self.logged(&call, Operation::Create, Some(&name), created));
    }

    fn tmpfile(
        &self,
        req: &Request,
        ino: INodeNo,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let call = self.begin("TMPFILE", req, ino, None);
        // It starts with a dot, so that no wildcard covers it, and no real name has a NUL.
        let name = name(ino, ".\0".as_ref());
        let flags = flags | libc::O_TMPFILE;
        call.reply(reply, self.fs.create(call.who, HandleId(call.id), &name, mode, umask, flags));
    }

    fn read(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let call = self.begin("READ", req, ino, None);
        call.reply(reply, self.fs.read(HandleId(fh.0), offset, size as usize));
    }

    fn write(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let call = self.begin("WRITE", req, ino, None);
        let append = flags.0 & libc::O_APPEND != 0 && !how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let clears_setid = how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID);
        let options = WriteOptions { append, clears_setid };
        call.reply(reply, self.fs.write(call.who, HandleId(fh.0), offset, data, options));
    }

    fn flush(&self, req: &Request, ino: INodeNo, fh: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        self.begin("FLUSH", req, ino, None).reply(reply, self.fs.flush(HandleId(fh.0)));
    }

    fn release(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let call = self.begin("RELEASE", req, ino, None);
        self.fs.release(HandleId(fh.0));
        call.reply(reply, Ok(()));
    }

    fn fsync(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        datasync: bool,
        reply: ReplyEmpty,
    ) {
        let call = self.begin("FSYNC", req, ino, None);
        call.reply(reply, self.fs.sync(HandleId(fh.0), datasync));
    }

    fn fallocate(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let call = self.begin("FALLOCATE", req, ino, None);
        call.reply(reply, self.fs.allocate(HandleId(fh.0), offset, length, mode));
    }

    fn lseek(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let call = self.begin("LSEEK", req, ino, None);
        call.reply(reply, self.fs.seek(HandleId(fh.0), offset, whence));
    }

    fn opendir(&self, req: &Request, ino: INodeNo, flags: OpenFlags, reply: ReplyOpen) {
        let call = self.begin("OPENDIR", req, ino, None);
        let flags = flags.0 | libc::O_DIRECTORY;
        let opened = self.fs.open(call.who, HandleId(call.id), call.node, flags);
        call.reply(reply, self.logged(&call, Operation::List, None, opened));
    }

    fn readdir(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let call = self.begin("READDIR", req, ino, None);
        let listed = self.fs.list(call.node, HandleId(fh.0), offset, |entry, kind| {
            reply.add(INodeNo(entry.inode), entry.next, reply::file_type(kind), entry.name)
        });
        call.reply(reply, listed);
    }

    fn releasedir(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        let call = self.begin("RELEASEDIR", req, ino, None);
        self.fs.listings.remove(HandleId(fh.0));
        self.fs.release(HandleId(fh.0));
        call.reply(reply, Ok(()));
    }

    fn fsyncdir(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        datasync: bool,
        reply: ReplyEmpty,
    ) {
        let call = self.begin("FSYNCDIR", req, ino, None);
        call.reply(reply, self.fs.sync(HandleId(fh.0), datasync));
    }

    fn statfs(&self, req: &Request, ino: INodeNo, reply: ReplyStatfs) {
        let call = self.begin("STATFS", req, ino, None);
        call.reply(reply, self.fs.statfs(call.node));
    }

    fn getxattr(&self, req: &Request, ino: INodeNo, key: &OsStr, size: u32, reply: ReplyXattr) {
        let call = self.begin("GETXATTR", req, ino, None);
        if call.node == NodeId::SELF_CHECK {
            let acl = self.fs.self_check_acl(call.who);
            return call.reply(reply, acl.and_then(reply::fit_in(size)));
        }
        self.fs.audited_getxattr(call.who, call.node, key, size, move |result| {
            call.reply(reply, result.and_then(reply::fit_in(size)))
        });
    }

    fn listxattr(&self, req: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        let call = self.begin("LISTXATTR", req, ino, None);
        call.reply(reply, self.fs.list_xattrs(call.who, call.node).and_then(reply::fit_in(size)));
    }

    fn setxattr(
        &self,
        req: &Request,
        ino: INodeNo,
        key: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let call = self.begin("SETXATTR", req, ino, None);
        call.reply(reply, self.fs.set_xattr(call.who, call.node, key, value, flags));
    }

    fn removexattr(&self, req: &Request, ino: INodeNo, key: &OsStr, reply: ReplyEmpty) {
        let call = self.begin("REMOVEXATTR", req, ino, None);
        call.reply(reply, self.fs.remove_xattr(call.who, call.node, key));
    }
}
