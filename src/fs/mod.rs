//! The filesystem: the source directory, with each caller's grants added to the ACLs that it sees.
//!
//! The kernel checks every permission itself, against what we report. Four rules keep that safe:
//!
//! - The kernel never caches an answer that is for one caller. [`view`] says how.
//! - A reload or a rename invalidates what it has made wrong before it is acknowledged. A change
//!   that is made in the source shows when the kernel's copy expires, after [`CACHE_TIME`].
//! - The source is reached only by descriptor, one name at a time, never through a symlink.
//! - No worker sends the mount a request, or waits for a lock that a caller holds. The [`courier`]
//!   does those things.

mod adapter;
mod audited;
mod begun_changes;
pub mod courier;
mod handles;
mod hard_links;
mod listings;
mod nodes;
mod notify;
mod ops;
mod recent_writers;
mod replaced_policies;
mod request_counter;
mod self_check;
pub mod state_log;
mod stored_files;
mod view;

use std::collections::HashSet;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use adapter::{InitializedSession, Session};
use begun_changes::BegunChanges;
use courier::{Courier, CourierConfig, CourierRequest};
pub use nodes::NodeId;
use parking_lot::Mutex;
use recent_writers::RecentWriters;
use replaced_policies::ReplacedPolicies;
use request_counter::RequestCounter;
pub use stored_files::STORED_NODE;

use crate::exec::SourceView;
use crate::model::{Device, RawName};
use crate::pipeline::Pipeline;
use crate::plugin::{Kind, Protocol};
use crate::policy::Policy;
use crate::sys::fuse::Connection;

/// How long the kernel may keep a name, and attributes that are the same for every caller.
const CACHE_TIME: Duration = Duration::from_secs(1);

/// The optional FUSE features that the kernel offered in INIT.
#[derive(Clone, Copy, Default)]
pub struct KernelFeatures {
    pub passthrough: bool,
    pub resend: bool,
}

pub struct Filesystem {
    pub tree: Arc<Tree>,
    pub pipeline: Arc<Pipeline>,
    pub requests: RequestCounter,
    pub courier: Arc<Courier>,
    /// Decides which paths are plugins.
    pub protocol: &'static Protocol,
    pub recent_writers: RecentWriters,
    pub replaced_policies: ReplacedPolicies,
    /// Set by the watcher while some plugin's directory has no inotify watch.
    pub polls_plugins: AtomicBool,
    /// The source's `noexec` option may change.
    pub follows_noexec: AtomicBool,
    connection: Arc<Connection>,
    cached_pages: ops::CachedPages,
    recent_perms: view::RecentPerms,
    begun_changes: BegunChanges,
    handles: handles::Handles,
    listings: listings::Listings,
    /// The nodes that an earlier daemon left in systemd's store.
    adopted: Mutex<HashSet<NodeId>>,
    hard_links: hard_links::HardLinkLookups,
    kernel: OnceLock<KernelFeatures>,
    passthrough: AtomicBool,
    is_read_only: bool,
}

/// The source and the policy in force, which the diagnosis of an exec shares with the filesystem.
pub struct Tree {
    pub nodes: nodes::Nodes,
    device: Device,
    policy: Mutex<Arc<Policy>>,
}

impl SourceView for Tree {
    fn device(&self) -> Device {
        self.device
    }

    fn source(&self) -> BorrowedFd<'_> {
        self.nodes.source()
    }

    fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy.lock())
    }

    fn path_of(&self, inode: u64) -> Option<PathBuf> {
        let location = self.nodes.location(NodeId(inode));
        location.is_current.then_some(location.path)
    }
}

/// What the filesystem keeps in its run directory, so that the next daemon can take over.
pub struct Tables {
    tree: Arc<Tree>,
    handles: handles::Handles,
    requests: RequestCounter,
    begun_changes: BegunChanges,
}

