//! A consumer's files, and the formats that it reads them in.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::yaml;
use crate::model::FileKind;

pub type Read<T> = Result<T, Unreadable>;

/// A file that execfs cannot read or parse. The consumer may still be able to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unreadable {
    pub path: PathBuf,
    /// It quotes nothing from the file.
    pub reason: String,
}

impl Unreadable {
    pub fn new(path: &Path, reason: impl Into<String>) -> Self {
        Self { path: path.to_owned(), reason: reason.into() }
    }
}

pub struct FileFacts {
    /// The device and the inode.
    pub id: (u32, u64),
    pub kind: FileKind,
    pub has_execute_bit: bool,
    pub ctime: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Change {
    pub time: Timestamp,
    pub path: PathBuf,
}

/// A process's files, as far as it may read them.
pub trait ConfigFiles {
    /// `None` if there is no such file.
    fn read(&self, path: &Path) -> Read<Option<Vec<u8>>>;
    /// The paths in a directory, sorted. Empty if there is no such directory.
    fn list(&self, path: &Path) -> Read<Vec<PathBuf>>;
    /// As stat(2) gives it.
    fn stat(&self, path: &Path) -> Option<FileFacts>;

    /// The program that the process runs.
    fn executable(&self) -> Option<&Path> {
        None
    }

    /// A variable of the process's environment.
    fn variable(&self, _name: &str) -> Option<String> {
        None
    }
}

impl dyn ConfigFiles + '_ {
    pub(super) fn kind(&self, path: &Path) -> Option<FileKind> {
        Some(self.stat(path)?.kind)
    }

    /// The paths in a directory that have one of these extensions, but no directories.
    pub(super) fn list_files(&self, dir: &Path, extensions: &[&str]) -> Read<Vec<PathBuf>> {
        let mut paths = self.list(dir)?;
        paths.retain(|path| {
            // Go takes `.conf` for an extension even if it is the whole name.
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.rsplit_once('.').is_some_and(|(_, extension)| extensions.contains(&extension))
                && self.kind(path) != Some(FileKind::Directory)
        });
        Ok(paths)
    }

    pub(super) fn last_change<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a Path>,
    ) -> Option<Change> {
        let change = |path: &Path| Some(Change { time: self.stat(path)?.ctime, path: path.into() });
        paths.into_iter().filter_map(change).max()
    }

    /// Go's YAML takes a byte order mark, and UTF-16 after one.
    pub(super) fn text(&self, path: &Path) -> Read<Option<String>> {
        Ok(self.read(path)?.map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
    }

    /// The text of a file that the consumer cannot start without.
    pub(super) fn required_text(&self, path: &Path) -> Read<String> {
        self.text(path)?.ok_or_else(|| Unreadable::new(path, "it does not exist"))
    }

    pub(super) fn yaml(&self, path: &Path) -> Read<Option<Value>> {
        let parse = |text: String| yaml::parse(&text).map_err(|why| Unreadable::new(path, why));
        self.text(path)?.map(parse).transpose()
    }

    pub(super) fn required_yaml(&self, path: &Path) -> Read<Value> {
        yaml::parse(&self.required_text(path)?).map_err(|why| Unreadable::new(path, why))
    }

    /// Empty if there is no such file.
    pub(super) fn toml(&self, path: &Path) -> Read<Value> {
        let text = self.text(path)?.unwrap_or_default();
        let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            Unreadable::new(path, format!("line {line} is not valid TOML"))
        })?;
        serde_json::to_value(table).map_err(|_| Unreadable::new(path, "it is not valid TOML"))
    }
}

/// The value below these keys, which Go's TOML decoders match in any letter case.
pub fn at<'a>(value: &'a Value, keys: &[&str]) -> Option<&'a Value> {
    keys.iter().try_fold(value, |table, key| {
        let mut entries = table.as_object()?.iter();
        entries.find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value)
    })
}

/// Of a list, or of one string. Empty ones are left out.
pub fn strings(value: Option<&Value>) -> Vec<&str> {
    let items = value.and_then(Value::as_array).into_iter().flatten().chain(value);
    items.filter_map(Value::as_str).filter(|text| !text.is_empty()).collect()
}

/// A string that is not empty.
pub fn string(value: Option<&Value>) -> Option<&str> {
    value?.as_str().filter(|text| !text.is_empty())
}

/// Pairs of a path and its text.
#[cfg(test)]
impl ConfigFiles for &[(&str, &str)] {
    fn read(&self, path: &Path) -> Read<Option<Vec<u8>>> {
        Ok(self.iter().find(|(name, _)| path == Path::new(name)).map(|&(_, text)| text.into()))
    }

    fn list(&self, dir: &Path) -> Read<Vec<PathBuf>> {
        let child =
            |path: &str| Some(dir.join(Path::new(path).strip_prefix(dir).ok()?.iter().next()?));
        let mut paths = Vec::from_iter(self.iter().filter_map(|(path, _)| child(path)));
        paths.sort();
        paths.dedup();
        Ok(paths)
    }

    fn stat(&self, path: &Path) -> Option<FileFacts> {
        let kind = match self.read(path).unwrap() {
            Some(_) => FileKind::Regular,
            None => self.list(path).unwrap().first().map(|_| FileKind::Directory)?,
        };
        Some(FileFacts { id: (0, 0), kind, has_execute_bit: true, ctime: Timestamp::UNIX_EPOCH })
    }

    fn variable(&self, name: &str) -> Option<String> {
        String::from_utf8(self.read(format!("${name}").as_ref()).unwrap()?).ok()
    }
}
