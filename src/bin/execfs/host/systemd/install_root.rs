//! Where the files of an install go: on this host, or in an image.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::{mount_name_of, unit_of};
use crate::config::Config;
use crate::daemon::{registry, require_root};
use crate::model::{Error, RawName, Result};

const CONFIG_DIR: &str = "/etc/execfs";
const UNIT_DIR: &str = "/etc/systemd/system";
pub const UNIT: &str = "/etc/systemd/system/execfs@.service";
/// Where the unit of an uninstalled daemon stays until the next boot.
pub const TRANSIENT_UNIT: &str = "/run/systemd/system/execfs@.service";
pub const PACKAGED_UNITS: [&str; 2] =
    ["/usr/lib/systemd/system/execfs@.service", "/lib/systemd/system/execfs@.service"];

pub struct InstallRoot {
    /// An image, in which nothing runs.
    image: Option<PathBuf>,
    pub dry_run: bool,
}

impl InstallRoot {
    /// This host, only to be looked at.
    pub const HOST: Self = Self { image: None, dry_run: true };

    pub fn new(image: Option<&Path>, dry_run: bool) -> Result<Self> {
        let resolve = |root: &Path| {
            fs::canonicalize(root).ok().filter(|root| root.is_dir()).ok_or_else(|| {
                Error::usage(format!("{} is not a directory", RawName::new(root)))
                    .next("give --root the top directory of the image")
            })
        };
        Ok(Self { image: image.map(resolve).transpose()?, dry_run })
    }

    /// A change to this host takes root and systemd.
    pub fn require_changeable(&self) -> Result<()> {
        if !self.is_live() || self.dry_run {
            return Ok(());
        }
        require_root("install or remove a service")?;
        self.has_systemd().then_some(()).ok_or_else(|| {
            Error::failed("systemd is not running on this host")
                .next("have your own supervisor run `execfs mount`, or use --root for an image")
        })
    }

    pub fn is_live(&self) -> bool {
        self.image.is_none()
    }

    pub fn has_systemd(&self) -> bool {
        self.is_live() && Path::new("/run/systemd/system").is_dir()
    }

    /// Where we find what the installed system calls `path`.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let root = self.image.as_deref().unwrap_or("/".as_ref());
        root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// What the image calls our `path`, if that is in it.
    pub fn in_image(&self, path: &Path) -> Option<PathBuf> {
        Some(Path::new("/").join(path.strip_prefix(self.image.as_ref()?).ok()?))
    }

    /// The source and the mount point. On this host, they have no symlink in them.
    pub fn directories(&self, config: &Config) -> [PathBuf; 2] {
        let resolve =
            |dir: &PathBuf| if self.is_live() { registry::resolve(dir) } else { dir.clone() };
        [&config.source, &config.mountpoint].map(resolve)
    }

    pub fn config(&self, name: &str) -> PathBuf {
        self.path(CONFIG_DIR).join(format!("{name}.toml"))
    }

    pub fn drop_in(&self, name: &str) -> PathBuf {
        self.path(UNIT_DIR).join(format!("{}.d/10-mounts.conf", unit_of(name)))
    }

    /// The link by which `wanted_by_unit` starts the instance, as `systemctl enable` makes it.
    pub fn link(&self, wanted_by_unit: &str, name: &str) -> PathBuf {
        self.path(UNIT_DIR).join(format!("{wanted_by_unit}.wants")).join(unit_of(name))
    }

    /// Every such link, with the name of its instance.
    pub fn links(&self) -> Vec<(String, PathBuf)> {
        let wants = entries(&self.path(UNIT_DIR))
            .filter(|dir| dir.extension().is_some_and(|extension| extension == "wants"));
        let named =
            |link: PathBuf| Some((mount_name_of(link.file_name()?.to_str()?)?.into(), link));
        wants.flat_map(|dir| entries(&dir)).filter_map(named).collect()
    }

    pub fn enabled(&self) -> BTreeSet<String> {
        self.links().into_iter().map(|(name, _)| name).collect()
    }

    /// The names that have a configuration file, installed or not.
    pub fn configured(&self) -> BTreeSet<String> {
        entries(&self.path(CONFIG_DIR)).filter_map(|file| self.name_of(&file)).collect()
    }

    /// The instance that reads `file`.
    pub fn name_of(&self, file: &Path) -> Option<String> {
        let name = file.file_stem()?.to_str()?;
        (self.config(name) == file).then(|| name.into())
    }
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.collect::<BTreeSet<_>>().into_iter()
}
