//! Opening the file at the end of a path: to run it, to read it, or to map it.

use std::path::Path;
use std::sync::Arc;

use nix::sys::statfs::fstatfs;
use nix::sys::statvfs::FsFlags;

use super::resolve::{WalkPosition, outside_mount};
use super::{FollowedLink, Walker};
use crate::exec::error::{Absence, ExecError, FileRole, Place};
use crate::exec::predict::missing;
use crate::exec::predict::node::{ExecFile, NodeOrigin};
use crate::exec::predict::other_filesystem::may_fix_modes;
use crate::exec::predict::prediction::{Result, StepResult};
use crate::exec::predict::security::Operation;
use crate::exec::{ExecContext, access};
use crate::model::{Cause, FileKind, Perms, RawName};
use crate::sys::file;

impl<'a> Walker<'a> {
    /// Opens `path` as execve does.
    pub fn open(&mut self, path: &Path) -> Result<ExecFile<'a>> {
        let opened = self.resolve(path).and_then(|position| self.open_at(position));
        self.record_path(opened.as_ref().map_or_else(|fault| &fault.subject, |file| &file.subject));
        opened
    }

    /// The same for the file that the caller names, with more to say if it is missing.
    pub fn open_program(&mut self, path: &Path) -> Result<ExecFile<'a>> {
        self.open(path).map_err(|fault| {
            let is_file = match fault.problem.code().0 {
                // The source is the same for the host. If it has the file now, that has just come.
                _ if fault.subject.place == Place::Mount => return fault,
                Cause::MissingFile => true,
                Cause::MissingDirectory => false,
                _ => return fault,
            };
            let Some(FollowedLink { node, target, .. }) = self.link.take() else { return fault };
            let resolves = |host: &ExecContext, path: &Path| {
                Walker::without_steps(host, None).resolve(path).is_ok()
            };
            match missing::resolves_on_host(
                self.context,
                self.mounts.table,
                &node,
                &target,
                resolves,
            ) {
                Some(true) => node
                    .subject()
                    .with_error(ExecError::Missing { is_file, why: Absence::OnlyOnHost(target) }),
                _ => fault,
            }
        })
    }

    /// Opens `path` as open(2) with `O_RDONLY` does.
    pub fn open_for_reading(&mut self, path: &Path) -> Result<ExecFile<'a>> {
        let node = self.resolve(path)?.here;
        let subject = node.subject();
        let fault = |problem| subject.clone().with_error(problem);
        if node.stat.kind != FileKind::Regular {
            return Err(fault(ExecError::NotAFile(node.stat.kind)));
        }
        let view = node.view(self.context, self.mounts.table).map_err(fault)?;
        access::read(&view, self.context.credentials, &subject.path).map_err(fault)?;
        self.check_security(node.object(), Operation::Read).map_err(fault)?;
        let file = Arc::new(node.open().map_err(fault)?);
        let mount_label = node.origin.mount_label().cloned();
        Ok(ExecFile { subject, path: node.path, view, file, served: None, mount_label })
    }

    /// A library needs no execute bit, but mmap(2) with `PROT_EXEC` fails on a `noexec` mount.
    pub fn open_library(&mut self, path: &Path) -> Result<ExecFile<'a>> {
        let library = self.open_for_reading(path)?;
        let fault = |problem| library.subject.clone().with_error(problem);
        if fstatfs(&*library.file).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC)) {
            return Err(fault(ExecError::Noexec));
        }
        self.check_security(library.object(), Operation::Map).map_err(fault)?;
        Ok(library)
    }

    /// Opens an interpreter or a loader.
    pub fn open_dependency(&mut self, role: &FileRole, name: &RawName) -> Result<ExecFile<'a>> {
        self.record_step(name.as_path(), || StepResult::Needed(role.clone()));
        // The kernel takes an empty name, which execve would refuse, for the working directory.
        let opened = match name.as_bytes() {
            [] => Err(outside_mount("").with_error(ExecError::NotAFile(FileKind::Directory))),
            _ => self.open(name.as_path()),
        };
        opened.map_err(|fault| fault.with_role(role))
    }

    /// Checks that an interpreter will be able to open `script`.
    pub fn read(&mut self, script: &ExecFile) -> std::result::Result<(), ExecError> {
        let ExecFile { subject, view, served, .. } = script;
        let grant = self.grant_for(*served, &subject.path, view, Perms::READ);
        let last_checked = self.steps.iter().flatten().next_back().map(|step| step.path.clone());
        self.record_check(&last_checked.unwrap_or_default(), view, Perms::READ, &grant);
        self.grant = self.grant.take().or(grant);
        access::read(view, self.context.credentials, &subject.path)?;
        self.check_security(script.object(), Operation::Read)
    }

    fn open_at(&mut self, at: WalkPosition<'a>) -> Result<ExecFile<'a>> {
        let node = at.here;
        let subject = node.subject();
        let fault = |problem| subject.clone().with_error(problem);
        let (view, grant) = self.check_node(&node)?;
        let filesystem = node.filesystem().map_err(fault)?;
        let is_noexec = filesystem.flags().contains(FsFlags::ST_NOEXEC);
        // The kernel tests its own mount before the permissions. The daemon tests the source after.
        let (served, is_noexec_to_kernel) = match node.origin {
            NodeOrigin::Source { served, bind, .. } => {
                (Some(served), bind.is_some_and(|bind| bind.noexec))
            }
            _ => (None, is_noexec),
        };
        if is_noexec_to_kernel && node.stat.kind == FileKind::Regular {
            return Err(fault(ExecError::Noexec));
        }
        // An execfs mount is FUSE too, and passes chmod on.
        let fixes_modes = may_fix_modes(&filesystem)
            .filter(|_| !matches!(node.origin, NodeOrigin::UnservedExecfs));
        access::execute(&view, self.context.credentials, &subject.path)
            .map_err(|problem| fault(problem.on_filesystem(fixes_modes)))?;
        self.check_security(node.object(), Operation::OpenForExec).map_err(fault)?;
        if let Some((security, mount)) = self.security.zip(served) {
            let answer =
                security.check_in_source(self.context, mount, &subject.path, node.object().fd);
            answer
                .inspect_err(|_| self.record_step(&node.path, || StepResult::Denied))
                .map_err(fault)?;
        }
        if is_noexec {
            return Err(fault(ExecError::Noexec));
        }
        let file = node.open().map_err(fault)?;
        match file::has_writer(&file) {
            Some(true) => return Err(fault(ExecError::Busy)),
            Some(false) => {}
            None => self.record_step(&node.path, || StepResult::WritersUnknown),
        }
        self.grant = self.grant.take().or(grant).or(at.grant);
        let mount_label = node.origin.mount_label().cloned();
        Ok(ExecFile { subject, path: node.path, view, file: Arc::new(file), served, mount_label })
    }
}
