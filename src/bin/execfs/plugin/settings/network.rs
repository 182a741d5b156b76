//! One file of `/etc/cni/net.d`, and the plugins that it needs.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{ConfigFiles, ConfiguredPlugin};
use crate::model::{Cause, RawName};
use crate::plugin::Defect;

/// Of the specification, oldest first.
const VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

pub struct Network {
    pub name: String,
    /// Those that the runtime runs itself.
    pub chain: Vec<String>,
    /// The same, and those that they run in turn.
    pub plugins: Vec<ConfiguredPlugin>,
}

/// Each network in `dir`, in the order in which a runtime tries them.
pub fn all(dir: &Path, files: &dyn ConfigFiles) -> Vec<Result<Network, (PathBuf, Defect)>> {
    let rejected = |path: PathBuf, why| {
        let detail = format!("{} {why}, so no new pod gets that network.", RawName::new(&path));
        let advice = "Correct the file, or read the log of whatever writes it.";
        (path, Defect::new(Cause::BadConfiguration, detail, advice))
    };
    let paths = files.list_files(dir, &["conf", "conflist", "json"]).into_iter();
    paths.map(|path| read(&path, files).map_err(|why| rejected(path, why))).collect()
}

fn read(path: &Path, files: &dyn ConfigFiles) -> Result<Network, &'static str> {
    let json = |path: &Path| {
        let text = files.read(path).ok_or("cannot be read")?;
        serde_json::from_str::<Value>(&text).map_err(|_| "is not valid JSON")
    };
    let network = json(path)?;
    let name = network["name"].as_str().unwrap_or_default();
    let is_list = path.extension() == Some("conflist".as_ref());
    let entries = match network["plugins"].as_array() {
        _ if !is_list => vec![network.clone()],
        _ if name.is_empty() => return Err("has no \"name\""),
        Some(entries) => entries.clone(),
        // Since CNI 1.1 they may be in a directory that has the network's name.
        None => {
            let paths = files.list_files(&path.with_file_name(name), &["conf"]);
            paths.iter().map(|path| json(path)).collect::<Result<_, _>>()?
        }
    };
    let chain = entries.iter().map(|entry| type_of(entry).map(String::from));
    let chain: Vec<_> =
        chain.collect::<Option<_>>().ok_or("has a plugin with no valid \"type\"")?;
    if chain.is_empty() {
        return Err("has no \"plugins\"");
    }
    let plugin = |name: &str| ConfiguredPlugin {
        name: name.to_owned(),
        named_in: Some(path.to_owned()),
        version: Some(version(&network, is_list).to_owned()),
    };
    let plugins = entries.iter().flat_map(programs).map(plugin).collect();
    Ok(Network { name: name.to_owned(), chain, plugins })
}

fn type_of(entry: &Value) -> Option<&str> {
    entry["type"].as_str().filter(|name| !name.is_empty() && !name.contains('/'))
}

/// The entry's plugin, and those that it is known to run.
fn programs(entry: &Value) -> Vec<&str> {
    let mut names = Vec::from_iter(type_of(entry));
    // Azure's plugin has this one built in.
    let ipam = type_of(&entry["ipam"]).filter(|&name| name != "azure-cns");
    if names == ["flannel"] {
        names.push(type_of(&entry["delegate"]).unwrap_or("bridge"));
        names.push(ipam.unwrap_or("host-local"));
    } else {
        names.extend(ipam);
    }
    names
}

/// The latest that `cniVersion` and `cniVersions` offer. `libcni` reads the latter only in a list.
fn version(network: &Value, is_list: bool) -> &str {
    let own = network["cniVersion"].as_str().filter(|it| !it.is_empty());
    let Some(others) = network["cniVersions"].as_array().filter(|_| is_list) else {
        return own.unwrap_or("0.1.0");
    };
    let is_offered =
        |version: &&str| own == Some(*version) || others.iter().any(|it| it == version);
    VERSIONS.into_iter().rfind(is_offered).or(own).unwrap_or("0.1.0")
}
