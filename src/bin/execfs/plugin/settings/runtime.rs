//! What containerd and CRI-O have in common: an answer through CRI, plugin directories that are
//! searched in order, and handlers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    Change, ConfigFiles, Configuration, ConfiguredPlugin, ConsumerRole, PluginDirSetting,
    Unreadable,
};
use crate::model::{Cause, FileKind, word};
use crate::plugin::Defect;

pub const DEFAULT_NETWORKS: &str = "/etc/cni/net.d";

/// What came of asking a runtime for its status.
#[derive(Default)]
pub struct CriAnswer {
    pub contact: Contact,
    /// Where the runtime listens.
    pub socket: Option<PathBuf>,
    /// Why the condition `NetworkReady` is false.
    pub network_error: Option<String>,
    /// Mostly JSON. It may hold the passwords of registries, so it goes no further than this module.
    pub info: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contact {
    #[default]
    NotRunning,
    /// With the reason.
    NotAsked(String),
    TimedOut,
    /// It replied with an error, as containerd does when its CRI plugin has not been loaded.
    Refused,
    Answered,
}

/// Where a runtime listens, or where a kubelet looks for it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Socket {
    pub path: PathBuf,
    /// The device and the inode, if it exists. Each process may have its own path for it.
    pub id: Option<(u32, u64)>,
}

impl Socket {
    pub(super) fn new(path: impl AsRef<Path>, files: &dyn ConfigFiles) -> Self {
        Self { path: path.as_ref().to_owned(), id: files.stat(path.as_ref()).map(|facts| facts.id) }
    }

    pub fn is(&self, other: &Self) -> bool {
        let in_run = |path: &Path| {
            path.strip_prefix("/var").or(path.strip_prefix("/")).ok().map(Path::to_owned)
        };
        match self.id.zip(other.id) {
            Some((own, others)) => own == others,
            None => in_run(&self.path) == in_run(&other.path),
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Runtime {
    pub contact: Contact,
    pub socket: Socket,
    /// The file that turns its CRI plugin off, as Docker's packages do.
    pub disabled_in: Option<PathBuf>,
    /// Its state shows that it serves Docker or the like, and no kubelet.
    pub looks_idle: bool,
    /// Why it has no network, with the file or the directory at fault.
    pub network_errors: Vec<(PathBuf, Defect)>,
    pub programs: Vec<HandlerProgram>,
    /// Where its files differ from what it runs with.
    pub differences: Vec<Difference>,
    /// One of its files, so that they could not be compared with what it runs with.
    pub unreadable: Option<Unreadable>,
}

/// The shim or the OCI runtime of one handler.
#[derive(Debug, Serialize, Deserialize)]
pub struct HandlerProgram {
    pub handler: String,
    pub role: ProgramRole,
    /// As it is configured: a path, or a name to search for.
    pub name: PathBuf,
    pub location: Location,
    /// containerd before 1.6.21 and 1.7.1 reports a `runtime_path` and does not use it.
    pub may_be_unused: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ProgramRole {
    Shim,
    OciRuntime,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Location {
    Found(PathBuf),
    /// It is in none of these directories.
    Missing(Vec<PathBuf>),
    /// The runtime's PATH is not known.
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Difference {
    /// Words that follow "runs with".
    pub what: String,
    pub is_of_plugin_directories: bool,
    /// The file that changed last, which may be the one that differs.
    pub file: PathBuf,
    /// The last change to that file, another of the runtime's, or their directories.
    pub changed: Option<Change>,
}

/// One for each directory that is in use. A plugin belongs to the first that has it.
pub(super) fn divide(
    mut directories: Vec<PathBuf>,
    mut whole: Configuration,
    files: &dyn ConfigFiles,
) -> Vec<PluginDirSetting> {
    // A single one is not touched here, since it may be on a stalled mount.
    if directories.len() > 1 && directories.iter().any(|dir| files.kind(dir).is_some()) {
        directories.retain(|dir| files.kind(dir).is_some());
    }
    let Some((first, others)) = directories.split_first() else { return Vec::new() };
    let setting = |directory: &PathBuf, configuration| PluginDirSetting {
        role: ConsumerRole::ContainerRuntime,
        directory: directory.clone(),
        configuration: Some(configuration),
    };
    let mut settings = Vec::new();
    for other in others {
        let is_here = |plugin: &mut ConfiguredPlugin| {
            find_plugin(&plugin.name, &directories, files) == Some(other)
        };
        let part = Configuration {
            plugins: whole.plugins.extract_if(.., is_here).collect(),
            unreadable: whole.unreadable.clone(),
            changed: whole.changed.clone(),
            ..Configuration::default()
        };
        settings.push(setting(other, part));
    }
    settings.insert(0, setting(first, whole));
    settings
}

/// As `libcni` does, by stat(2).
pub(super) fn find_plugin<'a>(
    name: &str,
    directories: &'a [PathBuf],
    files: &dyn ConfigFiles,
) -> Option<&'a PathBuf> {
    directories.iter().find(|dir| files.kind(&dir.join(name)) == Some(FileKind::Regular))
}

/// `why` is a sentence.
pub(super) fn no_network(dir: &Path, file: Option<&Path>, why: &str) -> (PathBuf, Defect) {
    let advice = match file {
        Some(file) => format!("Correct {}, or remove it if it is left over.", word(file)),
        None => format!(
            "Read the log of the network's agent on this node, which should put a file in {}. If \
             the cluster has no network yet, install one.",
            word(dir)
        ),
    };
    let detail = format!("No pod that needs a network can start. {why}");
    (file.unwrap_or(dir).to_owned(), Defect::new(Cause::NoNetwork, detail, advice))
}
