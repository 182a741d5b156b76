//! The settings of k3s and RKE2.

use std::path::PathBuf;

use yaml_rust2::Yaml;

use super::go_flags::GoFlags;
use super::{ConfigFiles, yaml};

pub struct Rancher {
    pub program: &'static str,
    pub is_server: bool,
    flags: GoFlags,
    documents: Vec<Yaml>,
}

impl Rancher {
    /// `None` for any other program, and for another subcommand than `server` or `agent`.
    pub fn read(name: &str, shown: &GoFlags, files: &dyn ConfigFiles) -> Option<Self> {
        let (program, verb) = match name {
            "k3s" => ("k3s", shown.subcommand(&["server", "agent"])?),
            "rke2" => ("rke2", shown.subcommand(&["server", "agent"])?),
            "k3s-server" => ("k3s", "server"),
            "k3s-agent" => ("k3s", "agent"),
            _ => return None,
        };
        // The installer writes the arguments that k3s then hides into its unit.
        let suffix = if verb == "agent" { "-agent" } else { "" };
        let unit = format!("/etc/systemd/system/{program}{suffix}.service");
        let flags = match files.read(unit.as_ref()) {
            Some(unit) if shown.0.len() <= 1 => {
                GoFlags::split(unit.rsplit("ExecStart=").next().unwrap_or_default())
            }
            _ => GoFlags(shown.0.clone()),
        };
        let default = format!("/etc/rancher/{program}/config.yaml");
        let file = flags.last(&["config", "c"]).unwrap_or(&default);
        let drop_ins = files.list_files(format!("{file}.d").as_ref(), &["yaml", "yml"]);
        let paths = std::iter::once(PathBuf::from(file)).chain(drop_ins);
        let documents = paths.map(|path| yaml::parse(&files.read(&path).unwrap_or_default()));
        Some(Self { program, is_server: verb == "server", documents: documents.collect(), flags })
    }

    pub fn has(&self, switch: &str) -> bool {
        let in_file = self.documents.iter().rev().find_map(|it| it[switch].as_bool());
        self.flags.has(switch) || in_file == Some(true)
    }

    /// Of the option with one of these names.
    pub fn value(&self, names: &[&str]) -> Option<&str> {
        let mut documents = self.documents.iter().rev();
        let in_file = documents.find_map(|it| names.iter().find_map(|&name| it[name].as_str()));
        self.flags.last(names).or(in_file)
    }

    /// The flags that the option with one of these names passes to a component.
    pub fn passed(&self, names: &[&str]) -> GoFlags {
        fn strings(value: &Yaml) -> Vec<&str> {
            let items = value.as_vec().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().filter_map(Yaml::as_str).collect()
        }
        let mut values = Vec::new();
        for document in &self.documents {
            for &name in names {
                // A later file replaces the list, unless its key ends in a plus.
                if !document[name].is_badvalue() {
                    values = strings(&document[name]);
                }
                values.extend(strings(&document[format!("{name}+").as_str()]));
            }
        }
        values.extend(self.flags.all(names));
        GoFlags(values.iter().map(|value| format!("--{}", value.trim_start_matches('-'))).collect())
    }
}
