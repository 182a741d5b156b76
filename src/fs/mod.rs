//! The filesystem: the source directory, with the policy's grants added to its ACLs.
//!
//! The kernel checks every permission itself, against what we report. Three rules keep that safe:
//!
//! - Whatever changes what a node is granted invalidates its attributes before it is acknowledged.
//! - The source is reached only by descriptor, one name at a time, never through a symlink.
//! - Nothing here sends the mount a request, or waits for a lock that a caller holds. The
//!   [`helper`] does those things.

mod adapter;
mod audited;
mod cache;
mod handles;
mod hard_links;
pub mod helper;
mod listings;
mod nodes;
mod notify;
mod ops;
mod recent_writers;
mod replaced_policies;
mod request_counter;
pub mod state_log;
mod stored_files;
mod tree;

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

pub use adapter::{InitializedSession, Session};
pub use cache::CacheWatcher;
use cache::KernelCache;
use helper::{Helper, HelperConfig};
pub use nodes::NodeId;
use parking_lot::Mutex;
use recent_writers::RecentWriters;
use replaced_policies::ReplacedPolicies;
use request_counter::RequestCounter;
pub use stored_files::STORED_NODE;
pub use tree::Tree;

use crate::model::Device;
use crate::pipeline::Pipeline;
use crate::plugin::{Kind, Protocol};
use crate::policy::Policy;
use crate::sys::fuse::Connection;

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
    pub helper: Arc<Helper>,
    /// Decides which paths are plugins.
    pub protocol: &'static Protocol,
    pub recent_writers: RecentWriters,
    pub replaced_policies: ReplacedPolicies,
    /// Set by the watcher while some plugin's directory has no inotify watch.
    pub polls_plugins: AtomicBool,
    /// The source's `noexec` option may change.
    pub follows_noexec: AtomicBool,
    connection: Arc<Connection>,
    cache: KernelCache,
    handles: handles::Handles,
    listings: listings::Listings,
    /// The nodes that an earlier daemon left in systemd's store.
    adopted: Mutex<HashSet<NodeId>>,
    hard_links: hard_links::HardLinkLookups,
    kernel: OnceLock<KernelFeatures>,
    passthrough: AtomicBool,
    is_read_only: bool,
}

/// What the filesystem keeps in its run directory, so that the next daemon can take over.
pub struct Tables {
    tree: Arc<Tree>,
    handles: handles::Handles,
    requests: RequestCounter,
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
            tree: Arc::new(Tree::new(device, nodes, policy)),
            handles: handles::Handles::open(&run_dir.join("handles"), resume)?,
            requests: RequestCounter::open(&run_dir.join("progress"))?,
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
        let helper = Arc::default();
        Ok(Self {
            cache: KernelCache::new(tables.tree(), Arc::clone(&connection), Arc::clone(&helper)),
            tree: tables.tree,
            pipeline,
            requests: tables.requests,
            helper,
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

    /// Starts the helper process, and starts it again whenever it ends.
    pub fn start_helper(&self, config: HelperConfig) -> io::Result<()> {
        Arc::clone(&self.helper).start(config, Arc::clone(&self.connection))
    }

    /// When this returns, the kernel remembers nothing that the old policy gave.
    pub fn set_policy(&self, policy: Policy) {
        let old = self.tree.replace_policy(policy);
        self.cache.invalidate(self.tree.nodes.all());
        self.replaced_policies.push(old);
    }

    fn set_kernel_features(&self, kernel: KernelFeatures) {
        self.passthrough.fetch_and(kernel.passthrough, Ordering::Relaxed);
        _ = self.kernel.set(kernel);
    }

    pub fn kernel(&self) -> KernelFeatures {
        self.kernel.get().copied().unwrap_or_default()
    }

    /// Whether every change in the source raises an inotify event, so that nothing is polled.
    pub fn is_watching(&self) -> bool {
        self.tree.nodes.all_are_watched() && !self.polls_plugins.load(Ordering::Relaxed)
    }

    /// Writes the tables that could not be written when they changed.
    pub fn save_unsaved(&self) -> io::Result<()> {
        self.tree.nodes.save_if_unsaved().and(self.handles.save_if_unsaved())
    }

    pub fn uses_passthrough(&self) -> bool {
        self.passthrough.load(Ordering::Relaxed)
    }
}
