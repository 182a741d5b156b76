//! Extended attributes. Only the access ACL can differ from the source's, and only when it is read.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use nix::Result;
use nix::errno::Errno;

use super::labels::LabeledOperation;
use crate::fs::Filesystem;
use crate::fs::nodes::{NodeFd, NodeId};
use crate::model::acl::ACCESS_XATTR;
use crate::model::{Capabilities, Requester};
use crate::proc::CallerProc;
use crate::sys::{selinux, xattr};

fn is_access_acl(name: &OsStr) -> bool {
    name.as_bytes() == ACCESS_XATTR.to_bytes()
}

/// The kernel leaves the permission check for `system.*` to the filesystem, and the source would
/// see only root. The same goes for a new SELinux label.
fn check_settable(name: &OsStr) -> Result<()> {
    match name.as_bytes().strip_prefix(b"system.") {
        Some(rest) if !rest.starts_with(b"posix_acl_") => Err(Errno::EOPNOTSUPP),
        _ if name == selinux::XATTR && selinux::is_enabled() => Err(Errno::EOPNOTSUPP),
        _ => Ok(()),
    }
}

impl Filesystem {
    pub fn get_xattr(&self, who: Requester, node: NodeId, name: &OsStr) -> Result<Vec<u8>> {
        if is_access_acl(name) {
            let acl = self.acl_for(&CallerProc::new(who), &self.attrs(node)?)?;
            return acl.map(|acl| acl.encode()).ok_or(Errno::ENODATA);
        }
        // The kernel reads this one for itself, at each exec and each write.
        if name != "security.capability" {
            self.check_labels(who, LabeledOperation::ReadXattrs(node))?;
        }
        xattr::get(self.tree.nodes.fd(node)?, name)
    }

    pub fn list_xattrs(&self, who: Requester, node: NodeId) -> Result<Vec<u8>> {
        self.check_labels(who, LabeledOperation::ReadXattrs(node))?;
        let fd = self.tree.nodes.fd(node)?;
        let stored = xattr::list(&fd).or_else(|errno| {
            if errno == Errno::EOPNOTSUPP { Ok(Vec::new()) } else { Err(errno) }
        })?;
        let is_admin =
            || CallerProc::new(who).credentials().capabilities.contains(Capabilities::SYS_ADMIN);
        let visible = |name: &&[u8]| !name.starts_with(b"trusted.") || is_admin();
        let names: Vec<_> = stored.split_inclusive(|&byte| byte == 0).filter(visible).collect();
        Ok(names.concat())
    }

    pub fn set_xattr(
        &self,
        who: Requester,
        node: NodeId,
        name: &OsStr,
        value: &[u8],
        flags: i32,
    ) -> Result<()> {
        self.change_xattr(who, node, name, |fd| xattr::set(fd, name, value, flags))
    }

    pub fn remove_xattr(&self, who: Requester, node: NodeId, name: &OsStr) -> Result<()> {
        self.change_xattr(who, node, name, |fd| xattr::remove(fd, name))
    }

    fn change_xattr(
        &self,
        who: Requester,
        node: NodeId,
        name: &OsStr,
        change: impl FnOnce(&NodeFd) -> Result<()>,
    ) -> Result<()> {
        check_settable(name)?;
        self.check_labels(who, LabeledOperation::SetAttributes(node))?;
        let fd = self.tree.nodes.fd(node)?;
        if self.begun_changes.is_done(who, xattr::get(&fd, name).is_ok().into()) {
            return Ok(());
        }
        if !is_access_acl(name) {
            return self.change(who, &[node], &[], || change(&fd));
        }
        self.change(who, &[node], &[&self.tree.nodes.location(node).path], || change(&fd))?;
        // Another caller's GETATTR that is under way must not bring back the old mode.
        self.invalidate([node]);
        Ok(())
    }
}
