//! The pods and systemd units to which a grant is narrowed.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::{RawName, Workload};

/// With no pattern at all, a grant applies in every pod and unit, and outside them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Workloads {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<NamePattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<NamePattern>,
}

impl Workloads {
    pub fn is_narrowed(&self) -> bool {
        !self.pods.is_empty() || !self.units.is_empty()
    }

    pub fn include(&self, workload: &Workload) -> bool {
        !self.is_narrowed()
            || self.pods.iter().any(|pattern| pattern.matches(workload.pod.as_ref()))
            || self.units.iter().any(|pattern| pattern.matches(workload.unit.as_ref()))
    }
}

/// `the pod kube-system/a-* or the unit b.service`.
impl fmt::Display for Workloads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pods = self.pods.iter().map(|pod| format!("pod {pod}"));
        let units = self.units.iter().map(|unit| format!("unit {unit}"));
        f.write_str(&pods.chain(units).collect::<Vec<_>>().join(" or "))
    }
}

/// A glob for the name of a pod or a unit. No wildcard matches the `/` after a namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NamePattern(glob::Pattern);

impl NamePattern {
    pub fn matches(&self, name: Option<&RawName>) -> bool {
        let options =
            glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        name.is_some_and(|name| self.0.matches_path_with(name.as_path(), options))
    }
}

impl TryFrom<String> for NamePattern {
    type Error = glob::PatternError;

    fn try_from(glob: String) -> Result<Self, Self::Error> {
        glob::Pattern::new(&glob).map(Self)
    }
}

impl From<NamePattern> for String {
    fn from(pattern: NamePattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
