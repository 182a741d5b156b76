//! Where containerd and CRI-O look for plugins, and which networks they pick.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::go_flags::GoFlags;
use super::network::{self, Network};
use super::{ConfigFiles, Configuration, ConfiguredPlugin, ConsumerRole, PluginDirSetting};
use crate::model::FileKind;
use crate::plugin::kinds::DEFAULT_CNI_PLUGINS;

const DEFAULT_NETWORKS: &str = "/etc/cni/net.d";
/// Of containerd's `imports`, or CRI-O's drop-ins.
const MAX_FILES: usize = 64;
const CONTAINERD_STATE: &str = "/run/containerd";
/// Of the runtimes that a kubelet may use in place of the host's own containerd.
const OTHER_SOCKETS: [&str; 4] = [
    "/run/cri-dockerd.sock",
    "/run/crio/crio.sock",
    "/run/k0s/containerd.sock",
    "/run/k3s/containerd/containerd.sock",
];

/// One for each directory that is in use. A plugin belongs to the first that has it.
pub fn settings(
    program: &str,
    flags: &GoFlags,
    files: &dyn ConfigFiles,
) -> Option<Vec<PluginDirSetting>> {
    let (mut directories, mut left) = match program {
        "containerd" => containerd(flags, files)?,
        "crio" => crio(flags, files),
        _ => return None,
    };
    let mut settings = Vec::new();
    let mut add = |directory, configuration| {
        settings.push(PluginDirSetting {
            program: program.to_owned(),
            role: ConsumerRole::ContainerRuntime,
            directory,
            is_supervisor: false,
            configuration: Some(configuration),
        });
    };
    // A single one is not touched here, since it may be on a stalled mount.
    if directories.len() > 1 && directories.iter().any(|dir| files.kind(dir).is_some()) {
        directories.retain(|dir| files.kind(dir).is_some());
    }
    let (first, others) = directories.split_first()?;
    for other in others {
        let is_here =
            |it: &mut ConfiguredPlugin| find(&it.name, &directories, files) == Some(other);
        let plugins = left.plugins.extract_if(.., is_here).collect();
        add(other.clone(), Configuration { plugins, defects: Vec::new() });
    }
    add(first.clone(), left);
    settings.rotate_right(1);
    Some(settings)
}

/// As `libcni` does, by stat(2).
fn find<'a>(name: &str, dirs: &'a [PathBuf], files: &dyn ConfigFiles) -> Option<&'a PathBuf> {
    dirs.iter().find(|dir| files.kind(&dir.join(name)) == Some(FileKind::Regular))
}

/// `None` if its CRI plugin is off, as under Docker.
fn containerd(flags: &GoFlags, files: &dyn ConfigFiles) -> Option<(Vec<PathBuf>, Configuration)> {
    // k3s hides its containerd's arguments. That is DATA/data/HASH/bin/containerd.
    let of_k3s = || {
        let file = files.executable()?.ancestors().nth(4)?.join("agent/etc/containerd/config.toml");
        files.kind(&file).map(|_| file)
    };
    let file = flags.last(&["config", "c"]).map(PathBuf::from).or_else(of_k3s);
    let tables = with_imports(file.unwrap_or("/etc/containerd/config.toml".into()), files);
    let mut disabled = tables.iter().flat_map(|it| strings(it.get("disabled_plugins")));
    if disabled.any(|it| matches!(it, "cri" | "io.containerd.grpc.v1.cri")) {
        return None;
    }
    let sections = tables.iter().rev().flat_map(cni_sections);
    let last = |key: &str| sections.clone().find_map(|it| it.get(key));
    let given = |it: &Value| ["bin_dir", "bin_dirs"].map(|key| paths(strings(it.get(key))));
    let directories = sections.clone().flat_map(given).find(|it| !it.is_empty());
    let directories = directories.unwrap_or(vec![DEFAULT_CNI_PLUGINS.into()]);
    let in_file = || tables.iter().rev().find_map(|it| it.get("state")?.as_str());
    let state = flags.last(&["state"]).or_else(in_file).unwrap_or(CONTAINERD_STATE);
    if state == CONTAINERD_STATE && is_idle(files) {
        return Some((directories, Configuration::default()));
    }

    let dir = last("conf_dir").and_then(Value::as_str).unwrap_or(DEFAULT_NETWORKS);
    let count = last("max_conf_num").and_then(Value::as_integer).unwrap_or(1);
    let count = usize::try_from(count).ok().filter(|&it| it > 0).unwrap_or(usize::MAX);
    let mut configuration = Configuration::default();
    for network in network::all(dir.as_ref(), files).into_iter().take(count) {
        match network {
            Ok(network) => configuration.plugins.extend(network.plugins),
            Err(defect) => configuration.defects.push(defect),
        }
    }
    let is_internal = last("use_internal_loopback").and_then(Value::as_bool) == Some(true);
    if !configuration.plugins.is_empty() && !is_internal {
        let (name, version) = ("loopback".into(), Some("0.3.1".into()));
        configuration.plugins.push(ConfiguredPlugin { name, named_in: None, version });
    }
    Some((directories, configuration))
}