impl Tables {
    /// With `resume`, they start as an earlier daemon left them. Otherwise they start empty.
    pub fn open(
        run_dir: &Path,
        resume: bool,
        device: Device,
        source: OwnedFd,
        policy: Policy,
    ) -> io::Result<Self> {
        let nodes = nodes::Nodes::open(&run_dir.join("nodes"), resume, source)?;
        Ok(Self {
            tree: Arc::new(Tree { nodes, device, policy: Mutex::new(Arc::new(policy)) }),
            handles: handles::Handles::open(&run_dir.join("handles"), resume)?,
            requests: RequestCounter::open(&run_dir.join("progress"))?,
            begun_changes: BegunChanges::open(&run_dir.join("begun"))?,
        })
    }

    pub fn tree(&self) -> Arc<Tree> {
        Arc::clone(&self.tree)
    }
}

impl Filesystem {
    pub fn new(
        tables: Tables,
        connection: Arc<Connection>,
        pipeline: Arc<Pipeline>,
        kind: Kind,
        passthrough: bool,
        is_read_only: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            cached_pages: ops::CachedPages::default(),
            recent_perms: view::RecentPerms::new(),
            begun_changes: tables.begun_changes,
            tree: tables.tree,
            pipeline,
            requests: tables.requests,
            courier: Arc::default(),
            connection,
            handles: tables.handles,
            listings: listings::Listings::default(),
            adopted: Mutex::default(),
            hard_links: hard_links::HardLinkLookups::default(),
            protocol: kind.protocol(),
            recent_writers: RecentWriters::new(),
            replaced_policies: ReplacedPolicies::new()?,
            kernel: OnceLock::new(),
            passthrough: passthrough.into(),
            is_read_only,
            polls_plugins: false.into(),
            follows_noexec: false.into(),
        })
    }

    /// Starts the courier, and starts it again whenever it ends.
    pub fn start_courier(&self, config: CourierConfig) -> io::Result<()> {
        Arc::clone(&self.courier).start(config, Arc::clone(&self.connection))
    }

    /// When this returns, the kernel remembers nothing that the old policy gave.
    pub fn set_policy(&self, policy: Policy) {
        let old = std::mem::replace(&mut *self.tree.policy.lock(), Arc::new(policy));
        self.invalidate(self.tree.nodes.all());
        self.replaced_policies.push(old);
    }

    /// The daemon of an earlier release has let the kernel keep names for a day, and with them one
    /// ACL that holds every grant.
    fn expire_inherited_cache(&self) {
        let nodes = &self.tree.nodes;
        self.invalidate(nodes.all());
        let locations = nodes.all().into_iter().map(|node| nodes.location(node));
        locations.for_each(|location| self.refresh(&location.path));
    }

    /// Has the kernel look `path` up again soon, if it has cached that name. This comes before any
    /// event that is raised later, so a consumer that reacts to the event finds no stale name.
    pub fn refresh(&self, path: &Path) {
        if self.tree.nodes.at_path(path).is_some_and(|node| node != NodeId::SOURCE_ROOT) {
            self.courier.send(CourierRequest::LookUpAgain(RawName::new(path)));
        }
    }

    fn set_kernel_features(&self, kernel: KernelFeatures) {
        self.passthrough.fetch_and(kernel.passthrough, Ordering::Relaxed);
        _ = self.kernel.set(kernel);
    }

    pub fn kernel(&self) -> KernelFeatures {
        self.kernel.get().copied().unwrap_or_default()
    }

    /// Whether every change to a plugin raises an inotify event, so that nothing is polled.
    pub fn is_watching(&self) -> bool {
        !self.polls_plugins.load(Ordering::Relaxed)
    }

    /// Writes the tables that could not be written when they changed.
    pub fn save_unsaved(&self) -> io::Result<()> {
        self.tree.nodes.save_if_unsaved().and(self.handles.save_if_unsaved())
    }

    pub fn uses_passthrough(&self) -> bool {
        self.passthrough.load(Ordering::Relaxed)
    }
}
