//! From the refusals in a log to the smallest grants that would allow them.

mod plan;
mod simulate;

use std::path::Path;

use crate::config;
use crate::model::{Error, Uid};
use crate::policy::{Access, Grant, Pattern};
pub use plan::{Evidence, GrantPlan};
pub use simulate::Simulator;

/// What one refused user needs.
pub struct NeededPaths {
    pub paths: Vec<Pattern>,
    pub access: Access,
    /// What may still be wrong with the grant in force.
    pub caveat: Option<String>,
}

/// Why no grant is proposed. A `String` is a detail and its remedy, which are only printed.
#[derive(Debug, thiserror::Error)]
pub enum Declined {
    #[error("It has been allowed since.")]
    AllowedSince,
    #[error("The file has been removed since.")]
    Removed,
    #[error("The policy in force allows it now.")]
    AllowedNow,
    #[error("A grant cannot cure this. {0}")]
    NotGrantable(String),
    /// The logged failure does not occur in this host's root.
    #[error("{0}")]
    NotReproduced(String),
    #[error("Its name is not UTF-8, so no glob names it alone.")]
    NotUtf8,
    #[error("The grant is for certain pods or units, and this caller's could not be identified.")]
    NoWorkload,
    #[error("This user was refused too many paths to list.")]
    TooManyPaths,
    /// A policy file could not hold the path, or one more grant.
    #[error("{0}.")]
    InvalidPolicy(#[from] Error),
}

/// The glob for `path` and nothing else.
fn exact_glob(path: &Path) -> Result<Pattern, Declined> {
    Ok(config::exact_path(path.to_str().ok_or(Declined::NotUtf8)?)?)
}

/// With a name that none of `others` has.
fn grant_for(uid: Uid, paths: &[Pattern], others: &[Grant]) -> Grant {
    let mut name = format!("suggested-{uid}");
    for number in 2.. {
        if others.iter().all(|grant| grant.name != name) {
            break;
        }
        name = format!("suggested-{uid}-{number}");
    }
    Grant::execute(name, vec![uid], paths.to_vec())
}

fn advice(detail: &Option<String>, remedy: &Option<String>) -> String {
    detail.iter().chain(remedy).map(String::as_str).collect::<Vec<_>>().join(" ")
}