/// containerd migrates each file from that file's own version.
fn cni_sections(file: &Table) -> Vec<&Value> {
    let plugins = match file.get("version").and_then(Value::as_integer) {
        Some(3..) => &["io.containerd.cri.v1.runtime"][..],
        _ => &["io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri", "cri"],
    };
    plugins.iter().filter_map(|name| file.get("plugins")?.get(name)?.get("cni")).collect()
}

/// Whether the host's own containerd serves no kubelet, so that a network's file is a leftover.
/// That it has run no pod is not enough: a broken network may be the reason.
fn is_idle(files: &dyn ConfigFiles) -> bool {
    let exists = |path: &str| files.kind(path.as_ref()).is_some();
    let tasks = format!("{CONTAINERD_STATE}/io.containerd.runtime.v2.task");
    let has_run_no_pod = exists(&tasks) && !exists(&format!("{tasks}/k8s.io"));
    // A kubelet makes this directory whatever its --root-dir is.
    has_run_no_pod && (!exists("/var/lib/kubelet") || OTHER_SOCKETS.into_iter().any(exists))
}

/// A later one overrides an earlier one.
fn with_imports(file: PathBuf, files: &dyn ConfigFiles) -> Vec<Table> {
    let (mut paths, mut tables) = (vec![file], Vec::new());
    while let Some(path) = paths.get(tables.len()).filter(|_| tables.len() < MAX_FILES).cloned() {
        let table = read_toml(&path, files);
        for import in strings(table.get("imports")) {
            let import = path.parent().unwrap_or(&path).join(import);
            let Ok(pattern) = glob::Pattern::new(&import.to_string_lossy()) else { continue };
            let mut found = files.list(import.parent().unwrap_or(&import));
            found.retain(|it| pattern.matches_path(it) && !paths.contains(it));
            paths.extend(found);
        }
        tables.push(table);
    }
    tables
}

fn crio(flags: &GoFlags, files: &dyn ConfigFiles) -> (Vec<PathBuf>, Configuration) {
    let file = flags.last(&["config", "c"]).unwrap_or("/etc/crio/crio.conf");
    let drop_ins = flags.last(&["config-dir", "d"]).unwrap_or("/etc/crio/crio.conf.d");
    let (mut pending, mut tables) = (vec![PathBuf::from(drop_ins), file.into()], Vec::new());
    // Depth first and by name, as filepath.Walk goes.
    while let Some(path) = pending.pop().filter(|_| tables.len() < MAX_FILES) {
        tables.push(read_toml(&path, files));
        pending.extend(files.list(&path).into_iter().rev());
    }
    let last = |key| tables.iter().rev().find_map(|it| it.get("crio")?.get("network")?.get(key));
    let option = |flag, key| flags.last(&[flag]).or_else(|| last(key)?.as_str());
    let in_flags = flags.all(&["cni-plugin-dir"]).into_iter().flat_map(|it| it.split(','));
    let given = [in_flags.collect(), strings(last("plugin_dirs"))].map(paths);
    let directories = given.into_iter().find(|it| !it.is_empty());
    let directories = directories.unwrap_or(vec![DEFAULT_CNI_PLUGINS.into()]);

    let dir = option("cni-config-dir", "network_dir").unwrap_or(DEFAULT_NETWORKS);
    let name = option("cni-default-network", "cni_default_network").filter(|it| !it.is_empty());
    let (mut networks, mut defects) = (Vec::new(), Vec::new());
    for network in network::all(dir.as_ref(), files) {
        match network {
            Ok(it) => networks.extend(name.is_none_or(|name| name == it.name).then_some(it)),
            Err(defect) => defects.push(defect),
        }
    }
    // It passes over a file that is invalid, or whose plugins are not all there.
    let is_whole =
        |it: &&Network| it.chain.iter().all(|it| find(it, &directories, files).is_some());
    let picked = match &networks[..] {
        [only] => Some(only),
        all => all.iter().find(is_whole).or(all.first()),
    };
    let configuration = match picked {
        Some(it) => Configuration { plugins: it.plugins.clone(), defects: Vec::new() },
        None => Configuration { plugins: Vec::new(), defects },
    };
    (directories, configuration)
}

fn read_toml(path: &Path, files: &dyn ConfigFiles) -> Table {
    files.read(path).and_then(|text| text.parse().ok()).unwrap_or_default()
}

/// Of a list, or of one string.
fn strings(value: Option<&Value>) -> Vec<&str> {
    let items = value.and_then(Value::as_array).into_iter().flatten().chain(value);
    items.filter_map(Value::as_str).filter(|it| !it.is_empty()).collect()
}

fn paths(strings: Vec<&str>) -> Vec<PathBuf> {
    strings.into_iter().map(PathBuf::from).collect()
}
