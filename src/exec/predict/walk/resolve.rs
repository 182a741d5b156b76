//! Following a path, name by name.

use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, mem};

use super::{FollowedLink, Walker};
use crate::exec::access;
use crate::exec::error::{ExecError, FailedPath};
use crate::exec::predict::node::{NodeOrigin, PathNode, inspection_failed};
use crate::exec::predict::prediction::{Result, StepResult};
use crate::exec::predict::security::Operation;
use crate::exec::predict::{kernel_settings, missing};
use crate::model::FileKind;
use crate::policy::View;
use crate::sys::file;

const PATH_MAX: usize = 4096;
/// Symlinks can lead the kernel through 80,000 names, and each would cost us a descriptor.
const MAX_NAMES: usize = 1024;
const MAX_DEPTH: usize = 64;

/// The state of one lookup.
pub(super) struct WalkPosition<'a> {
    pub here: PathNode<'a>,
    /// The directories that led here. `..` goes back to them, and so leaves a mount as it came.
    above: Vec<PathNode<'a>>,
    /// The grant that opened the last directory to need one.
    pub grant: Option<String>,
}

impl<'a> WalkPosition<'a> {
    fn at(here: PathNode<'a>) -> Self {
        Self { here, above: Vec::new(), grant: None }
    }

    fn descend(&mut self, node: PathNode<'a>) -> Result<()> {
        if self.above.len() == MAX_DEPTH || node.path.as_os_str().len() >= PATH_MAX {
            let why = "it lies deeper than execfs follows a path";
            return Err(self.here.subject().with_error(ExecError::InspectionFailed(why.into())));
        }
        self.above.push(mem::replace(&mut self.here, node));
        Ok(())
    }
}

impl<'a> Walker<'a> {
    /// Resolves the directory that holds `path`.
    pub fn resolve_parent(&mut self, path: &Path) {
        _ = self.resolve(&path.with_file_name("."));
    }

    pub fn find(&mut self, path: &Path) -> Result<(FailedPath, PathBuf)> {
        self.resolve(path).map(|end| (end.here.subject(), end.here.path))
    }

