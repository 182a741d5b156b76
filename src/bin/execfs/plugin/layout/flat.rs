//! A directory whose plugins are the files at its top, which a consumer runs by name.

use std::collections::BTreeSet;
use std::path::Path;

use super::{ExpectedPlugin, Listed, ListedKind};
use crate::model::{Cause, word};
use crate::plugin::{Configuration, Defect, Kind, is_document};

/// Those that are configured, and each other program, since one plugin may run another.
pub fn plugins(
    kind: Kind,
    listing: &[Listed],
    configuration: Option<&Configuration>,
) -> Vec<ExpectedPlugin> {
    // If a file of the configuration cannot be read, it is not known which of the others matter.
    let is_candidate = |file: &&Listed| match (&file.kind, configuration) {
        (ListedKind::Program, Some(known)) => known.unreadable.is_empty(),
        (ListedKind::Program | ListedKind::Symlink, None) => true,
        _ => false,
    };
    let mut paths: BTreeSet<_> =
        listing.iter().filter(is_candidate).map(|file| file.name.as_path()).collect();
    paths.retain(|path| kind.protocol().is_plugin_path(path) && !is_document(path));
    let configured = configuration.iter().flat_map(|known| &known.plugins);
    paths.extend(configured.map(|plugin| Path::new(&plugin.name)));
    let installed: BTreeSet<_> = listing.iter().map(|file| file.name.as_path()).collect();
    let plugin = |path: &Path| ExpectedPlugin {
        path: path.to_owned(),
        is_installed: installed.contains(path),
    };
    paths.into_iter().map(plugin).collect()
}

/// `effect` is a sentence on what the consumer then does.
pub fn missing_plugin(
    top: &Path,
    configuration: Option<&Configuration>,
    plugin: &Path,
    effect: &str,
) -> Defect {
    let file = configuration.and_then(|known| known.plugin(plugin)?.named_in.as_ref()).map(word);
    let [name, top] = [plugin, top].map(word);
    let (need, other_way) = match file {
        Some(file) => (format!("{file} needs"), format!(" If it is not wanted, change {file}.")),
        None => ("The consumer runs".into(), String::new()),
    };
    Defect::new(
        Cause::MissingPlugin,
        format!("{need} {name}, which is not in {top}. {effect}"),
        format!("Install {name} there, or read the log of whatever should have.{other_way}"),
    )
}
