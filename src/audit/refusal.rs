//! Finds the reads, listings and changes that the kernel refuses.
//!
//! The kernel does not say that it has refused something. But before it does, it sends a GETATTR for
//! the inode that stands in the way. So for each GETATTR this asks what the caller is doing, and
//! whether its view of that inode allows it. A directory also gets a GETATTR when a path merely leads
//! through it, and only the path in the caller's memory tells the two apart.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::inspect::Inspector;
use super::request::{ExecRequest, Request};
use super::target;
use crate::exec::error::{ExecError, Place};
use crate::exec::{ExecContext, predict};
use crate::model::{FileKind, Operation, Perms, Uid};
use crate::policy::{View, verdict};
use crate::proc::{FileCall, PathArgument, Process};
use crate::sys::file::{self, Stat};
use crate::sys::mountinfo::{self, Mount};

/// An operation on `path` that the kernel refuses because of the request's own inode.
pub struct Refusal {
    pub operation: Operation,
    /// Relative to the mount.
    pub path: PathBuf,
    /// It was found from a directory, which one call can ask about twice.
    pub may_be_seen_twice: bool,
}

/// Where the kernel's walk of a path ends.
enum WalkEnd {
    /// The request's directory stops it, on the way to this path.
    Stopped(PathBuf),
    Reached(Reached),
}

struct Reached {
    path: PathBuf,
    /// The caller wrote a slash after the last name, which most calls allow only for a directory.
    has_slash: bool,
    /// The caller's mount that it is on, if its mount table shows that.
    mount: Option<Mount>,
}

impl Reached {
    fn is_read_only(&self) -> bool {
        self.mount.as_ref().is_some_and(|mount| mount.read_only)
    }
}

/// Whether the request may come just before a refusal. This reads as little as it can, and never
/// blocks.
pub fn may_follow(request: &Request) -> bool {
    let ExecRequest::Getattr(view) = &request.kind else { return false };
    let certain = verdict::with_any_groups(&view.shown, request.caller.who.uid);
    let may_lack = |call| match call {
        FileCall::Running => true,
        call => needed(call, view)
            .is_some_and(|need| !certain.contains(need) && lacks(request, view, need)),
    };
    let most =
        if view.disk.kind == FileKind::Directory { Perms::ALL } else { Perms::READ | Perms::WRITE };
    !certain.contains(most) && may_lack(FileCall::of(&request.caller, Duration::ZERO))
}

/// All that `call` may need of an inode, whether that is its target or lies on its way.
fn needed(call: FileCall, view: &View) -> Option<Perms> {
    let is_directory = view.disk.kind == FileKind::Directory;
    match call {
        FileCall::Open(_, flags) if flags & libc::O_PATH != 0 => None,
        FileCall::Open(_, flags) if !is_directory => Some(Perms::to_open(flags)),
        FileCall::Open(_, flags) if flags & libc::O_CREAT == 0 => Some(Perms::READ_EXECUTE),
        FileCall::Open(..)
        | FileCall::Create { .. }
        | FileCall::Rename(..)
        | FileCall::Delete { .. } => is_directory.then_some(Perms::WRITE | Perms::EXECUTE),
        _ => None,
    }
}

fn lacks(request: &Request, view: &View, want: Perms) -> bool {
    let caller = &request.caller;
    // In a user namespace, a caller may have capabilities over any owner's files but root's.
    let is_certain = || view.disk.owner == Uid::ROOT || caller.is_in_our_user_namespace();
    // The kernel reads no ACL for the owner. If the daemon refuses it later, the daemon logs that.
    let is_owner = caller.who.uid == view.disk.owner;
    let checked = if is_owner && !view.is_closed() { &view.disk } else { &view.shown };
    !verdict::check(checked, &caller.credentials(), want).allowed && is_certain()
}

