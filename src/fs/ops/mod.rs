//! The operations, one family to a file. The kernel has checked permissions before any is called.

mod attributes;
mod contents;
mod entries;
mod lookup;
mod open;
mod xattrs;

pub use attributes::NewAttributes;
pub use entries::NewEntry;
pub use lookup::Entry;
pub use open::{Opened, Runnable};

use std::path::Path;

use nix::Result;

use super::Filesystem;
use crate::inspect::Process;
use crate::model::{Caller, Capabilities, Credentials, Requester};
use crate::sys::creds::Acting;

/// The sender of a request, in full.
struct Sender {
    credentials: Credentials,
    process: Option<(Process, crate::inspect::process::Identity)>,
}

impl Sender {
    /// A request carries neither groups nor capabilities, so those come from /proc.
    fn of(who: Requester) -> Self {
        let process = who.thread.and_then(|thread| Process::open(thread).ok());
        let process = process
            .and_then(|process| Some((process.identity().ok()?, process)))
            .map(|(identity, process)| (process, identity));
        // The ids differ when the kernel is acting for someone else, as overlayfs does.
        let own = process
            .as_ref()
            .map(|(_, identity)| &identity.credentials)
            .filter(|own| (own.uid, own.gid) == (who.uid, who.gid));
        let bare = || Credentials {
            capabilities: Capabilities::NONE,
            ..Credentials::plain(who.uid, who.gid)
        };
        Self { credentials: own.cloned().unwrap_or_else(bare), process }
    }

    fn describe(&self) -> Caller {
        let anonymous = || Caller::anonymous(self.credentials.uid, self.credentials.gid);
        self.process
            .as_ref()
            .map_or_else(anonymous, |(process, identity)| process.describe(identity))
    }
}

impl Filesystem {
    /// Changes `paths` in the source in the name of `who`, who gets the credit in the log.
    fn change<T>(
        &self,
        who: Requester,
        paths: &[&Path],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let sender = Sender::of(who);
        self.authors.credit(
            self.tree.nodes.source(),
            paths,
            || sender.describe(),
            || {
                let _acting = Acting::as_caller(&sender.credentials)?;
                work()
            },
        )
    }
}
