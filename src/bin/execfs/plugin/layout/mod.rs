//! The contents of a plugin directory, and the plugins that a consumer sees in them.

mod flat;
mod vendor_directories;

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Configuration, Defect, Kind, Layout};
use crate::model::{Mode, RawName};
use crate::sys::{child, file};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub name: RawName,
    pub kind: ListedKind,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ListedKind {
    /// Its contents are listed only if it is at the top.
    Directory(Vec<Listed>),
    /// A directory that cannot be listed, so that nothing is known of its contents.
    ClosedDirectory,
    Symlink,
    /// A regular file with an execute bit.
    Program,
    Other,
}

pub struct ExpectedPlugin {
    /// Relative to the plugin directory.
    pub path: PathBuf,
    pub is_installed: bool,
}

/// The kind that the contents alone show. Flat directories all look alike.
pub fn recognize(listing: &[Listed]) -> Option<Kind> {
    vendor_directories::is_for_drivers(listing).then_some(Kind::FlexVolume)
}

/// The plugins that a consumer may try to run.
pub fn expected_plugins(
    kind: Kind,
    listing: &[Listed],
    configuration: Option<&Configuration>,
) -> Vec<ExpectedPlugin> {
    match kind.protocol().layout {
        Layout::VendorDirectories => vendor_directories::drivers(listing),
        Layout::Flat => flat::plugins(kind, listing, configuration),
    }
}

/// Why the expected `plugin` is not there. `top` is the plugin directory's path on the host.
pub fn missing_plugin(
    kind: Kind,
    top: &Path,
    listing: &[Listed],
    configuration: Option<&Configuration>,
    plugin: &Path,
) -> Defect {
    let effect = match kind {
        Kind::FlexVolume => return vendor_directories::missing_driver(top, listing, plugin),
        Kind::Cni => "No new pod gets that network.",
        Kind::CredentialProvider => "The kubelet exits when it starts.",
    };
    flat::missing_plugin(top, configuration, plugin, effect)
}

/// The files that should not be there, by their paths on the host.
pub fn stray_files(kind: Kind, top: &Path, listing: &[Listed]) -> Vec<(PathBuf, Defect)> {
    match kind.protocol().layout {
        Layout::VendorDirectories => vendor_directories::stray_files(top, listing),
        Layout::Flat => Vec::new(),
    }
}

/// Two levels of `dir`, sorted by name. A file that is removed meanwhile is left out.
pub fn list(dir: impl AsFd) -> io::Result<Vec<Listed>> {
    let mut listing = list_one_level(&dir)?;
    for Listed { name, kind } in &mut listing {
        if let ListedKind::Directory(_) = kind {
            let subdirectory = file::open_path_beneath(&dir, name.as_path());
            let contents = subdirectory.map_err(io::Error::from).and_then(list_one_level);
            *kind = contents.map_or(ListedKind::ClosedDirectory, ListedKind::Directory);
        }
    }
    Ok(listing)
}

fn list_one_level(dir: impl AsFd) -> io::Result<Vec<Listed>> {
    let describe = |entry: fs::DirEntry| {
        child::report_progress();
        let kind = match entry.metadata() {
            Ok(own) if own.is_dir() => ListedKind::Directory(Vec::new()),
            Ok(own) if own.is_symlink() => ListedKind::Symlink,
            Ok(own) if own.is_file() && Mode::new(own.mode()).has_execute_bit() => {
                ListedKind::Program
            }
            Ok(_) => ListedKind::Other,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            // A mount on it has ended, or fails. The prediction of the exec says which.
            Err(_) if entry.file_type().is_ok_and(|own| own.is_dir()) => {
                ListedKind::ClosedDirectory
            }
            Err(_) => ListedKind::Program,
        };
        Some(Listed { name: RawName::new(entry.file_name()), kind })
    };
    let entries = fs::read_dir(file::magic_link(&dir))?.collect::<io::Result<Vec<_>>>()?;
    let mut listing: Vec<_> = entries.into_iter().filter_map(describe).collect();
    listing.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(listing)
}
