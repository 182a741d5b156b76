//! The arguments with which systemd would start a service.

use std::collections::HashMap;
use std::fs;

use super::systemctl;

/// For each of `units` that is meant to run, its name and its `ExecStart=` with the variables
/// filled in. `systemctl show` drops the quotes, so an argument with a space comes out as two.
pub fn of_wanted(units: &[&str]) -> Vec<(String, Vec<String>)> {
    let properties =
        "--property=Id,ActiveState,UnitFileState,ExecStart,Environment,EnvironmentFiles";
    let shown = systemctl::run(&[&["show", properties], units].concat()).unwrap_or_default();
    shown.split("\n\n").filter_map(parse).collect()
}

fn parse(unit: &str) -> Option<(String, Vec<String>)> {
    let all = |key| unit.lines().filter_map(move |it| it.strip_prefix(key)?.strip_prefix('='));
    let one = |key| all(key).next().unwrap_or_default();
    if one("ActiveState") == "inactive" && one("UnitFileState") != "enabled" {
        return None;
    }
    let mut assignments = Vec::new();
    // One with a space is in quotes.
    for (index, part) in one("Environment").split('"').enumerate() {
        assignments.extend(part.split(|c| c == ' ' && index % 2 == 0).map(String::from));
    }
    for (path, _) in all("EnvironmentFiles").filter_map(|it| it.rsplit_once(" (")) {
        let text = fs::read_to_string(path).unwrap_or_default();
        assignments.extend(text.replace("\\\n", "").lines().map(String::from));
    }
    let variables: HashMap<_, _> = assignments.iter().filter_map(|it| it.split_once('=')).collect();
    let value = |name: &str| variables.get(name).unwrap_or(&"").replace(['"', '\''], "");

    let (_, line) = one("ExecStart").split_once("argv[]=")?;
    let expand = |word: &str| match word.strip_prefix('$').filter(|it| !it.starts_with('{')) {
        Some(name) => value(name).split_whitespace().map(String::from).collect(),
        None => {
            let fill = |word: String, name| word.replace(&format!("${{{name}}}"), &value(name));
            vec![variables.keys().copied().fold(word.to_owned(), fill)]
        }
    };
    let words = line.split_whitespace().take_while(|&word| word != ";");
    Some((one("Id").to_owned(), words.flat_map(expand).collect()))
}
