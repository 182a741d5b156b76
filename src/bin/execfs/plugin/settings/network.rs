//! The networks in `/etc/cni/net.d`, as `libcni` reads them, and the plugins that each needs.

use std::path::{Path, PathBuf};

use super::runtime::find_plugin;
use super::{ConfigFiles, Configuration, ConfiguredPlugin, Read};
use crate::model::{Cause, word};
use crate::plugin::Defect;
use crate::plugin::go_json::Json;

/// Of the specification, oldest first.
const VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
/// Of delegates inside delegates.
const MAX_DEPTH: usize = 4;

pub struct Network {
    pub file: PathBuf,
    pub name: String,
    version: String,
    /// The plugins that the runtime runs itself.
    pub chain: Vec<String>,
    /// The same, and those that they are known to run in turn.
    programs: Vec<String>,
}

/// The files in `dir`, in the order in which a runtime tries them.
pub fn files_in(dir: &Path, files: &dyn ConfigFiles) -> Read<Vec<PathBuf>> {
    files.list_files(dir, &["conf", "conflist", "json"])
}

/// The inner error says why a runtime rejects the file.
pub fn read(path: &Path, files: &dyn ConfigFiles) -> Read<Result<Network, Defect>> {
    // Go's JSON takes bytes that are not UTF-8, and no byte order mark.
    let text = |path: &Path| -> Read<_> {
        Ok(String::from_utf8_lossy(&files.read(path)?.unwrap_or_default()).into_owned())
    };
    let rejected = |why: &str| {
        let detail = format!("{} {why}, so no new pod gets that network.", word(path));
        let advice = "Correct the file, or read the log of whatever writes it.";
        Defect::new(Cause::BadConfiguration, detail, advice)
    };
    let own = text(path)?;
    let Some(network) = Json::parse(&own).filter(|json| json.is_object()) else {
        let has_mark = own.starts_with('\u{feff}');
        let why = if has_mark { "begins with a byte order mark" } else { "is not a JSON object" };
        return Ok(Err(rejected(why)));
    };
    // A list is read into a map, whose keys are exact, and a plugin into a struct.
    let is_list = path.extension() == Some("conflist".as_ref());
    let key = |name| if is_list { network.exact(name) } else { network.field(name) };
    let name = key("name").and_then(Json::string).unwrap_or_default();
    if key("cniVersion").is_some_and(|version| !version.is_string()) {
        return Ok(Err(rejected("has a \"cniVersion\" that is not a string")));
    }
    let mut entries = match is_list {
        true => Vec::from_iter(network.exact("plugins").into_iter().flat_map(Json::items)),
        false => vec![network],
    };
    // libcni 1.3 adds the plugins in a directory that has the network's name. Older ones do not,
    // so those count here only if there is no other. A running containerd says which it has.
    let mut beside = Vec::new();
    if entries.is_empty() && is_valid_name(&name) {
        for path in files.list_files(&path.with_file_name(&name), &["conf"])? {
            beside.push(text(&path)?);
        }
    }
    entries.extend(beside.iter().filter_map(|text| Json::parse(text)));
    let version = version(key("cniVersion"), key("cniVersions").filter(|_| is_list));
    Ok(Network::new(path, name, version, &entries).map_err(rejected))
}

