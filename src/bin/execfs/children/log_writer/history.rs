//! What is kept of a rotated file when it is deleted, so that a flood cannot erase its own cause.
//!
//! The history file holds ordinary lines, in order. Its room is shared out among uids, and each
//! uid's share among its pods and services. Whoever has more than a share keeps the first and the last
//! of each run of repeats, or the earliest and the latest of those, and then as many of its latest
//! lines as fit.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::mem::{Discriminant, discriminant};
use std::path::Path;

use super::file::sibling;
use crate::log::fold::Repeats;
use crate::log::open::{MODE, open_regular};
use crate::log::record::{Event, Record};
use crate::log_reader::HISTORY_SUFFIX;
use crate::log_reader::lines::Lines;
use crate::model::{Outcome, RawName, Uid, Workload};
use crate::sys::atomic_write;

/// Further uids have one share between them.
const MAX_USERS: usize = 64;
/// Of one uid. Its further pods and services have one share between them.
const MAX_WORKLOADS: usize = 16;

/// Whose lines these are. `None` stands for all that have no share of their own.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Author {
    uid: Option<Uid>,
    /// Which of the uid's pods and services, in the order of their first lines.
    workload: Option<u8>,
}

/// The uids that have a share, each with its pods and services that have one.
#[derive(Default)]
struct Authors(HashMap<Uid, Vec<Option<RawName>>>);

impl Authors {
    /// A caller that has used a grant gets a share of its own even after many others.
    fn of(&mut self, record: &Record) -> Author {
        let is_granted =
            matches!(&record.event, Event::Exec(exec) if exec.diagnosis.grant.is_some());
        let has_room = |count, limit| count < limit || is_granted && count < 2 * limit;
        let has_share = |uid: &Uid| self.0.contains_key(uid) || has_room(self.0.len(), MAX_USERS);
        let Some(uid) = record.uid().filter(has_share) else { return Author::default() };
        let workloads = self.0.entry(uid).or_default();
        let name = record.workload().and_then(Workload::lasting_name).cloned();
        if !workloads.contains(&name) && has_room(workloads.len(), MAX_WORKLOADS) {
            workloads.push(name.clone());
        }
        let workload = workloads.iter().position(|known| *known == name);
        Author { uid: Some(uid), workload: workload.map(|index| index as u8) }
    }
}

/// Lines compete for room with those of the same kind of event and the same author.
type Group = (Discriminant<Event>, Author);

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
    let history = sibling(log, HISTORY_SUFFIX);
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
    let mut authors = Authors::default();
    // By a hash of the id. An `exit` line does not name its caller.
    let mut running = HashMap::new();
    while let Some(line) = lines.next_line()? {
        let Some((Ok(record), bytes)) = line.text().map(Record::parse).zip(line.bytes) else {
            continue;
        };
        let event = &record.event;
        let mut author = authors.of(&record);
        match event {
            Event::Exec(exec) if exec.diagnosis.outcome != Outcome::Failed => {
                running.insert(hasher.hash_one(&exec.id), author);
            }
            Event::Exit(exit) => {
                author = running.remove(&hasher.hash_one(&exit.id)).unwrap_or_default();
            }
            _ => {}
        }
        let index = all.len() as u32;
        let bytes = bytes.len() as u32 + 1;
        let group = (discriminant(event), author);
        all.push(LineInfo { number: line.number, bytes, group, is_repeat: false });

        let result = hasher.hash_one(record.result());
        let subject = match event {
            Event::Exec(_) | Event::Denied(_) | Event::Lost { .. } => {
                hasher.hash_one((record.subject(), author))
            }
            // The exits of different verbs alternate, so each result has a run of its own.
            Event::Exit(_) => hasher.hash_one((record.subject(), author, result)),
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
    let shares = share_out(&totals, room);
    let mut keep = vec![false; lines.len()];
    // Each pass adds lines to a group until it has so many quarters of its share.
    let mut kept: HashMap<Group, u64> = HashMap::new();
    let mut pass = |order: &mut dyn Iterator<Item = usize>, with_repeats: bool, quarters: u64| {
        let mut full = HashSet::new();
        for (index, line) in order.map(|index| (index, &lines[index])) {
            if keep[index] || line.is_repeat && !with_repeats || full.contains(&line.group) {
                continue;
            }
            let (bytes, share) = (kept.entry(line.group).or_default(), shares[&line.group]);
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

/// The share of each group: first that of its uid, and then its part of that.
fn share_out(totals: &HashMap<Group, u64>, room: u64) -> HashMap<Group, u64> {
    let user_of = |(event, author): Group| (event, author.uid);
    let mut by_user: HashMap<_, Vec<u64>> = HashMap::new();
    for (&group, &total) in totals {
        by_user.entry(user_of(group)).or_default().push(total);
    }
    let per_user = fair_share(by_user.values().map(|totals| totals.iter().sum()).collect(), room);
    let share = |group| fair_share(by_user[&user_of(group)].clone(), per_user);
    totals.keys().map(|&group| (group, share(group))).collect()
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

    #[test]
    fn refused_pods_erase_nothing_of_a_granted_pod_or_of_another_user() {
        let line = |number: u64| {
            let (uid, pod, grant) = match number % 2000 {
                0 => (65534, "granted".into(), r#""default""#),
                1000 => (1000, "other".into(), "null"),
                _ => (65534, format!("refused-{}", number % 300), "null"),
            };
            format!(
                "{{\"time\":\"2026-01-01T00:00:00Z\",\"event\":\"exec\",\"uid\":{uid},\
                 \"pod\":\"ns/{pod}\",\"grant\":{grant},\"path\":\"a/{number}\",\"outcome\":\"failed\"}}\n"
            )
        };
        let log: String = (1..=20_500).map(line).collect();
        let kept = apply_quota(describe(Lines::new(log.as_bytes())).unwrap(), 40_000);
        assert!((1..=20).all(|number| kept.contains(&(1000 * number))));
        assert!(kept.iter().map(|&number| line(number).len()).sum::<usize>() <= 40_000);
    }
}
