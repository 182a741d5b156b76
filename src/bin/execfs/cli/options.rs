//! The options that several commands share.

use std::path::PathBuf;

use crate::config;
use crate::config::Flags;
use crate::daemon::registry::MountRecord;
use crate::host::locate::{self, NamedDir};
use crate::model::Result;
use crate::plugin::Kind;

#[derive(clap::Args)]
pub struct MountOptions {
    /// The plugin directory; may be left out if the configuration file has `source`
    #[arg(value_name = "DIR", index = 1)]
    source: Option<PathBuf>,

    /// Where to show it [default: over DIR itself, which is recommended]
    #[arg(index = 2)]
    mountpoint: Option<PathBuf>,

    /// Read settings and grants from this TOML file; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The kind of plugin in DIR [default: flexvolume; for install, that of the consumer of DIR]
    #[arg(long)]
    kind: Option<Kind>,

    /// Let USER, a name or a number, run every plugin; may be repeated [default without --config:
    /// 65534 for flexvolume, else no one]
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    allow: Vec<String>,

    /// Give that grant only to callers in this pod, which may be a glob; may be repeated
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pod: Vec<String>,

    /// Names the unit, its file and the default log [default: plugins, cni or
    /// credential-providers, by kind]
    #[arg(long, hide_short_help = true)]
    name: Option<String>,

    /// Where to write the exec log [default: /var/log/execfs/NAME.jsonl]
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    log: Option<PathBuf>,

    /// Serve file contents through the daemon, even where the kernel could bypass it
    #[arg(long, hide_short_help = true)]
    no_passthrough: bool,

    /// Never read a caller's memory; the log then has less to say
    #[arg(long, hide_short_help = true)]
    no_caller_memory: bool,

    /// Let nothing be changed through the mount; recommended with a MOUNTPOINT
    #[arg(long, hide_short_help = true)]
    read_only: bool,

    /// The SELinux context of the mount, such as system_u:object_r:container_file_t:s0
    #[arg(long, value_name = "LABEL", hide_short_help = true)]
    context: Option<String>,
}

/// Picks a mount that is running.
#[derive(clap::Args)]
pub struct WhichMount {
    /// The source or the mount point; may be left out if there is only one mount
    pub dir: Option<PathBuf>,

    /// Pick the mount by its name instead
    #[arg(long, conflicts_with = "dir")]
    pub name: Option<String>,
}

impl WhichMount {
    pub fn pick(&self) -> Result<MountRecord> {
        match &self.name {
            Some(name) => locate::mount_named(name),
            None => NamedDir::new(self.dir.as_deref()).mount(),
        }
    }
}

impl MountOptions {
    /// With absolute paths, so that a reload finds the same files from any directory.
    pub fn flags(self) -> Flags {
        config::absolute(Flags {
            config: self.config,
            source: self.source,
            mountpoint: self.mountpoint,
            allow: self.allow,
            pods: self.pod,
            name: self.name,
            kind: self.kind,
            log: self.log,
            no_passthrough: self.no_passthrough,
            no_caller_memory: self.no_caller_memory,
            read_only: self.read_only,
            context: self.context,
        })
    }
}
