//! The text of the unit and of its drop-in.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::host::systemd::InstallRoot;
use crate::model::{Error, RawName, Result};
use crate::plugin::{self, Kind};
use crate::sys::pidfd;

const SHIPPED: &str = include_str!("../../../../systemd/execfs@.service");

/// systemd's own `PATH` for a service, where the unit's cleanup script finds its programs.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The shipped unit, made to run exactly `binary`.
pub fn for_binary(binary: &Path) -> Result<String> {
    let word = word(binary).ok_or_else(|| {
        Error::usage(format!("systemd cannot run a program at {}", RawName::new(binary)))
            .next("move execfs to a path with no quote, backslash or control character")
    })?;
    let lines = SHIPPED.split_inclusive('\n').filter(|line| !line.starts_with("ExecSearchPath="));
    let line = |line: &str| match line.split_once("=execfs ") {
        Some((key, arguments)) if key.starts_with("Exec") => format!("{key}={word} {arguments}"),
        _ => line.to_owned(),
    };
    Ok(lines.map(line).collect())
}

/// Where the shipped unit looks for the binary.
pub fn search_path() -> impl Iterator<Item = &'static Path> {
    values("ExecSearchPath").flat_map(|list| list.split(':')).map(Path::new)
}

pub fn wanted_by() -> impl Iterator<Item = &'static str> {
    values("WantedBy")
}

/// The services of the kind's consumers that the shipped unit does not name.
pub fn other_services(kind: Kind) -> impl Iterator<Item = &'static str> {
    plugin::facts(kind)
        .services
        .iter()
        .copied()
        .filter(|&service| wanted_by().all(|named| named != service))
}

fn values(key: &str) -> impl Iterator<Item = &'static str> {
    let lists = SHIPPED.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix('='));
    lists.flat_map(str::split_whitespace)
}

/// Makes the unit wait for the filesystems that hold `paths`, and start before its consumers.
pub fn drop_in(paths: &[PathBuf], kind: Kind) -> String {
    let words: BTreeSet<_> =
        paths.iter().filter_map(|path| path.ancestors().find_map(word)).collect();
    let head = format!("[Unit]\nRequiresMountsFor={}\n", Vec::from_iter(words).join(" "));
    other_services(kind).fold(head, |text, service| format!("{text}Before={service}\n"))
}

/// The rest of the drop-in. The shipped unit leaves out what only an older kernel needs, and an
/// image may boot any kernel.
pub fn for_kernel(root: &InstallRoot) -> &'static str {
    const CONNECTOR: &str = "
[Service]
# Before Linux 6.15, exit statuses come from the netlink process connector. One thread joins the
# host's network namespace, opens that socket, and ends.
CapabilityBoundingSet=CAP_NET_ADMIN
RestrictAddressFamilies=AF_NETLINK
RestrictNamespaces=net
";
    if root.is_live() && pidfd::reports_exit() { "" } else { CONNECTOR }
}

/// `path` as one word of a unit file, if it can be one.
fn word(path: &Path) -> Option<String> {
    let is_unusable = |c: char| c.is_control() || "\"'\\".contains(c);
    let text = path.to_str().filter(|text| !text.contains(is_unusable))?.replace('%', "%%");
    Some(if text.contains(' ') { format!("\"{text}\"") } else { text })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::platform;

    #[test]
    fn comes_before_every_platforms_consumer_and_is_wanted_by_it() {
        for service in platform::services() {
            assert!(values("Before").any(|unit| unit == service), "{service}");
            assert!(wanted_by().any(|unit| unit == service), "{service}");
        }
    }

    #[test]
    fn a_path_stays_one_word() {
        let unit = for_binary("/opt/100% x/execfs".as_ref()).unwrap();
        assert!(unit.contains("\nExecStart=\"/opt/100%% x/execfs\" mount "), "{unit}");
        assert!(unit.contains("\nExecReload=\"/opt/100%% x/execfs\" reload "), "{unit}");
        assert!(for_binary("/opt/a\nUser=b/execfs".as_ref()).is_err());
        let paths = ["/srv/a\nb/c".into(), "/a b".into()];
        assert_eq!(drop_in(&paths, Kind::default()), "[Unit]\nRequiresMountsFor=\"/a b\" /srv\n");
    }
}
