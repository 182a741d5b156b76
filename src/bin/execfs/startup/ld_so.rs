//! Which loader a file is, where it looks for libraries, and glibc's `ld.so.cache`.

use memchr::memmem;

use super::dynamic::number;
use crate::model::RawName;

const MAX_DEFAULT_DIRECTORIES: usize = 16;

/// Each distribution compiles its own paths into the loader, so they are read from there.
#[derive(Debug, PartialEq, Eq)]
pub enum LoaderKind {
    Glibc {
        cache: RawName,
        default_directories: Vec<RawName>,
        /// Since glibc 2.33.
        checks_cpu_level: bool,
    },
    Musl {
        /// Such as `etc/ld-musl-x86_64.path`, relative to the parent of the loader's directory.
        path_file: RawName,
    },
}

impl LoaderKind {
    /// `None` for any other loader, whose rules are not known.
    pub fn identify(loader: &[u8]) -> Option<Self> {
        let paths = |ending| paths_ending_in(loader, ending);
        if let Some(file) = paths(".path\0").find(|path| path.starts_with(b"/etc/ld-musl-")) {
            return Some(Self::Musl { path_file: RawName::from_bytes(&file[1..]) });
        }
        let cache = RawName::from_bytes(paths("/ld.so.cache\0").next()?);
        let directories = paths("/\0").filter(|path| memmem::find(path, b"/lib").is_some());
        let default_directories: Vec<_> =
            directories.take(MAX_DEFAULT_DIRECTORIES).map(RawName::from_bytes).collect();
        let checks_cpu_level = memmem::find(loader, b"CPU ISA level is lower").is_some();
        let is_known = !default_directories.is_empty();
        is_known.then_some(Self::Glibc { cache, default_directories, checks_cpu_level })
    }
}

/// The absolute paths in `bytes` that end in `ending`, whose last byte is NUL.
fn paths_ending_in<'a>(bytes: &'a [u8], ending: &'static str) -> impl Iterator<Item = &'a [u8]> {
    memmem::find_iter(bytes, ending).filter_map(move |found| {
        let text = &bytes[..found + ending.len() - 1];
        let length = text.iter().rev().take(256).take_while(|byte| byte.is_ascii_graphic()).count();
        let word = &text[text.len() - length..];
        Some(&word[memchr::memchr(b'/', word)?..])
    })
}

/// The paths that `cache` lists for the library `name`, for any architecture.
pub fn cached_paths<'a>(cache: &'a [u8], name: &'a RawName) -> impl Iterator<Item = RawName> {
    const HEADER: usize = 48;
    const ENTRY: usize = 24;
    // Before glibc 2.32, a table in an older format comes first.
    let cache = memmem::find(cache, b"glibc-ld.so.cache1.1").map_or(&[][..], |at| &cache[at..]);
    let count = cache.get(20..24).map_or(0, number) as usize;
    let string = |offset: &[u8]| {
        let text = cache.get(number(offset) as usize..)?;
        Some(&text[..text.iter().take(4096).position(|&byte| byte == 0)?])
    };
    let entries = cache.get(HEADER..).unwrap_or_default().chunks_exact(ENTRY).take(count);
    let entries = entries.filter(move |entry| string(&entry[4..8]) == Some(name.as_bytes()));
    entries.filter_map(move |entry| string(&entry[8..12]).map(RawName::from_bytes))
}
