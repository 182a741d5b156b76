//! The kind and the name of a mount, where the operator gives none.

use std::path::Path;

use crate::config::{self, Flags};
use crate::daemon::registry;
use crate::host::consumer::kind;
use crate::host::mount_status::HostMounts;
use crate::host::systemd::InstallRoot;
use crate::host::timeout;
use crate::model::{Result, word};
use crate::plugin::Kind;

/// Returns a warning if the kind is only a guess.
pub fn fill(root: &InstallRoot, flags: &mut Flags) -> Result<Option<String>> {
    if let Some(file) = &flags.config {
        flags.name = flags.name.take().or_else(|| root.name_of(file));
        return Ok(None);
    }
    let Some(named) = flags.source.clone() else { return Ok(None) };
    let dir = if root.is_live() { timeout::resolve(&named) } else { named.clone() };
    let earlier = root.configured().into_iter().find_map(|name| {
        let settings = config::parse_only(&root.config(&name)).ok()?.settings;
        (settings.is_for(&named) || settings.is_for(&dir)).then_some((name, settings.kind))
    });
    flags.kind = match flags.kind.or(earlier.as_ref().and_then(|it| it.1)) {
        None if root.is_live() => kind::of_directory(&dir, None, &HostMounts::gather(None)?),
        None => kind::by_path(&dir).or(Some(Kind::default())),
        kind => kind,
    };
    // For the default kind, a second directory without --name has always been an error.
    if let Some(kind) = flags.kind.filter(|&kind| kind != Kind::default() && flags.name.is_none()) {
        flags.name = earlier.map(|(name, _)| name).or_else(|| free_name(root, kind));
    }
    Ok(flags.kind.is_none().then(|| unknown_kind(&dir)))
}

fn free_name(root: &InstallRoot, kind: Kind) -> Option<String> {
    let mut taken = root.configured();
    taken.extend(registry::all().into_iter().filter(|_| root.is_live()).map(|it| it.name));
    let first = kind.protocol().mount_name;
    let numbered = (2..=u32::MAX).map(|number| format!("{first}{number}"));
    std::iter::once(first.to_owned()).chain(numbered).find(|name| !taken.contains(name))
}

fn unknown_kind(dir: &Path) -> String {
    format!(
        "no consumer is known to read {}, so its kind is taken to be {}. If it is another, run \
         this again with --kind",
        word(dir),
        Kind::default()
    )
}