impl Inspector {
    /// For a caller that is asleep in a GETATTR of `view`. This can block for ever.
    pub fn find_refusal(&self, request: &Request, view: &View) -> Option<Refusal> {
        let call = FileCall::of(&request.caller, Duration::ZERO);
        let (here, lacks) = (&request.path, |want| lacks(request, view, want));
        needed(call, view).filter(|&need| lacks(need))?;
        let operation = match call {
            FileCall::Open(_, flags) if Perms::to_open(flags) == Perms::READ => Operation::Read,
            FileCall::Open(..) => Operation::Write,
            FileCall::Create { .. } => Operation::Create,
            FileCall::Rename(..) => Operation::Rename,
            _ => Operation::Delete,
        };
        let certain = |operation, path| Some(Refusal { operation, path, may_be_seen_twice: false });
        if view.disk.kind != FileKind::Directory {
            return certain(operation, here.clone());
        } else if !self.reads_memory {
            let is_shut = [Perms::READ, Perms::WRITE, Perms::EXECUTE].into_iter().all(lacks);
            return certain(operation, here.clone()).filter(|_| is_shut);
        }

        let walk = |argument| self.walk(request, argument, false);
        let stat = |path: &Path| {
            file::open_path_beneath(self.mount.source(), path).and_then(file::stat).ok()
        };
        let is_here = |path: &Path| path.parent() == Some(here);
        // Whether the kernel gets as far as to check that the caller may write this directory.
        let is_checked = |end: &Reached, may_have_slash: bool| {
            is_here(&end.path) && !end.is_read_only() && (may_have_slash || !end.has_slash)
        };
        let (operation, path) = match call {
            FileCall::Open(argument, flags) if flags & libc::O_CREAT == 0 => {
                match self.walk(request, argument, true)? {
                    WalkEnd::Stopped(path) => return certain(operation, path),
                    WalkEnd::Reached(Reached { path, .. }) => {
                        let lists = operation == Operation::Read && path == *here;
                        (Operation::List, (lists && lacks(Perms::READ)).then_some(path)?)
                    }
                }
            }
            FileCall::Open(path, _) | FileCall::Create { path, .. } => match walk(path)? {
                WalkEnd::Stopped(path) => return certain(operation, path),
                WalkEnd::Reached(end) => {
                    let is_mkdir = matches!(call, FileCall::Create { is_directory: true, .. });
                    let is_refused = is_checked(&end, is_mkdir) && stat(&end.path).is_none();
                    (Operation::Create, is_refused.then_some(end.path)?)
                }
            },
            FileCall::Delete { path, is_directory } => match walk(path)? {
                WalkEnd::Stopped(path) => return certain(operation, path),
                WalkEnd::Reached(end) => {
                    let is_refused = is_checked(&end, is_directory) && stat(&end.path).is_some();
                    (operation, is_refused.then_some(end.path)?)
                }
            },
            FileCall::Rename(from, to, flags) => match (walk(from)?, walk(to)) {
                (WalkEnd::Stopped(path), _)
                | (WalkEnd::Reached(Reached { path, .. }), Some(WalkEnd::Stopped(_))) => {
                    return certain(operation, path);
                }
                (WalkEnd::Reached(from), Some(WalkEnd::Reached(to))) => {
                    let (moved, replaced) = (stat(&from.path)?, stat(&to.path));
                    if rename_ends_early((&from, moved), (&to, replaced), flags) {
                        return None;
                    }
                    let (from, to) = (from.path, to.path);
                    // A directory that gets another parent has its `..` written.
                    let is_moved = [&from, &to].contains(&here)
                        && from.parent() != to.parent()
                        && lacks(Perms::WRITE);
                    (operation, (is_here(&from) || is_here(&to) || is_moved).then_some(from)?)
                }
                _ => return None,
            },
            _ => return None,
        };
        Some(Refusal { operation, path, may_be_seen_twice: true })
    }

