//! The requests that execve(2) can cause: LOOKUP, GETATTR, GETXATTR, READLINK and OPEN. The pipeline
//! sends their replies, because the caller can be inspected only while it waits for one.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;

use super::Filesystem;
use super::handles::{CloseState, HandleId};
use super::nodes::{Name, NodeId};
use super::ops::{NodeEntry, OpenedFile};
use super::view::ReportedAttrs;
use crate::audit::request::ExecRequest;
use crate::exec::error::ExecError;
use crate::model::Requester;
use crate::model::acl::ACCESS_XATTR;
use crate::proc::CallerProc;

type Result<T, E = Errno> = std::result::Result<T, E>;

/// How long an exec waits for the RELEASE of a writer that has just closed the file.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(300);

/// Sends the result of one request to the kernel, from any thread.
pub trait SendReply<T>: FnOnce(Result<T>) + Send + 'static {}

impl<T, F: FnOnce(Result<T>) + Send + 'static> SendReply<T> for F {}

impl Filesystem {
    pub(super) fn audited_lookup(
        &self,
        who: Requester,
        name: &Name,
        reply: impl SendReply<NodeEntry>,
    ) {
        let was_cached = self.tree.nodes.at(name).is_some();
        let failure = match self.lookup(who, name) {
            Ok(entry) if entry.is_unrunnable => {
                let (path, request) = (self.path_to(name), ExecRequest::LookupNotRunnable);
                return self.send_audited(CallerProc::new(who), path, request, reply, Ok(entry));
            }
            Ok(entry) => return reply(Ok(entry)),
            Err(errno @ (Errno::ENOENT | Errno::ENAMETOOLONG)) => {
                ExecRequest::LookupMissing { errno, was_cached }
            }
            Err(errno) => ExecRequest::LookupFailed(errno),
        };
        self.send_failure(who, self.path_to(name), failure, reply);
    }

    pub(super) fn audited_getattr(
        &self,
        who: Requester,
        node: NodeId,
        reply: impl SendReply<ReportedAttrs>,
    ) {
        match self.attrs(node) {
            Ok(attrs) => {
                let caller = CallerProc::new(who);
                let view = self.view(&caller, &attrs);
                let result = self.attrs_for(&caller, &attrs, &view);
                let path = self.hard_links.path_for(who, &attrs);
                self.send_audited(caller, path, ExecRequest::Getattr(view), reply, result);
            }
            Err(errno) => self.audited_failure(who, node, errno, reply),
        }
    }

    /// A permission check fails if the kernel cannot read the ACL, or that is longer than `size`.
    pub(super) fn audited_getxattr(
        &self,
        who: Requester,
        node: NodeId,
        name: &OsStr,
        size: u32,
        reply: impl SendReply<Vec<u8>>,
    ) {
        let is_acl = name.as_bytes() == ACCESS_XATTR.to_bytes();
        match self.get_xattr(who, node, name) {
            Ok(acl) if is_acl && size > 0 && acl.len() > size as usize => {
                self.audited_failure(who, node, Errno::E2BIG, reply)
            }
            Err(errno) if is_acl && errno != Errno::ENODATA => {
                self.audited_failure(who, node, errno, reply)
            }
            result => reply(result),
        }
    }

    pub(super) fn audited_readlink(
        &self,
        who: Requester,
        node: NodeId,
        reply: impl SendReply<Vec<u8>>,
    ) {
        match self.attrs(node).and_then(|attrs| Ok((attrs, self.read_link(who, node)?))) {
            Ok((attrs, target)) => {
                let path = self.hard_links.path_for(who, &attrs);
                self.send_audited(
                    CallerProc::new(who),
                    path,
                    ExecRequest::Readlink,
                    reply,
                    Ok(target.into_vec()),
                );
            }
            Err(errno) => self.audited_failure(who, node, errno, reply),
        }
    }

    /// The source has failed a request that an exec may need on the way to its OPEN.
    pub(super) fn audited_failure<T: Send + 'static>(
        &self,
        who: Requester,
        node: NodeId,
        errno: Errno,
        reply: impl SendReply<T>,
    ) {
        let path = self.tree.nodes.location(node).path;
        self.send_failure(who, path, ExecRequest::LookupFailed(errno), reply);
    }

    pub(super) fn audited_exec(
        self: &Arc<Self>,
        who: Requester,
        handle: HandleId,
        node: NodeId,
        reply: impl SendReply<OpenedFile>,
    ) {
        // The inspector reuses what a narrowed grant's check has read.
        let caller = CallerProc::new(who);
        let (attrs, view, opened) = match self.open_for_exec(&caller, handle, node) {
            Ok(found) => found,
            Err(errno) => {
                let path = self.tree.nodes.location(node).path;
                return self.send_failure(who, path, ExecRequest::OpenFailed(errno), reply);
            }
        };
        let path = self.hard_links.path_for(who, &attrs);
        match opened {
            Ok((opened, file)) => {
                let fs = Arc::clone(self);
                let wait_for_writer =
                    Box::new(move || _ = fs.handles.writer(node, RELEASE_TIMEOUT));
                let request = ExecRequest::Open { view, file, wait_for_writer };
                let fs = Arc::clone(self);
                let reply = Box::new(move |_| fs.reply_to_exec(node, opened, reply));
                self.pipeline.notice(caller, path, request, reply);
            }
            Err(why) => {
                let errno = if why == ExecError::Busy { Errno::ETXTBSY } else { Errno::EACCES };
                self.send_failure(who, path, ExecRequest::OpenRefused { errno, why }, reply);
            }
        }
    }

    fn reply_to_exec(
        &self,
        node: NodeId,
        opened: OpenedFile,
        reply: impl SendReply<OpenedFile>,
    ) -> Result<(), ExecError> {
        let writer = self.handles.writer(node, Duration::ZERO);
        // The kernel refuses a file that is being written. Where that is certain we do it first,
        // so that the writer cannot leave in between and make the log wrong.
        if writer == Some(CloseState::Open) {
            self.release(opened.handle);
            reply(Err(Errno::ETXTBSY));
        } else {
            reply(Ok(opened));
        }
        writer.map_or(Ok(()), |_| Err(ExecError::Busy))
    }

    fn send_audited<T: Send + 'static>(
        &self,
        caller: CallerProc,
        path: PathBuf,
        request: ExecRequest,
        reply: impl SendReply<T>,
        result: Result<T>,
    ) {
        let reply = Box::new(move |error: Option<Errno>| {
            reply(error.map_or(result, Err));
            Ok(())
        });
        self.pipeline.notice(caller, path, request, reply);
    }

    /// For a `request` that carries its own errno, which the pipeline replies with.
    fn send_failure<T: Send + 'static>(
        &self,
        who: Requester,
        path: PathBuf,
        request: ExecRequest,
        reply: impl SendReply<T>,
    ) {
        self.send_audited(CallerProc::new(who), path, request, reply, Err(Errno::EIO));
    }
}
