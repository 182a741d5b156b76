//! What is kept of a rotated file when it is deleted, so that a flood cannot erase its own cause.
//!
//! The history file holds ordinary lines, in order, and its room is shared out among users. Whoever
//! has more than a share keeps the first and the last of each run of repeats, or the earliest and
//! the latest of those, and then as many of its latest lines as fit.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::mem::{Discriminant, discriminant};
use std::path::Path;

use super::open::{MODE, open_regular, sibling};
use crate::log::fold::Repeats;
use crate::log::lines::Lines;
use crate::log::record::{Event, Record};
use crate::model::{Outcome, Uid};
use crate::sys::atomic_write;

pub const SUFFIX: &str = "history";
/// Further users have one share between them.
const MAX_USERS: usize = 64;

/// Lines compete for room with those of the same kind of event and the same user.
type Group = (Discriminant<Event>, Option<Uid>);

struct LineInfo {
    number: u64,
    bytes: u32,
    group: Group,
    /// Between the first and the last of a run of repeats.
    is_repeat: bool,
}

/// Adds what matters in the file `oldest` to the history of `log`.
pub fn append_history(log: &Path, oldest: &Path, max_bytes: u64) -> io::Result<()> {
    let open = |path| match open_regular(path, File::options().read(true)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    };
    let history = sibling(log, SUFFIX);
    let Some(oldest) = open(oldest)? else { return Ok(()) };
    let earlier = open(&history)?;
    let both = || -> io::Result<Lines<Box<dyn Read + '_>>> {
        earlier.iter().chain([&oldest]).try_for_each(|mut file| file.rewind())?;
        Ok(Lines::new(match &earlier {
            Some(earlier) => Box::new(earlier.chain(&oldest)),
            None => Box::new(&oldest),
        }))
    };
    let keep = apply_quota(describe(both()?)?, max_bytes);

    atomic_write::replace_with(&history, MODE, |file| copy(both()?, &keep, file)).map(drop)
}

fn describe(mut lines: Lines<impl Read>) -> io::Result<Vec<LineInfo>> {
    let mut all: Vec<LineInfo> = Vec::new();
    // By subject: the present result, and its positions in `all`. Hashes keep this small.
    let mut runs: HashMap<u64, (u64, Repeats<u32>)> = HashMap::new();
    let hasher = RandomState::new();
    let mut users = HashSet::new();
    // By a hash of the id. An `exit` line does not name its user.
    let mut running = HashMap::new();
    while let Some(line) = lines.next_line()? {
        let Some((Ok(record), bytes)) = line.text().map(Record::parse).zip(line.bytes) else {
            continue;
        };
        let event = &record.event;
        let is_granted = matches!(event, Event::Exec(exec) if exec.diagnosis.grant.is_some());
        if users.len() < MAX_USERS || is_granted && users.len() < 2 * MAX_USERS {
            users.extend(record.uid());
        }
        let mut uid = record.uid().filter(|uid| users.contains(uid));
        match event {
            Event::Exec(exec) if exec.diagnosis.outcome != Outcome::Failed => {
                running.insert(hasher.hash_one(&exec.id), uid);
            }
            Event::Exit(exit) => uid = running.remove(&hasher.hash_one(&exit.id)).flatten(),
            _ => {}
        }
        let index = all.len() as u32;
        let bytes = bytes.len() as u32 + 1;
        let group = (discriminant(event), uid);
        all.push(LineInfo { number: line.number, bytes, group, is_repeat: false });

        let result = hasher.hash_one(record.result());
        let subject = match event {
            Event::Exec(_) | Event::Lost { .. } => hasher.hash_one(record.subject()),
            // The exits of different verbs alternate, so each result has a run of its own.
            Event::Exit(_) => hasher.hash_one((record.subject(), result)),
            _ => continue,
        };
        match runs.get_mut(&subject) {
            Some((present, repeats)) if *present == result => {
                if repeats.count > 1 {
                    all[repeats.last as usize].is_repeat = true;
                }
                repeats.add(index);
            }
            _ => _ = runs.insert(subject, (result, Repeats::once(index))),
        }
    }
    Ok(all)
}

/// The numbers of the lines that fit in `room`, in order.
fn apply_quota(lines: Vec<LineInfo>, room: u64) -> Vec<u64> {
    let mut totals: HashMap<Group, u64> = HashMap::new();
    for line in &lines {
        *totals.entry(line.group).or_default() += u64::from(line.bytes);
    }
    let share = fair_share(totals.values().copied().collect(), room);
    let mut keep = vec![false; lines.len()];
    // Each pass adds lines to a group until it has so many quarters of its share.
    let mut kept: HashMap<Group, u64> = HashMap::new();
    let mut pass = |order: &mut dyn Iterator<Item = usize>, with_repeats: bool, quarters: u64| {
        let mut full = HashSet::new();
        for (index, line) in order.map(|index| (index, &lines[index])) {
            if keep[index] || line.is_repeat && !with_repeats || full.contains(&line.group) {
                continue;
            }
            let bytes = kept.entry(line.group).or_default();
            if totals[&line.group] <= share
                || *bytes + u64::from(line.bytes) <= share / 4 * quarters
            {
                *bytes += u64::from(line.bytes);
                keep[index] = true;
            } else {
                full.insert(line.group);
            }
        }
    };
    pass(&mut (0..lines.len()), false, 2);
    pass(&mut (0..lines.len()).rev(), false, 3);
    pass(&mut (0..lines.len()).rev(), true, 4);
    lines.iter().zip(keep).filter(|(_, keep)| *keep).map(|(line, _)| line.number).collect()
}

/// The largest share such that all demands, each cut down to it, fit in `room`.
fn fair_share(mut demands: Vec<u64>, mut room: u64) -> u64 {
    demands.sort_unstable();
    for (left, &demand) in (1..=demands.len() as u64).rev().zip(&demands) {
        if demand > room / left {
            return room / left;
        }
        room -= demand;
    }
    u64::MAX
}

fn copy(mut lines: Lines<impl Read>, keep: &[u64], to: &File) -> io::Result<()> {
    let mut out = BufWriter::new(to);
    while let Some(line) = lines.next_line()? {
        if let Some(bytes) = line.bytes.filter(|_| keep.binary_search(&line.number).is_ok()) {
            out.write_all(bytes)?;
            out.write_all(b"\n")?;
        }
    }
    // It is about to replace the only other copy.
    out.into_inner()?.sync_data()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_different_paths_uses_only_its_own_share() {
        let line = |number: u64| {
            let (uid, name) = if number.is_multiple_of(500) { (65534, 0) } else { (1000, number) };
            format!(
                "{{\"time\":\"2026-01-01T00:00:00Z\",\"event\":\"exec\",\"uid\":{uid},\
                 \"path\":\"a/{name}\",\"outcome\":\"failed\",\"cause\":\"missing-file\"}}\n"
            )
        };
        let log: String = (1..=2001).map(line).collect();
        let kept = apply_quota(describe(Lines::new(log.as_bytes())).unwrap(), 10_000);
        assert!([1, 500, 1000, 1500, 2000, 2001].iter().all(|number| kept.contains(number)));
        let bytes: usize = kept.iter().map(|&number| line(number).len()).sum();
        assert!((9_500..=10_000).contains(&bytes), "{bytes}");
    }
}
