//! A consumer's plugin directory, and the plugins that it needs, from its flags and its files.
//! Nothing else of those files is kept, since their other values may be secret.

mod credential_provider;
mod flexvolume;
mod go_flags;
mod network;
mod rancher;
mod runtimes;
mod yaml;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Defect, Kind};
use crate::model::FileKind;
use go_flags::{GoFlags, find_program};

/// Whether a process with this `comm`, which the kernel cuts to 15 bytes, may be a consumer.
pub fn may_be_consumer(kind: Kind, comm: &[u8]) -> bool {
    let starts = |names: &[&str]| names.iter().any(|name| comm.starts_with(name.as_bytes()));
    match kind {
        Kind::FlexVolume => {
            starts(&["kubelet", "kube-controller", "hyperkube", "k3s", "rke2", "k0s"])
        }
        Kind::Cni => matches!(comm.trim_ascii_end(), b"containerd" | b"crio"),
        Kind::CredentialProvider => starts(&["kubelet", "k3s", "rke2"]),
    }
}

/// One for each role and directory that the process has. Empty if it is no consumer.
pub fn read(kind: Kind, arguments: &[String], files: &dyn ConfigFiles) -> Vec<PluginDirSetting> {
    let of_program = |program: &str, flags| match kind {
        Kind::FlexVolume => flexvolume::settings(program, flags, files),
        Kind::Cni => runtimes::settings(program, &flags, files),
        Kind::CredentialProvider => {
            Some(vec![credential_provider::setting(program, flags, files)?])
        }
    };
    find_program(arguments, of_program).unwrap_or_default()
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConsumerRole {
    Kubelet,
    ControllerManager,
    ContainerRuntime,
    /// Any other process that the operator named.
    Other,
}

/// The plugin directory that a process's arguments and configuration name.
#[derive(Debug, Serialize, Deserialize)]
pub struct PluginDirSetting {
    pub program: String,
    pub role: ConsumerRole,
    /// In the process's own root.
    pub directory: PathBuf,
    /// The process only starts the real consumer, and stands for it while that is not running.
    pub is_supervisor: bool,
    /// `None` if it runs whatever is in the directory, or if that is not known.
    pub configuration: Option<Configuration>,
}

/// A process's files, as far as it may read them.
pub trait ConfigFiles {
    fn read(&self, path: &Path) -> Option<String>;
    /// The paths in a directory, sorted.
    fn list(&self, path: &Path) -> Vec<PathBuf>;
    /// As stat(2) gives it.
    fn kind(&self, path: &Path) -> Option<FileKind>;

    /// The program that the process runs.
    fn executable(&self) -> Option<&Path> {
        None
    }

    /// The paths in a directory that have one of these extensions, but no directories.
    fn list_files(&self, dir: &Path, extensions: &[&str]) -> Vec<PathBuf> {
        let mut paths = self.list(dir);
        paths.retain(|path| {
            path.extension().is_some_and(|own| extensions.iter().any(|&it| own == it))
                && self.kind(path) != Some(FileKind::Directory)
        });
        paths
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Configuration {
    pub plugins: Vec<ConfiguredPlugin>,
    /// What the consumer rejects, by its own path for the file.
    pub defects: Vec<(PathBuf, Defect)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConfiguredPlugin {
    /// Of a file in the plugin directory.
    pub name: String,
    /// `None` for one that the consumer runs whatever its files say.
    pub named_in: Option<PathBuf>,
    /// Of the protocol, if the plugin can be asked for those that it supports.
    pub version: Option<String>,
}

impl Configuration {
    pub fn is_empty(&self) -> bool {
        self.plugins.is_empty() && self.defects.is_empty()
    }

    pub fn plugin(&self, path: &Path) -> Option<&ConfiguredPlugin> {
        self.plugins.iter().find(|it| path == Path::new(&it.name))
    }
}
