//! The part of containerd's configuration that concerns plugins, from its own answer or its files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::model::word;
use crate::plugin::kinds::DEFAULT_CNI_PLUGINS;
use crate::plugin::settings::files::{at, string, strings};
use crate::plugin::settings::runtime::DEFAULT_NETWORKS;
use crate::plugin::settings::{ConfigFiles, Read};

/// Of `imports`.
const MAX_FILES: usize = 64;
const CRI_PLUGIN: &str = "io.containerd.grpc.v1.cri";
const RUNTIME_PLUGIN: &str = "io.containerd.cri.v1.runtime";

pub struct CriConfig {
    pub plugin_directories: Vec<PathBuf>,
    /// No section gives them, so they depend on how containerd was built.
    pub has_default_directories: bool,
    pub networks: Networks,
    pub has_internal_loopback: bool,
    pub handlers: BTreeMap<String, Handler>,
}

#[derive(PartialEq)]
pub struct Networks {
    pub dir: PathBuf,
    /// How many of the files are used.
    pub count: usize,
}

#[derive(PartialEq)]
pub struct Handler {
    /// A type such as `io.containerd.runc.v2`, or a path.
    pub shim: String,
    pub has_runtime_path: bool,
    /// `None` for a shim that is not known to run one.
    pub oci_runtime: Option<String>,
    /// `None` if it has the runtime's usual networks.
    pub networks: Option<Networks>,
}

impl CriConfig {
    /// The status and the files have the same tree, with keys in camel case and in snake case.
    /// A later section overrides an earlier one.
    pub fn new(sections: &[&Value]) -> Self {
        let tables_at =
            |keys: &[&str]| Vec::from_iter(sections.iter().filter_map(|section| at(section, keys)));
        let cni = tables_at(&["cni"]);
        let given = |table: &&Value| {
            ["bin_dir", "bin_dirs"].map(|key| {
                strings(last(&[table], key)).into_iter().map(PathBuf::from).collect::<Vec<_>>()
            })
        };
        let directories = cni.iter().rev().flat_map(given).find(|list| !list.is_empty());

        let count = network_count(last(&cni, "max_conf_num"), 1);
        let mut handlers = BTreeMap::<_, Vec<_>>::new();
        let runtimes = tables_at(&["containerd", "runtimes"]).into_iter();
        for (name, table) in runtimes.filter_map(Value::as_object).flatten() {
            handlers.entry(name.clone()).or_default().push(table);
        }
        Self {
            has_default_directories: directories.is_none(),
            plugin_directories: directories.unwrap_or(vec![DEFAULT_CNI_PLUGINS.into()]),
            networks: Networks {
                dir: string(last(&cni, "conf_dir")).unwrap_or(DEFAULT_NETWORKS).into(),
                count,
            },
            has_internal_loopback: last(&cni, "use_internal_loopback") == Some(&Value::Bool(true)),
            handlers: handlers
                .into_iter()
                .map(|(name, tables)| (name, Handler::new(&tables, count)))
                .collect(),
        }
    }

    /// How this, which containerd runs with, differs from `filed`. Each follows "runs with".
    pub fn differences(&self, filed: &Self) -> Vec<String> {
        let mut found = Vec::new();
        if self.networks != filed.networks {
            let [running, filed] = [&self.networks, &filed.networks].map(Networks::describe);
            found.push(format!("{running}, and its files have {filed}"));
        }
        for (name, handler) in &filed.handlers {
            match self.handlers.get(name) {
                None => found.push(format!("no handler {}, which its files have", word(name))),
                Some(running) if running != handler => {
                    found.push(format!(
                        "other settings for the handler {} than its files have",
                        word(name)
                    ));
                }
                Some(_) => {}
            }
        }
        // containerd has this one whatever its files say.
        let is_removed = |name: &&String| *name != "runc" && !filed.handlers.contains_key(*name);
        let removed = self.handlers.keys().filter(is_removed);
        found.extend(
            removed.map(|name| format!("the handler {}, which its files do not have", word(name))),
        );
        found
    }
}

impl Networks {
    fn describe(&self) -> String {
        match self.count {
            1 => format!("the first network in {}", word(&self.dir)),
            usize::MAX => format!("every network in {}", word(&self.dir)),
            count => format!("the first {count} networks in {}", word(&self.dir)),
        }
    }
}

impl Handler {
    fn new(tables: &[&Value], usual_count: usize) -> Self {
        let runtime_type = string(last(tables, "runtime_type")).unwrap_or("io.containerd.runc.v2");
        let binary = tables.iter().rev().find_map(|table| at(table, &["options", "BinaryName"]));
        // Here 0 means that it is not set.
        let own_count = last(tables, "cni_max_conf_num").filter(|&count| count != 0);
        let count = network_count(own_count, usual_count);
        Self {
            shim: string(last(tables, "runtime_path")).unwrap_or(runtime_type).to_owned(),
            has_runtime_path: string(last(tables, "runtime_path")).is_some(),
            oci_runtime: runtime_type
                .starts_with("io.containerd.runc.")
                .then(|| string(binary).unwrap_or("runc").to_owned()),
            networks: string(last(tables, "cni_conf_dir"))
                .map(|dir| Networks { dir: dir.into(), count }),
        }
    }
}

