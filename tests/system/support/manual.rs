//! The manual's samples: `console` blocks, in which a line that begins with `# ` is a command.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::finish;

/// Stands for any lines, or for the rest of a line.
const LEFT_OUT: &str = "…";

/// Runs `command`, and describes how its output differs from the sample of it in each of `pages`.
pub fn differences(command: &str, pages: &[&str]) -> String {
    let output = finish(Command::new("sh").args(["-c", &format!("{command} 2>&1")])).stdout;
    let real: Vec<_> = output.lines().map(without_varying_parts).collect();
    let differs = |page: &&&str| {
        let sample: Vec<_> = sample(page, command).lines().map(without_varying_parts).collect();
        !matches(&sample, &real)
    };
    let describe = |page| format!("{page} should have:\n# {command}\n{output}\n");
    pages.iter().filter(differs).map(describe).collect()
}

fn sample(page: &str, command: &str) -> String {
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let lines = text.lines().skip_while(|line| line.strip_prefix("# ") != Some(command)).skip(1);
    let output = lines.take_while(|line| !line.starts_with("# ") && *line != "```");
    output.map(|line| format!("{line}\n")).collect()
}

fn matches(sample: &[String], real: &[String]) -> bool {
    match (sample, real) {
        ([], _) => real.is_empty(),
        ([first, rest @ ..], _) if first == LEFT_OUT => {
            (0..=real.len()).any(|skipped| matches(rest, &real[skipped..]))
        }
        ([first, rest @ ..], [line, later @ ..]) => {
            let start = first.strip_suffix(LEFT_OUT);
            start.map_or(first == line, |start| line.starts_with(start)) && matches(rest, later)
        }
        (_, []) => false,
    }
}

/// Times, counts, pids and random ids vary from run to run, and so does the width of a column.
/// Modes and uid 65534 do not.
fn without_varying_parts(line: &str) -> String {
    fn steady(part: &str) -> &str {
        let is_mode = part.len() == 4 && part.starts_with('0') && part.parse::<u16>().is_ok();
        let is_number = part.contains(|c: char| c.is_ascii_digit());
        if is_number && !is_mode && part != "65534" { "N" } else { part }
    }
    let steady_word = |word: &str| match word.split_once("execfs-doctor-") {
        Some((before, _)) => format!("{before}execfs-doctor-N"),
        None => Vec::from_iter(word.split(['(', ')', ',', ':', '/', '.']).map(steady)).join(":"),
    };
    Vec::from_iter(line.split_whitespace().map(steady_word)).join(" ")
}