impl Network {
    pub fn new(
        file: &Path,
        name: String,
        version: String,
        entries: &[Json],
    ) -> Result<Self, &'static str> {
        let chain: Option<Vec<_>> = entries.iter().map(|&entry| type_of(entry)).collect();
        let chain = chain.ok_or("has a plugin with no valid \"type\"")?;
        if chain.is_empty() {
            return Err("has no \"plugins\"");
        }
        let programs = entries.iter().flat_map(|&entry| programs(entry, MAX_DEPTH)).collect();
        Ok(Self { file: file.to_owned(), name, version, chain, programs })
    }

    /// Adds what a runtime that uses this network needs.
    pub fn add_to(&self, configuration: &mut Configuration) {
        configuration.plugins.extend(self.programs.iter().map(|name| self.plugin(name)));
        // A runtime loads such a network, and refuses it only for each pod.
        if !is_valid_name(&self.name) {
            let detail = format!("{} has no valid \"name\", so every ADD fails.", word(&self.file));
            let advice =
                "Give it a name of letters, digits, `_`, `.` and `-`, in whatever writes it too.";
            let defect = Defect::new(Cause::BadConfiguration, detail, advice);
            configuration.defects.push((self.file.clone(), defect));
        }
    }

    pub fn plugin(&self, name: &str) -> ConfiguredPlugin {
        ConfiguredPlugin {
            name: name.to_owned(),
            named_in: Some(self.file.clone()),
            version: Some(self.version.clone()),
        }
    }

    /// Whether the plugins that the runtime runs itself are all there.
    pub fn is_installed(&self, directories: &[PathBuf], files: &dyn ConfigFiles) -> bool {
        self.chain.iter().all(|name| find_plugin(name, directories, files).is_some())
    }

    /// A warning for each network in the `later` files that would work if this one were not first.
    pub fn hidden(
        &self,
        later: &[PathBuf],
        directories: &[PathBuf],
        files: &dyn ConfigFiles,
    ) -> Vec<(PathBuf, Defect)> {
        // Multus sorts first on purpose, and runs the next network itself.
        if self.chain.iter().any(|name| name.starts_with("multus")) {
            return Vec::new();
        }
        let hidden = |path: &PathBuf| {
            let other = read(path, files).ok()?.ok()?;
            // Packages install these as a last resort.
            let is_stock =
                other.chain == ["loopback"] || ["podman", "crio"].contains(&&*other.name);
            // A chained plugin's installer may write a copy of the network with itself added.
            let is_extended =
                self.chain.len() > other.chain.len() && self.chain.starts_with(&other.chain);
            (!is_stock && !is_extended && other.is_installed(directories, files)).then_some(())?;
            let [used, unused] = [&self.file, path].map(word);
            let detail =
                format!("Pods get the network in {used}, since that name sorts before {unused}.");
            let advice = format!(
                "Remove the file that is left over. If that is {used}, pods that already run keep \
                 its network until they are made again."
            );
            Some((path.clone(), Defect::new(Cause::HiddenNetwork, detail, advice)))
        };
        later.iter().filter_map(hidden).collect()
    }
}

fn is_valid_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn type_of(entry: Json) -> Option<String> {
    entry.field("type")?.string().filter(|name| !name.is_empty() && !name.contains('/'))
}

/// The entry's plugin, and those that it is known to run from the plugin directory.
fn programs(entry: Json, depth: usize) -> Vec<String> {
    let Some(own) = type_of(entry) else { return Vec::new() };
    let below = |key| entry.field(key).and_then(type_of);
    let mut names = vec![own.clone()];
    match own.as_str() {
        // Its agent runs the IPAM plugin, inside its own pod.
        "antrea" => {}
        "flannel" => {
            names.push(below("delegate").unwrap_or("bridge".into()));
            names.push(below("ipam").unwrap_or("host-local".into()));
        }
        // Each delegate is a plugin, or a list of them.
        "multus" if depth > 0 => {
            for delegate in entry.field("delegates").into_iter().flat_map(Json::items) {
                let listed = delegate.field("plugins").into_iter().flat_map(Json::items);
                names.extend(listed.chain([delegate]).flat_map(|entry| programs(entry, depth - 1)));
            }
        }
        // Azure's plugin has this one built in.
        _ => names.extend(below("ipam").filter(|name| name != "azure-cns")),
    }
    names
}

/// The latest that `cniVersion` and `cniVersions` offer.
fn version(own: Option<Json>, others: Option<Json>) -> String {
    let own = own.and_then(Json::string).filter(|version| !version.is_empty());
    let offered = Vec::from_iter(others.into_iter().flat_map(Json::items).filter_map(Json::string));
    let is_offered = |version: &&str| offered.iter().chain(&own).any(|other| other == version);
    let latest = VERSIONS.into_iter().rfind(is_offered).filter(|_| !offered.is_empty());
    latest.or(own.as_deref()).unwrap_or("0.1.0").to_owned()
}
