//! Damaged scripts and programs: `why` works out the errno that execve returns.

use std::process::{Command, Stdio};

use fastrand::Rng;

use super::pick;
use crate::causes::cases::{elf, real_loader};
use crate::support::*;

pub fn case(random: &mut Rng, story: &mut Vec<String>) {
    let files = match random.u8(..4) {
        0 => [script(random), script(random)],
        1 => [damaged(random, elf("/no/such/loader")), Vec::new()],
        2 => [damaged(random, elf(real_loader())), Vec::new()],
        _ => [elf("next"), damaged(random, elf("/no/such/loader"))],
    };
    for (name, contents) in ["first", "next"].into_iter().zip(files) {
        story.push(format!("{name}: {}", contents.escape_ascii()));
        put(scratch(name), 0o755, contents);
    }

    let mut command = Command::new(scratch("first"));
    let started = as_user(STRANGER, || command.stderr(Stdio::null()).spawn());
    let end = started.and_then(|mut child| child.kill().and_then(|()| child.wait()));
    let verdict = execfs(&["why", "--json", "--user", &STRANGER.to_string(), "first"]).json();
    let errno = end.err().map(errno).map(errno_name);
    assert_eq!(verdict["errno"].as_str(), errno.as_deref(), "{verdict}");
}

fn script(random: &mut Rng) -> Vec<u8> {
    let long = [" ", "/", "./"].map(|filler| filler.repeat(random.usize(235..260) / filler.len()));
    let mut words = vec!["/bin/true", "/bin/true", "next", " ", "\t", "\n", "\r", "\0", "/", "x"];
    words.extend(long.iter().map(String::as_str));
    let line: String = (0..random.u8(..5)).map(|_| pick(random, &words)).collect();
    format!("#!{line}").into()
}

fn damaged(random: &mut Rng, mut file: Vec<u8>) -> Vec<u8> {
    for _ in 0..random.u8(1..=4) {
        *random.choice(&mut file).unwrap() = pick(random, &[0, 1, 2, 3, 56, 0x80, 0xff]);
    }
    if random.u8(..8) == 0 {
        file.truncate(random.usize(..file.len()));
    }
    file
}
