//! Path globs, matched one component at a time, so that a directory on the way can be recognised.

use std::ffi::OsStr;
use std::fmt;
use std::path::Path;

const WILDCARDS: [char; 3] = ['*', '?', '['];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    #[error("it names no file")]
    Empty,
    #[error("it starts with \"/\", but paths are relative to the mount")]
    Absolute,
    #[error("it contains \"..\"")]
    Parent,
    #[error("\"**\" is not supported: each \"*\" stands for one level")]
    Recursive,
    #[error("it is not a valid glob: {0}")]
    Glob(&'static str),
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Component {
    Literal(String),
    Wildcard(glob::Pattern),
}

impl Component {
    fn matches(&self, name: &OsStr) -> bool {
        match self {
            Self::Literal(literal) => name == literal.as_str(),
            Self::Wildcard(glob) => {
                let name = name.to_string_lossy();
                // No wildcard matches a leading dot. The glob crate would let `*.x` match `.x`.
                (!name.starts_with('.') || glob.as_str().starts_with('.')) && glob.matches(&name)
            }
        }
    }
}

/// A glob relative to the mount, with `*`, `?` and `[…]`. Wildcards skip dot-names.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(Vec<Component>);

impl Pattern {
    pub fn new(glob: &str) -> Result<Self, PatternError> {
        if glob.starts_with('/') {
            return Err(PatternError::Absolute);
        }
        let components =
            glob.split('/').filter(|part| !matches!(*part, "" | ".")).map(|part| match part {
                ".." => Err(PatternError::Parent),
                _ if part.contains("**") => Err(PatternError::Recursive),
                _ if part.contains(WILDCARDS) => glob::Pattern::new(part)
                    .map(Component::Wildcard)
                    .map_err(|error| PatternError::Glob(error.msg)),
                _ => Ok(Component::Literal(part.to_owned())),
            });
        let components = components.collect::<Result<Vec<_>, _>>()?;
        if components.is_empty() { Err(PatternError::Empty) } else { Ok(Self(components)) }
    }

    pub fn matches(&self, path: &Path) -> bool {
        self.left_after(path) == Some(0)
    }

    /// Whether `directory` is on the way to the paths that this matches.
    pub fn passes_through(&self, directory: &Path) -> bool {
        self.left_after(directory).is_some_and(|left| left > 0)
    }

    /// How many components are left, if the first ones match the names in `path`.
    fn left_after(&self, path: &Path) -> Option<usize> {
        let mut components = self.0.iter();
        path.iter()
            .all(|name| components.next().is_some_and(|component| component.matches(name)))
            .then_some(components.len())
    }
}

impl TryFrom<String> for Pattern {
    type Error = PatternError;

    fn try_from(glob: String) -> Result<Self, PatternError> {
        Self::new(&glob)
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.0.iter().map(|component| match component {
            Component::Literal(name) => name.as_str(),
            Component::Wildcard(glob) => glob.as_str(),
        });
        f.write_str(&parts.collect::<Vec<_>>().join("/"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(glob: &str, path: &str) -> bool {
        Pattern::new(glob).unwrap().matches(Path::new(path))
    }

    #[test]
    fn a_wildcard_stands_for_one_level_and_skips_dot_names() {
        assert!(matches("*/*", "nodeagent~uds/uds"));
        assert!(matches("./a/[bc]?/", "a/cd"));
        assert!(matches("a/.*", "a/.uds"));
        assert!(matches("*~d1*[]x]y", "v~d12]y") && matches("[ab]long*", "blong"));
        assert!(matches("é~*", "é~") && !matches("é~*", "é"));
        for (glob, path) in [
            ("*/*", "a"),
            ("*/*", "a/b/c"),
            ("*/*", "a/.uds"),
            ("*/*", ".a/b"),
            ("*.x", ".x"),
            ("?a", ".a"),
        ] {
            assert!(!matches(glob, path), "{glob} matched {path}");
        }
    }

    #[test]
    fn only_a_proper_leading_part_leads_through() {
        let pattern = Pattern::new("a*/b/c").unwrap();
        let leads = |path| pattern.passes_through(Path::new(path));
        assert_eq!(["", "ax", "ax/b", "ax/b/c", "x"].map(leads), [true, true, true, false, false]);
    }

    #[test]
    fn an_exact_pattern_matches_nothing_else() {
        let pattern = Pattern::new(&glob::Pattern::escape("[a]/**?")).unwrap();
        let ends = |path| pattern.matches(Path::new(path));
        assert_eq!(["[a]/**?", "a/**?", "[a]/xyz"].map(ends), [true, false, false]);
    }
}
