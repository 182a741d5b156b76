//! inotify(7) on inodes that are given by descriptor.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::inotify::{AddWatchFlags, InitFlags, InotifyEvent, WatchDescriptor};

/// Every change to a directory, or to a file in it.
pub const ALL_CHANGES: AddWatchFlags = AddWatchFlags::IN_CREATE
    .union(AddWatchFlags::IN_DELETE)
    .union(AddWatchFlags::IN_MOVE)
    .union(AddWatchFlags::IN_ATTRIB)
    .union(AddWatchFlags::IN_MODIFY)
    .union(AddWatchFlags::IN_CLOSE_WRITE);

/// If fs.inotify.max_user_instances has been reached, this refuses every watch.
pub struct Inotify(Option<nix::sys::inotify::Inotify>);

impl Inotify {
    pub fn init() -> Self {
        Self(nix::sys::inotify::Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok())
    }

    pub fn add(&self, fd: impl AsFd, events: AddWatchFlags) -> Option<WatchDescriptor> {
        self.0.as_ref()?.add_watch(&super::file::magic_link(&fd), events).ok()
    }

    /// Why a watch was refused, for a message.
    pub fn shortage(&self) -> &'static str {
        match self.0 {
            Some(_) => "out of inotify watches (fs.inotify.max_user_watches)",
            None => "out of inotify instances (fs.inotify.max_user_instances)",
        }
    }

    pub fn remove(&self, watch: WatchDescriptor) {
        _ = self.0.as_ref().map(|inotify| inotify.rm_watch(watch));
    }

    /// The queued events, up to a limit, so that a flood of them cannot hold the reader for ever.
    pub fn events(&self) -> impl Iterator<Item = InotifyEvent> {
        std::iter::from_fn(|| self.0.as_ref()?.read_events().ok()).take(256).flatten()
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(AsFd::as_fd)
    }
}
