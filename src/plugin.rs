//! The kinds of plugin, and the few facts about each that the daemon needs: where its files are,
//! and what a call looks like. What only the commands need is in `src/bin/execfs/plugin`.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use libc::{SIGKILL, SIGTERM};
use serde::{Deserialize, Serialize};

use crate::model::{FileKind, Mode, Uid};
use crate::policy::Pattern;
pub use crate::proc::syscall::VerbLocation;

// The default is what a file, a record or a saved state means if it names no kind.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    #[default]
    #[serde(rename = "flexvolume")]
    #[value(name = "flexvolume")]
    FlexVolume,
    Cni,
    CredentialProvider,
}

/// How a consumer finds and calls one kind of plugin. Paths are relative to the plugin directory.
pub struct Protocol {
    /// The name of a mount that is given none.
    pub mount_name: &'static str,
    pub layout: Layout,
    /// The settings that name the plugin directory, as words to follow "set".
    pub directory_options: &'static str,
    /// Whether a consumer lists the directory, and watches it with inotify, to find its plugins.
    pub consumer_watches_directory: bool,
    /// The user that a consumer usually runs as. Unless that is root, it gets the default grant.
    pub usual_user: Uid,
    pub verb_location: VerbLocation,
    /// The variable that names the pod which a call is for.
    pub pod_variable: Option<&'static str>,
    /// The only values that may be logged as a verb. Any other may be a secret.
    pub verbs: &'static [&'static str],
    /// The verb that does no work, so that doctor may call it.
    pub probe_verb: Option<&'static str>,
    /// The verbs for which exit status 1 may only mean "Not supported".
    pub optional_verbs: &'static [&'static str],
    /// After how many seconds a consumer ends a call by default, and with which signal.
    pub time_limits: &'static [(u64, i32)],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Each plugin is `VENDOR~NAME/NAME`.
    VendorDirectories,
    /// The plugins are the files at the top.
    Flat,
}

/// See `pkg/volume/flexvolume` in Kubernetes.
const FLEXVOLUME: Protocol = Protocol {
    mount_name: "plugins",
    layout: Layout::VendorDirectories,
    directory_options: "the kubelet's volumePluginDir (or --volume-plugin-dir) and the controller \
                        manager's --flex-volume-plugin-dir",
    consumer_watches_directory: true,
    usual_user: Uid::NOBODY,
    verb_location: VerbLocation::FirstArgument,
    pod_variable: None,
    verbs: &[
        "init",
        "getvolumename",
        "attach",
        "isattached",
        "waitforattach",
        "detach",
        "mountdevice",
        "unmountdevice",
        "mount",
        "unmount",
        "expandvolume",
        "expandfs",
    ],
    probe_verb: Some("init"),
    optional_verbs: &[
        "getvolumename",
        "isattached",
        "waitforattach",
        "mountdevice",
        "unmountdevice",
        "expandvolume",
        "expandfs",
    ],
    // Only `waitforattach` has one.
    time_limits: &[(600, SIGTERM), (610, SIGKILL)],
};

/// See the CNI specification, 1.1, and its `libcni`.
const CNI: Protocol = Protocol {
    mount_name: "cni",
    layout: Layout::Flat,
    directory_options: "containerd's bin_dirs (bin_dir before 2.1) or CRI-O's plugin_dirs",
    consumer_watches_directory: false,
    usual_user: Uid::ROOT,
    verb_location: VerbLocation::Variable("CNI_COMMAND"),
    pod_variable: Some("CNI_ARGS"),
    verbs: &["ADD", "DEL", "CHECK", "GC", "STATUS", "VERSION"],
    probe_verb: Some("VERSION"),
    optional_verbs: &[],
    // containerd's for the DEL after a failed ADD, and then the kubelet's `runtimeRequestTimeout`
    // for stopping a sandbox, which it doubles for starting one. CRI-O adds five minutes to that.
    time_limits: &[(60, SIGKILL), (120, SIGKILL), (240, SIGKILL), (540, SIGKILL)],
};

