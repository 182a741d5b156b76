//! A kubelet's settings, from its flags, its configuration file and that file's drop-ins.

use std::path::Path;

use super::go_flags::GoFlags;
use super::runtime::Socket;
use super::{Change, ConfigFiles, Read};
use crate::model::FileKind;

/// Of a `--config-dir`, where a symlink could make a loop.
const MAX_DEPTH: usize = 8;

/// A setting that has both a flag and a key in the configuration.
pub struct Setting {
    pub flag: &'static str,
    pub key: &'static str,
    /// The kubelet resolves a relative value against its configuration file, but not a drop-in.
    pub is_path: bool,
}

impl Setting {
    /// The flag overrides the drop-ins, the last of which overrides the configuration file.
    pub fn read(&self, flags: &GoFlags, files: &dyn ConfigFiles) -> Read<Option<String>> {
        if let Some(value) = flags.last(&[self.flag]) {
            return Ok(Some(value.to_owned()));
        }
        let path = |flag| flags.last(&[flag]).filter(|path| !path.is_empty()).map(Path::new);
        if let Some(dir) = path("config-dir")
            && let Some(value) = self.in_drop_ins(files, dir, MAX_DEPTH)?
        {
            return Ok(Some(value));
        }
        let Some(file) = path("config") else { return Ok(None) };
        let value = self.in_file(files, file)?.filter(|value| !value.is_empty());
        Ok(match file.parent().filter(|_| self.is_path) {
            Some(dir) => value.map(|value| dir.join(value).to_string_lossy().into_owned()),
            None => value,
        })
    }

    /// Of the files that may have this setting.
    pub fn last_change(&self, flags: &GoFlags, files: &dyn ConfigFiles) -> Option<Change> {
        let path = |flag| {
            flags.last(&[flag]).filter(|_| flags.last(&[self.flag]).is_none()).map(Path::new)
        };
        let drop_ins = path("config-dir").and_then(|dir| files.list(dir).ok()).unwrap_or_default();
        files.last_change(drop_ins.iter().map(|file| file.as_path()).chain(path("config")))
    }

    fn in_file(&self, files: &dyn ConfigFiles, path: &Path) -> Read<Option<String>> {
        Ok(files.required_yaml(path)?[self.key].as_str().map(String::from))
    }

    /// The kubelet walks the whole tree in the order of the names, and the last setting wins.
    fn in_drop_ins(
        &self,
        files: &dyn ConfigFiles,
        dir: &Path,
        depth: usize,
    ) -> Read<Option<String>> {
        for path in files.list(dir)?.iter().rev() {
            let value = match files.kind(path) {
                Some(FileKind::Directory) if depth > 0 => {
                    self.in_drop_ins(files, path, depth - 1)?
                }
                _ if path.extension() == Some("conf".as_ref()) => self.in_file(files, path)?,
                _ => None,
            };
            if value.is_some() {
                return Ok(value);
            }
        }
        Ok(None)
    }
}

/// The socket of the container runtime, or else `default`. `None` if that cannot be told.
pub fn runtime_endpoint(flags: &GoFlags, files: &dyn ConfigFiles, default: &str) -> Option<Socket> {
    // Before 1.24, a kubelet could use Docker with no socket between them.
    if flags
        .last(&["container-runtime"])
        .map_or(flags.has("network-plugin"), |name| name == "docker")
    {
        return None;
    }
    let endpoint = Setting {
        flag: "container-runtime-endpoint",
        key: "containerRuntimeEndpoint",
        is_path: false,
    };
    let endpoint = endpoint.read(flags, files).ok()?;
    let endpoint = endpoint.as_deref().unwrap_or(default);
    Some(Socket::new(endpoint.strip_prefix("unix://").unwrap_or(endpoint), files))
}

/// The flags of one component of MicroK8s's `kubelite`, which are in the file that `flag` names.
pub fn kubelite_flags(own: &GoFlags, flag: &str, files: &dyn ConfigFiles) -> Read<GoFlags> {
    let Some(path) = own.last(&[flag]).map(Path::new) else { return Ok(GoFlags(Vec::new())) };
    let text = files.required_text(path)?;
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let mut text = Vec::from_iter(lines).join(" ");
    for name in ["SNAP", "SNAP_DATA", "SNAP_COMMON"] {
        if let Some(value) = files.variable(name) {
            text = text.replace(&format!("${{{name}}}"), &value);
        }
    }
    Ok(GoFlags::split(&text))
}
