//! CRI-O's settings. Through CRI it says only whether it has a network, so the rest is from its
//! files. The references are its `pkg/config`, and `ocicni`.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::files::{at, string, strings};
use super::go_flags::GoFlags;
use super::network::{self, Network};
use super::runtime::{
    self, Contact, CriAnswer, HandlerProgram, Location, ProgramRole, Runtime, Socket,
};
use super::{ConfigFiles, Configuration, Read, Settings};
use crate::model::{FileKind, word};
use crate::plugin::kinds::DEFAULT_CNI_PLUGINS;
use crate::plugin::quote;

/// Of the drop-ins, where a symlink could make a loop.
const MAX_FILES: usize = 256;

pub fn settings(flags: &GoFlags, files: &dyn ConfigFiles, answer: &CriAnswer) -> Read<Settings> {
    let tables = read_files(flags, files)?;
    let last =
        |section, key| tables.iter().rev().find_map(|table| at(table, &["crio", section, key]));
    let option = |flag, section, key| flags.last(&[flag]).or_else(|| string(last(section, key)));

    let in_flags = flags.all(&["cni-plugin-dir"]).into_iter().flat_map(|list| list.split(','));
    let given = [in_flags.collect(), strings(last("network", "plugin_dirs"))];
    let directories = given.into_iter().find(|list| !list.is_empty());
    let mut directories = directories.unwrap_or(vec![DEFAULT_CNI_PLUGINS]);
    // This old key adds to the others.
    directories.extend(strings(last("network", "plugin_dir")));
    let directories = Vec::from_iter(directories.into_iter().map(PathBuf::from));

    let dir = option("cni-config-dir", "network", "network_dir");
    let dir = Path::new(dir.unwrap_or(runtime::DEFAULT_NETWORKS));
    let wanted = option("cni-default-network", "network", "cni_default_network");
    let wanted = wanted.filter(|name| !name.is_empty());
    let configuration = pick_network(dir, wanted, &directories, files)?;

    let why = match (&answer.network_error, wanted) {
        (Some(error), _) => Some(format!("CRI-O says: {}", quote(error))),
        _ if answer.contact == Contact::Answered || !configuration.is_empty() => None,
        (None, Some(name)) => {
            Some(format!("cni_default_network is {}, and no file has that network.", word(name)))
        }
        (None, None) => Some(format!("There is no network's file in {}.", word(dir))),
    };
    let socket = option("listen", "api", "listen").unwrap_or("/var/run/crio/crio.sock");
    let runtime = Runtime {
        contact: answer.contact.clone(),
        socket: Socket::new(answer.socket.as_deref().unwrap_or(socket.as_ref()), files),
        network_errors: Vec::from_iter(why.map(|why| runtime::no_network(dir, None, &why))),
        programs: oci_runtimes(&tables),
        ..Runtime::default()
    };
    let directories = runtime::divide(directories, configuration, files);
    Ok(Settings { directories, runtime: Some(runtime), ..Settings::default() })
}

/// A later one overrides an earlier one.
fn read_files(flags: &GoFlags, files: &dyn ConfigFiles) -> Read<Vec<Value>> {
    let file = flags.last(&["config", "c"]).unwrap_or("/etc/crio/crio.conf");
    let drop_ins = flags.last(&["config-dir", "d"]).unwrap_or("/etc/crio/crio.conf.d");
    let mut pending =
        Vec::from_iter(strings(Some(&[drop_ins, file].into())).iter().map(PathBuf::from));
    let mut tables = Vec::new();
    // Depth first and by name, as filepath.Walk goes.
    for _ in 0..MAX_FILES {
        let Some(path) = pending.pop() else { break };
        match files.kind(&path) {
            Some(FileKind::Directory) => pending.extend(files.list(&path)?.into_iter().rev()),
            _ => tables.push(files.toml(&path)?),
        }
    }
    Ok(tables)
}

/// CRI-O passes over a file that is invalid, or whose plugins are not all there. Pods then get
/// another network than the first, so the plugins that it passed over count as needed.
fn pick_network(
    dir: &Path,
    wanted: Option<&str>,
    directories: &[PathBuf],
    files: &dyn ConfigFiles,
) -> Read<Configuration> {
    let paths = network::files_in(dir, files)?;
    let changed = files.last_change(paths.iter().map(PathBuf::as_path).chain([dir]));
    let mut configuration = Configuration { changed, ..Configuration::default() };
    let (mut rejected, mut incomplete) = (Vec::new(), Vec::<Network>::new());
    for (index, path) in paths.iter().enumerate() {
        match network::read(path, files)? {
            Err(defect) => rejected.push((path.clone(), defect)),
            Ok(network) if wanted.is_some_and(|name| name != network.name) => {}
            // The only one is not looked at here, since its plugins may be on a stalled mount.
            Ok(network) if paths.len() > 1 && !network.is_installed(directories, files) => {
                incomplete.push(network);
            }
            Ok(network) => {
                for passed in incomplete {
                    configuration
                        .plugins
                        .extend(passed.chain.iter().map(|name| passed.plugin(name)));
                }
                network.add_to(&mut configuration);
                let later = paths.get(index + 1..).filter(|_| wanted.is_none()).unwrap_or_default();
                configuration.warnings =
                    [rejected, network.hidden(later, directories, files)].concat();
                return Ok(configuration);
            }
        }
    }
    match incomplete.first() {
        Some(first) => first.add_to(&mut configuration),
        None => configuration.defects = rejected,
    }
    Ok(configuration)
}

/// Of the handlers that give a path. CRI-O finds the others when it starts, or drops them.
fn oci_runtimes(tables: &[Value]) -> Vec<HandlerProgram> {
    let sections = tables.iter().filter_map(|table| at(table, &["crio", "runtime", "runtimes"]));
    let handlers: std::collections::BTreeMap<_, _> =
        sections.filter_map(Value::as_object).flatten().collect();
    let program = |(handler, section): (&String, &Value)| {
        let path = PathBuf::from(string(at(section, &["runtime_path"]))?);
        let location = Location::Found(path.clone());
        Some(HandlerProgram {
            may_be_unused: false,
            handler: handler.clone(),
            role: ProgramRole::OciRuntime,
            name: path,
            location,
        })
    };
    handlers.into_iter().filter_map(program).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_key_adds_a_plugin_directory() {
        let files: &[_] = &[("/etc/crio/crio.conf", "[crio.network]\nplugin_dir = '/old'")];
        let settings = settings(&GoFlags(Vec::new()), &files, &CriAnswer::default()).unwrap();
        let directories = settings.directories.iter().map(|setting| word(&setting.directory));
        assert!(directories.eq([DEFAULT_CNI_PLUGINS, "/old"]));
    }
}
