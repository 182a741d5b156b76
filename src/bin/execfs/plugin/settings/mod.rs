//! A consumer's plugin directories, and the plugins that it needs there.
//!
//! A runtime's own answer through CRI comes first. Flags and files are the fallback, and are read as
//! leniently as the consumer reads them. A file that still cannot be read is an [`Unreadable`], and
//! never "no setting". Nothing else of those files is kept, since their other values may be secret.

mod containerd;
mod credential_provider;
mod crio;
mod files;
mod flexvolume;
mod go_flags;
mod kubelet;
mod network;
mod rancher;
pub mod runtime;
mod yaml;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Defect, Kind};
pub use files::{Change, ConfigFiles, FileFacts, Read, Unreadable};
use go_flags::{GoFlags, find_program};
use runtime::{CriAnswer, Runtime, Socket};

/// Whether a process with this `comm`, which the kernel cuts to 15 bytes, may be a consumer.
pub fn may_be_consumer(kind: Kind, comm: &[u8]) -> bool {
    let starts = |names: &[&str]| names.iter().any(|name| comm.starts_with(name.as_bytes()));
    let has_kubelet = starts(&["kubelet", "kubelite", "k3s", "rke2"]);
    match kind {
        Kind::FlexVolume => has_kubelet || starts(&["kube-controller", "hyperkube", "k0s"]),
        Kind::Cni => matches!(comm.trim_ascii_end(), b"containerd" | b"crio"),
        Kind::CredentialProvider => has_kubelet,
    }
}

/// The program's name and its settings. `None` if it is no consumer of this kind.
pub fn read(
    kind: Kind,
    arguments: &[String],
    files: &dyn ConfigFiles,
    answer: &CriAnswer,
) -> Option<(String, Read<Settings>)> {
    find_program(arguments, |program, flags| {
        let settings = match (kind, program) {
            (Kind::FlexVolume, _) => flexvolume::settings(program, &flags, files).transpose()?,
            (Kind::Cni, "containerd") => containerd::settings(&flags, files, answer),
            (Kind::Cni, "crio") => crio::settings(&flags, files, answer),
            (Kind::Cni, _) => return None,
            (Kind::CredentialProvider, _) => {
                credential_provider::settings(program, &flags, files).transpose()?
            }
        };
        Some((program.to_owned(), settings))
    })
}

/// The directory in the arguments of a program whose name is not known.
pub fn directory_flag(kind: Kind, arguments: &[String]) -> Option<PathBuf> {
    let names: &[_] = match kind {
        Kind::FlexVolume => &[flexvolume::KUBELET_FLAG, flexvolume::MANAGER_FLAG],
        Kind::Cni => &[],
        Kind::CredentialProvider => &[credential_provider::DIRECTORY_FLAG],
    };
    GoFlags(arguments.to_vec()).last(names).map(PathBuf::from)
}

/// What one process runs with, for one kind of plugin. Paths are in the process's own root.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    /// One for each role and directory. A kubelet that has no providers has none of that kind.
    pub directories: Vec<PluginDirSetting>,
    /// The process only starts the real consumer, and stands for it while that is not running.
    pub is_supervisor: bool,
    /// Of a kubelet: the socket of its container runtime, if that is known.
    pub runtime_endpoint: Option<Socket>,
    /// Of a kubelet: the last change to its configuration.
    pub changed: Option<Change>,
    /// Of a container runtime.
    pub runtime: Option<Runtime>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PluginDirSetting {
    pub role: ConsumerRole,
    pub directory: PathBuf,
    /// `None` if the consumer runs whatever is in the directory.
    pub configuration: Option<Configuration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConsumerRole {
    Kubelet,
    ControllerManager,
    ContainerRuntime,
    /// Any other process that the operator named.
    Other,
}

/// The plugins that a consumer's configuration names in one directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Configuration {
    pub plugins: Vec<ConfiguredPlugin>,
    /// What the consumer rejects, by its own path for the file.
    pub defects: Vec<(PathBuf, Defect)>,
    /// What the consumer takes or passes over, and is probably not meant.
    pub warnings: Vec<(PathBuf, Defect)>,
    /// These files may name more plugins.
    pub unreadable: Vec<Unreadable>,
    /// The last change to any of the files.
    pub changed: Option<Change>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConfiguredPlugin {
    /// Of a file in the plugin directory.
    pub name: String,
    /// `None` for one that the consumer runs whatever its files say.
    pub named_in: Option<PathBuf>,
    /// Of the protocol: a network's `cniVersion`, or a provider's `apiVersion`.
    pub version: Option<String>,
}

impl Configuration {
    pub fn is_empty(&self) -> bool {
        self.plugins.is_empty() && self.defects.is_empty() && self.unreadable.is_empty()
    }

    pub fn plugin(&self, path: &Path) -> Option<&ConfiguredPlugin> {
        self.plugins.iter().find(|plugin| path == Path::new(&plugin.name))
    }
}