/// `key`, which is in snake case, or its camel case, in the last of `tables` that has it.
fn last<'a>(tables: &[&'a Value], key: &str) -> Option<&'a Value> {
    tables
        .iter()
        .rev()
        .find_map(|table| at(table, &[key]).or_else(|| at(table, &[&key.replace('_', "")])))
}

/// 0 means all.
fn network_count(value: Option<&Value>, default: usize) -> usize {
    match value.and_then(Value::as_i64) {
        Some(count) => usize::try_from(count).ok().filter(|&count| count > 0).unwrap_or(usize::MAX),
        None => default,
    }
}

/// The configuration file and its imports. A later one overrides an earlier one.
pub struct Tables(pub Vec<(PathBuf, Value)>);

impl Tables {
    pub fn read(file: PathBuf, files: &dyn ConfigFiles) -> Read<Self> {
        let (mut paths, mut tables) = (vec![file], Vec::new());
        while let Some(path) = paths.get(tables.len()).filter(|_| tables.len() < MAX_FILES).cloned()
        {
            let table = files.toml(&path)?;
            for import in strings(at(&table, &["imports"])) {
                let import = path.parent().unwrap_or(&path).join(import);
                let mut found = matches(&import, files)?;
                found.retain(|new| !paths.contains(new));
                paths.extend(found);
            }
            tables.push((path, table));
        }
        Ok(Self(tables))
    }

    pub fn string(&self, keys: &[&str]) -> Option<&str> {
        self.0.iter().rev().find_map(|(_, table)| string(at(table, keys)))
    }

    pub fn file_that_disables_cri(&self) -> Option<&Path> {
        let is_cri = |name: &&str| ["cri", CRI_PLUGIN, RUNTIME_PLUGIN].contains(name);
        let disables = |table| strings(at(table, &["disabled_plugins"])).iter().any(is_cri);
        self.0.iter().find(|(_, table)| disables(table)).map(|(path, _)| path.as_path())
    }

    /// As containerd 2 has it: each file is migrated from its own version, and merged by key.
    pub fn as_version_2_reads(&self) -> CriConfig {
        let mut sections = Vec::new();
        for (_, table) in &self.0 {
            let names = match version(table) {
                Some(3..) => &[RUNTIME_PLUGIN][..],
                _ => &["cri", CRI_PLUGIN, RUNTIME_PLUGIN],
            };
            sections.extend(names.iter().filter_map(|name| at(table, &["plugins", name])));
        }
        CriConfig::new(&sections)
    }

    /// As containerd 1 has it: an import replaces the plugin's whole section.
    pub fn as_version_1_reads(&self) -> CriConfig {
        let tables = || self.0.iter().rev().map(|(_, table)| table);
        let name = if tables().find_map(version).unwrap_or(1) < 2 { "cri" } else { CRI_PLUGIN };
        CriConfig::new(tables().find_map(|table| at(table, &["plugins", name])).as_slice())
    }
}

fn version(table: &Value) -> Option<i64> {
    at(table, &["version"])?.as_i64()
}

/// The files that an import names. Any part of it may be a glob.
fn matches(import: &Path, files: &dyn ConfigFiles) -> Read<Vec<PathBuf>> {
    let pattern = import.to_str().filter(|text| text.contains('*')).map(glob::Pattern::new);
    let (Some(Ok(pattern)), Some(parent)) = (pattern, import.parent()) else {
        return Ok(vec![import.to_owned()]);
    };
    let mut found = Vec::new();
    for dir in matches(parent, files)? {
        found.extend(files.list(&dir)?.into_iter().filter(|path| pattern.matches_path(path)));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handler_uses_as_many_networks_as_the_runtime_unless_it_says_otherwise() {
        let count = |usual: i64, own: i64| {
            let handler = serde_json::json!({"cniConfDir": "/net", "cniMaxConfNum": own});
            let section = serde_json::json!({
                "cni": {"maxConfNum": usual},
                "containerd": {"runtimes": {"other": handler}},
            });
            CriConfig::new(&[&section]).handlers["other"].networks.as_ref().unwrap().count
        };
        assert_eq!([count(1, 0), count(2, 0), count(1, 3)], [1, 2, 3]);
        assert_eq!([count(0, 0), count(1, -1)], [usize::MAX; 2]);
    }

    #[test]
    fn each_major_version_merges_imports_in_its_own_way() {
        let section = "[plugins.'io.containerd.grpc.v1.cri'.cni]";
        let main =
            format!("imports = ['d/*.toml']\n{section}\nbin_dir = '/bin'\nconf_dir = '/net'");
        let import = format!("version = 2\n{section}\nConf_Dir = '/other'");
        let read = |files: &[(&str, &str)]| {
            let tables = Tables::read("/c.toml".into(), &files).unwrap();
            [tables.as_version_1_reads(), tables.as_version_2_reads()].map(|config| {
                format!("{} {}", word(&config.plugin_directories[0]), word(config.networks.dir))
            })
        };
        assert_eq!(read(&[("/c.toml", &main)]), ["/opt/cni/bin /etc/cni/net.d", "/bin /net"]);
        assert_eq!(
            read(&[("/c.toml", &main), ("/d/a.toml", &import)]),
            ["/opt/cni/bin /other", "/bin /other"]
        );
    }
}