    /// Follows `argument` as the caller. Unless `to_the_end`, its last name is not looked up. `None`
    /// if the walk fails elsewhere, or ends outside the mount.
    fn walk(&self, request: &Request, argument: PathArgument, to_the_end: bool) -> Option<WalkEnd> {
        let thread = request.caller.thread().ok()?;
        let whole = argument.read(&thread).ok()?;
        // A slash at the end needs no permission to search.
        let trimmed =
            whole.as_bytes().get(..=whole.as_bytes().iter().rposition(|&byte| byte != b'/')?)?;
        let (walked, leaf) = match to_the_end {
            true => (OsStr::from_bytes(trimmed).into(), None),
            false => split(trimmed).map(|(parent, leaf)| (parent, Some(leaf)))?,
        };
        let start = argument.dir_fd.map_or("cwd".into(), |fd| format!("fd/{fd}"));
        let cwd = thread.follow(&start).ok();
        let root = thread.follow("root").ok()?;
        let context = ExecContext {
            credentials: &request.caller.credentials(),
            workload: Some(request.caller.workload()),
            root: root.as_fd(),
            cwd: cwd.as_ref().map(AsFd::as_fd),
            served: &[&*self.mount],
        };
        let here = &request.path;
        match predict::resolve(&context, &walked) {
            Ok((end, way)) if end.place == Place::Mount => Some(WalkEnd::Reached(Reached {
                path: end.path.iter().chain(leaf).collect(),
                has_slash: whole.as_bytes().ends_with(b"/"),
                mount: leaf.and_then(|_| mount_at(&thread, &start, way)),
            })),
            Err(fault) if (fault.subject.place, &fault.subject.path) == (Place::Mount, here) => {
                let wanted = match fault.problem {
                    ExecError::NoSearch(refusal) => Some(
                        refusal.wanted.iter().filter(|&name| name != ".").chain(leaf).collect(),
                    ),
                    ExecError::WrongWorkload(_) => {
                        target::complete(here, true, whole.as_path(), &thread, self.mount.device())
                    }
                    _ => return None,
                };
                Some(WalkEnd::Stopped(wanted.unwrap_or_else(|| here.clone())))
            }
            _ => None,
        }
    }
}

/// The mount at the end of `way`. A relative one begins where the thread's link `start` leads.
fn mount_at(thread: &Process, start: &str, mut way: PathBuf) -> Option<Mount> {
    if !way.has_root() {
        let (root, start) = (thread.read_link("root").ok()?, thread.read_link(start).ok()?);
        way = Path::new("/").join(start.as_path().strip_prefix(root.as_path()).ok()?).join(way);
    }
    mountinfo::crossed(&thread.mounts().ok()?, &way).pop().cloned()
}

/// Whether the kernel ends this rename before it checks any permission.
fn rename_ends_early(
    (from, moved): (&Reached, Stat),
    (to, replaced): (&Reached, Option<Stat>),
    flags: u32,
) -> bool {
    let forbidden = match replaced {
        Some(_) => libc::RENAME_NOREPLACE,
        None => libc::RENAME_EXCHANGE,
    };
    let second = replaced.filter(|_| flags & libc::RENAME_EXCHANGE != 0).unwrap_or(moved);
    let has_wrong_slash =
        |end: &Reached, file: Stat| end.has_slash && file.kind != FileKind::Directory;
    let mount_id = |end: &Reached| end.mount.as_ref().map(|mount| mount.id);
    from.is_read_only()
        || mount_id(from) != mount_id(to)
        || flags & forbidden != 0
        || has_wrong_slash(from, moved)
        || has_wrong_slash(to, second)
        || replaced.is_some_and(|replaced| replaced.inode == moved.inode)
        || to.path.starts_with(&from.path)
        || from.path.starts_with(&to.path)
}

/// A path that searches the directory of `path`, and the name in it.
fn split(path: &[u8]) -> Option<(PathBuf, &OsStr)> {
    let leaf = path.rsplit(|&byte| byte == b'/').next()?;
    let parent = [path.strip_suffix(leaf)?, b"."].concat();
    let is_name = !matches!(leaf, b"" | b"." | b"..");
    is_name.then(|| (OsStr::from_bytes(&parent).into(), OsStr::from_bytes(leaf)))
}
