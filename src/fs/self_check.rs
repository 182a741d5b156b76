//! A file with which a new mount checks that the kernel keeps no reply that is for one caller.
//!
//! It lies beside the source in the FUSE root, which only the daemon can reach. Each reply about it
//! holds the id of its request, so two equal answers mean that the kernel has cached the first.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use nix::Result;

use super::Filesystem;
use super::nodes::NodeId;
use super::view::ReportedAttrs;
use crate::exec::SourceView;
use crate::model::acl::Principal;
use crate::model::{Acl, FileKind, Perms, Requester, Uid};
use crate::sys::file::{self, Stat};
use crate::sys::mount_client::{MountClient, MountRequest};

pub const FILE_NAME: &str = "self-check";

impl Filesystem {
    /// `fuse_root` is a path to the root of this filesystem, which must be serving.
    pub fn check_kernel(&self, fuse_root: PathBuf) -> io::Result<()> {
        let client = MountClient::spawn(fuse_root, self.tree.device())?;
        client.send(MountRequest::AskTwice(FILE_NAME.into())).map_err(|errno| match errno {
            nix::Error::EEXIST => io::Error::other(
                "this kernel would show one caller's permissions to another. Please report that, \
                 with the output of `uname -a`",
            ),
            errno => errno.into(),
        })
    }

    pub(super) fn self_check_attrs(&self, size: u64, cache_for: Duration) -> Result<ReportedAttrs> {
        let stat = Stat { kind: FileKind::Regular, size, ..file::stat(self.tree.source())? };
        Ok(ReportedAttrs { id: NodeId::SELF_CHECK, stat, cache_for })
    }

    pub(super) fn self_check_getattr(&self, who: Requester) -> Result<ReportedAttrs> {
        self.keep_reply_uncached(NodeId::SELF_CHECK)?;
        self.self_check_attrs(who.request, Duration::from_secs(3600))
    }

    pub(super) fn self_check_acl(&self, who: Requester) -> Result<Vec<u8>> {
        self.keep_reply_uncached(NodeId::SELF_CHECK)?;
        let named = [(Principal::User(Uid(who.request as u32)), Perms::NONE)].into();
        Ok(Acl { mask: Some(Perms::NONE), named, ..Acl::default() }.encode())
    }
}