/// See `pkg/credentialprovider/plugin` in Kubernetes.
const CREDENTIAL_PROVIDER: Protocol = Protocol {
    mount_name: "credential-providers",
    layout: Layout::Flat,
    directory_options: "the kubelet's --image-credential-provider-bin-dir",
    consumer_watches_directory: false,
    usual_user: Uid::ROOT,
    verb_location: VerbLocation::None,
    pod_variable: None,
    verbs: &[],
    probe_verb: None,
    optional_verbs: &[],
    time_limits: &[(60, SIGKILL)],
};

impl Kind {
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        <Self as clap::ValueEnum>::value_variants().iter().copied()
    }

    pub fn protocol(self) -> &'static Protocol {
        match self {
            Self::FlexVolume => &FLEXVOLUME,
            Self::Cni => &CNI,
            Self::CredentialProvider => &CREDENTIAL_PROVIDER,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// No two kinds share a verb, so a line of the log can be judged without its mount's configuration.
pub fn protocol_with_verb(verb: &str) -> Option<&'static Protocol> {
    Kind::all().map(Kind::protocol).find(|protocol| protocol.verbs.contains(&verb))
}

impl Protocol {
    /// Whether a plugin, or a directory that holds one, can be at `path`. No consumer looks at a
    /// name that starts with a dot.
    pub fn is_plugin_path(&self, path: &Path) -> bool {
        let depth = match self.layout {
            Layout::VendorDirectories => 2,
            Layout::Flat => 1,
        };
        (1..=depth).contains(&path.iter().count())
            && path.iter().all(|name| !name.as_bytes().starts_with(b"."))
    }

    pub fn can_hold_plugins(&self, directory: &Path) -> bool {
        self.is_plugin_path(&directory.join("plugin"))
    }

    /// Whether the file at such a path is a plugin, or is meant to be one.
    pub fn is_plugin(&self, path: &Path, kind: FileKind, mode: Mode) -> bool {
        let is_program = kind == FileKind::Regular && mode.has_execute_bit();
        match self.layout {
            Layout::VendorDirectories => {
                let is_file = matches!(kind, FileKind::Regular | FileKind::Symlink);
                is_program || is_file && is_named_after_its_directory(path)
            }
            Layout::Flat => (is_program || kind == FileKind::Symlink) && !is_document(path),
        }
    }

    /// The paths of a grant that names none: every plugin.
    pub fn default_paths(&self) -> Vec<Pattern> {
        Vec::from_iter(Pattern::new(match self.layout {
            Layout::VendorDirectories => "*/*",
            Layout::Flat => "*",
        }))
    }

    /// Whether a call that exits with `status` may only be saying that it does not support `verb`.
    pub fn declines(&self, verb: &str, status: i32) -> bool {
        status == 1 && self.optional_verbs.contains(&verb)
    }

    /// The probe does no work. Any other verb may wait for a device or the network.
    pub fn hung_after(&self, verb: &str) -> Duration {
        Duration::from_secs(if self.probe_verb == Some(verb) { 10 } else { 120 })
    }

    /// The consumer's time limit that explains `signal` after a call has run for `duration`. The
    /// consumer's clock starts before the exec, and a busy consumer kills late.
    pub fn time_limit_reached(&self, signal: i32, duration: Duration) -> Option<Duration> {
        const TOLERANCE: Duration = Duration::from_secs(3);
        let limits = self.time_limits.iter().filter(|&&(_, sent)| sent == signal);
        limits
            .map(|&(seconds, _)| Duration::from_secs(seconds))
            .find(|limit| limit.abs_diff(duration) <= TOLERANCE)
    }
}

fn is_named_after_its_directory(path: &Path) -> bool {
    let names = path.parent().zip(path.file_name());
    names.is_some_and(|(dir, name)| dir.as_os_str().as_bytes().ends_with(name.as_bytes()))
}

/// Some release archives give these an execute bit.
pub fn is_document(path: &Path) -> bool {
    let name = path.to_string_lossy().to_ascii_lowercase();
    let starts = ["readme", "license", "licence", "copying", "notice", "changelog"];
    starts.iter().any(|start| name.starts_with(start))
        || name.ends_with(".md")
        || name.ends_with(".txt")
}
