//! The link to fuser. No other part of the filesystem uses its types.

mod reply;
mod requests;
mod session;

use std::ffi::OsStr;
use std::io;

use fuser::{InitFlags, KernelConfig};

use super::KernelFeatures;
use super::nodes::{NodeId, Nodes};
use crate::model::{Gid, Pid, RawName, Requester, Uid};
use crate::sys::fuse::RESENT;
use reply::FuserReply;
pub use session::{InitializedSession, Session};

/// The answer to FUSE_INIT.
///
/// A takeover compares the INIT reply byte for byte with that of the daemon which made the mount.
/// So the reply may depend only on the kernel's offer, and must not change between versions.
fn negotiate(config: &mut KernelConfig) -> io::Result<KernelFeatures> {
    let offered = config.capabilities();
    let required = InitFlags::FUSE_POSIX_ACL | InitFlags::FUSE_DONT_MASK;
    let optional = InitFlags::FUSE_PARALLEL_DIROPS
        | InitFlags::FUSE_AUTO_INVAL_DATA
        | InitFlags::FUSE_PASSTHROUGH;
    config
        .add_capabilities(required | (optional & offered))
        .map_err(|missing| io::Error::other(format!("the kernel lacks {missing:?}")))?;
    _ = config.set_max_stack_depth(1);
    _ = config.set_max_write(128 << 10);
    _ = config.set_max_background(1024);
    Ok(KernelFeatures {
        passthrough: offered.contains(InitFlags::FUSE_PASSTHROUGH),
        resend: offered.contains(InitFlags::FUSE_HAS_RESEND),
    })
}

/// One FUSE request, from its arrival to its reply. This is where failed requests are logged.
struct FuseCall {
    /// The kernel's id for the request, which is the same when it is resent.
    id: u64,
    who: Requester,
    node: NodeId,
    /// Only with `EXECFS_LOG=debug`. It holds no file contents, xattr value or symlink target.
    description: Option<String>,
}

impl FuseCall {
    fn new(
        nodes: &Nodes,
        opcode: &str,
        req: &fuser::Request,
        node: NodeId,
        leaf: Option<&OsStr>,
    ) -> Self {
        let who = Requester {
            request: req.request_id().0 & !RESENT,
            uid: Uid(req.uid().unwrap_or(u32::MAX)),
            gid: Gid(req.gid().unwrap_or(u32::MAX)),
            thread: Some(Pid(req.pid())).filter(|thread| thread.0 != 0),
        };
        let description = tracing::enabled!(tracing::Level::DEBUG).then(|| {
            let mut path = std::path::Path::new(".").join(nodes.location(node).path);
            path.extend(leaf);
            let path = RawName::new(path);
            format!("{opcode} {path} (node {}, uid {}, tid {})", node.0, who.uid.0, req.pid())
        });
        Self { id: who.request, who, node, description }
    }

    fn reply<R: FuserReply>(&self, reply: R, result: nix::Result<R::Value>) {
        let errno = result.as_ref().err().copied();
        // First, so that a slow reader of standard error does not delay this caller.
        reply.send(result);
        if let (Some(errno), Some(request)) = (errno, &self.description) {
            tracing::debug!("{request} failed with {errno}");
        }
    }
}