    pub(super) fn resolve(&mut self, path: &Path) -> Result<WalkPosition<'a>> {
        match path.as_os_str().len() {
            0 => return Err(outside_mount(path).with_error(ExecError::MissingFile)),
            PATH_MAX.. => return Err(outside_mount(path).with_error(ExecError::NameTooLong)),
            _ => {}
        }
        let here = if path.has_root() { self.root()? } else { self.working_directory()? };
        let mut at = WalkPosition::at(here);
        // The next name is the last.
        let mut names =
            self.names_ahead(path).map_err(|problem| outside_mount(path).with_error(problem))?;
        let mut links = 0;
        self.link = None;
        while let Some(name) = names.pop() {
            self.link.take_if(|link| names.len() < link.names_after);
            let directory = self.search(&mut at, &name, &names)?;
            let node = match name.as_bytes() {
                b"." => continue,
                b".." => {
                    self.ascend(&mut at)?;
                    continue;
                }
                _ => self.child(&at.here, &directory, &name, names.is_empty())?,
            };
            if node.stat.kind != FileKind::Symlink {
                at.descend(node)?;
                continue;
            }

            let fault = |problem| node.subject().with_error(problem);
            links += 1;
            if links > file::MAX_SYMLINKS {
                return Err(fault(ExecError::SymlinkLoop));
            }
            let caller = self.context.credentials.uid;
            if names.is_empty()
                && access::is_protected_symlink(&directory.disk, node.stat.owner, caller)
                && kernel_settings::protects_symlinks()
            {
                return Err(fault(ExecError::ProtectedSymlink));
            }
            if file::is_nosymfollow(node.object().fd) {
                return Err(fault(ExecError::Nosymfollow));
            }
            self.check_security(node.object(), Operation::FollowLink).map_err(fault)?;
            let target = node.link_target().map_err(fault)?;
            self.record_path(&node.subject());
            self.record_step(&node.path, || StepResult::Symlink(target.clone()));
            if target.as_path().has_root() {
                (at.here, at.above) = (self.root()?, Vec::new());
            }
            let names_after = names.len();
            names.extend(self.names_ahead(target.as_path()).map_err(fault)?);
            self.link.get_or_insert(FollowedLink { node, target, names_after });
        }
        Ok(at)
    }

    /// The names in `path`, last first.
    fn names_ahead(&mut self, path: &Path) -> std::result::Result<Vec<OsString>, ExecError> {
        let names: Vec<_> = names_in(path.as_os_str()).rev().collect();
        self.names += names.len();
        let too_many =
            || ExecError::InspectionFailed("it takes more names than execfs follows".into());
        if self.names > MAX_NAMES { Err(too_many()) } else { Ok(names) }
    }

    /// Checks that the caller may look up `name` here, with `rest` still to come.
    fn search(&mut self, at: &mut WalkPosition, name: &OsStr, rest: &[OsString]) -> Result<View> {
        let subject = at.here.subject();
        let (view, grant) = self.check_node(&at.here)?;
        at.grant = grant.or(at.grant.take());
        let mut wanted = subject.path.join(name);
        wanted.extend(rest.iter().rev());
        let verdict = access::search(&view, self.context.credentials, &wanted);
        let verdict =
            verdict.and_then(|()| self.check_security(at.here.object(), Operation::Search));
        verdict.map(|()| view).map_err(|problem| subject.with_error(problem))
    }

    fn child(
        &mut self,
        directory: &PathNode<'a>,
        view: &View,
        name: &OsStr,
        is_last: bool,
    ) -> Result<PathNode<'a>> {
        let path = directory.path.join(name);
        let problem = match self.mounts.look_up(directory, name) {
            Ok(Some(node)) => return Ok(node),
            Ok(None) => {
                self.record_step(&path, || StepResult::Missing);
                missing::from_directory(Some(view), is_last)
            }
            Err(problem) => problem,
        };
        Err(directory.origin.below(name).subject(&path).with_error(problem))
    }

    /// Follows `..`, which stops at the caller's root.
    fn ascend(&mut self, at: &mut WalkPosition<'a>) -> Result<()> {
        if at.above.is_empty() && !at.here.path.has_root() {
            self.resolve_cwd(at).ok_or_else(|| {
                let why = "the working directory cannot be reached from the caller's root";
                outside_mount("..").with_error(ExecError::InspectionFailed(why.into()))
            })?;
        }
        if let Some(parent) = at.above.pop() {
            at.here = parent;
        }
        Ok(())
    }

    /// Finds the directories above the working directory, by going down to it from the root. To
    /// ask for its `..` would be a request, if it is on a served mount.
    fn resolve_cwd(&self, at: &mut WalkPosition<'a>) -> Option<()> {
        let name = |fd| fs::read_link(file::magic_link(&fd)).ok();
        let (root, cwd) = (name(self.context.root)?, name(self.context.cwd?)?);
        let mut way = WalkPosition::at(self.root().ok()?);
        for name in cwd.strip_prefix(root).ok()? {
            way.descend(self.mounts.look_up(&way.here, name).ok()??).ok()?;
        }
        let identity = |node: &PathNode| (node.stat.device, node.stat.inode);
        (identity(&way.here) == identity(&at.here))
            .then(|| (at.here, at.above) = (way.here, way.above))
    }

    fn root(&self) -> Result<PathNode<'a>> {
        self.start(self.context.root, "/")
    }

    fn working_directory(&self) -> Result<PathNode<'a>> {
        if self.starts_on_mount {
            return self
                .mounts
                .top_of_source()
                .map_err(|problem| outside_mount("").with_error(problem));
        }
        let why = "the caller's working directory is not known";
        let unknown = || outside_mount("").with_error(ExecError::InspectionFailed(why.into()));
        self.start(self.context.cwd.ok_or_else(unknown)?, "")
    }

    fn start(&self, fd: BorrowedFd, path: &str) -> Result<PathNode<'a>> {
        let fd = fd.try_clone_to_owned().map_err(inspection_failed);
        let node = fd.and_then(|fd| self.mounts.node_from_fd(fd, path.into()));
        node.map_err(|problem| outside_mount(path).with_error(problem))
    }
}

pub(super) fn outside_mount(path: impl AsRef<Path>) -> FailedPath {
    NodeOrigin::OutsideExecfs.subject(path.as_ref())
}

/// The names in `path`. A slash at the end asks for a directory, just as `/.` does.
fn names_in(path: &OsStr) -> impl DoubleEndedIterator<Item = OsString> {
    let bytes = path.as_bytes();
    let names = bytes.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
    names
        .chain(bytes.ends_with(b"/").then_some(&b"."[..]))
        .map(|name| OsStr::from_bytes(name).into())
}
