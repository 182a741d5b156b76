//! What must outlive a daemon: lines that wait for the disk, the count of lost lines, and notes.
//!
//! It is a memfd, which systemd keeps for the next daemon. So it needs no disk and no room in `/run`.
//! The file has a header, a ring of lines, and then the notes. New data goes into unused space, and
//! counts only once [`Backlog::commit`] has been called. SIGKILL can come between any two stores, so
//! there are two copies of the header, and one byte says which of them is in force.
//!
//! This is a stored format. Version 2 of the state has only the first copy, and that byte is 0.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use crate::log::record::{NO_ID, Record};
use crate::model::{Owner, Shares, Uid, Workload};
use crate::sys::memory::SharedMapping;

/// The largest page size, so that a hole in the ring frees whole pages.
const PAGE: usize = 64 << 10;
/// Where each copy of the header is. It has three numbers, and a bit for each block at which a note
/// starts.
const HEADERS: [usize; 2] = [0, 2048];
const NUMBERS_BYTES: usize = 24;
/// Where the byte is that chooses between them.
const CHOICE: usize = 4096;
const RING: Range<usize> = PAGE..PAGE + (8 << 20);
/// A note takes whole blocks, and starts with its length.
const BLOCK: usize = 512;
const BLOCKS: usize = 8192;

/// For lines, which callers share.
const CAPACITY: usize = 6 << 20;
/// The part of that which only the daemon, root, granted execs and `exit` lines can take.
const RESERVE: usize = 1 << 20;

/// The blocks of a note.
#[derive(Debug)]
pub struct NoteId(Range<usize>);

pub type Notes = Vec<(NoteId, Vec<u8>)>;

pub struct Backlog {
    file: File,
    bytes: SharedMapping,
    /// The lines, as positions that never wrap.
    lines: Range<u64>,
    /// Lost, and not yet in a `lost` line.
    pub lost: u64,
    note_starts: [u8; BLOCKS / 8],
    /// Of each block. The memory of those beyond its end has been given back.
    is_used: Vec<bool>,
    /// Of each line, oldest first.
    lengths: VecDeque<(Owner, u32)>,
    shares: Shares,
}

/// Whose share a line uses. The daemon's own lines have no `uid`.
pub fn owner(uid: Option<Uid>, workload: Option<&Workload>) -> Owner {
    Owner::of(uid.unwrap_or(Uid(NO_ID)), workload.unwrap_or(&Workload::default()))
}

impl Backlog {
    pub fn create() -> io::Result<Self> {
        Ok(Self::open(memfd_create("execfs-backlog", MemfdFlags::CLOEXEC)?.into())?.0)
    }

    /// Also returns the notes that are in it.
    pub fn open(file: File) -> io::Result<(Self, Notes)> {
        let bytes = SharedMapping::new(&file, block_offset(BLOCKS))?;
        let damaged = || io::Error::from(io::ErrorKind::InvalidData);
        let header = &bytes[*HEADERS.get(usize::from(bytes[CHOICE])).ok_or_else(damaged)?..];
        let numbers = header.as_chunks().0.first_chunk().ok_or_else(damaged)?;
        let [head, tail, lost] = numbers.map(u64::from_le_bytes);
        tail.checked_sub(head).filter(|&length| length <= RING.len() as u64).ok_or_else(damaged)?;
        let note_starts = *header[NUMBERS_BYTES..].first_chunk().ok_or_else(damaged)?;
        let mut backlog = Self {
            file,
            bytes,
            lines: head..tail,
            lost,
            note_starts,
            is_used: Vec::new(),
            lengths: VecDeque::new(),
            shares: Shares::default(),
        };
        for line in backlog.oldest(usize::MAX).split_inclusive(|&byte| byte == b'\n') {
            let record = serde_json::from_slice::<Record>(line).ok();
            let record = record.as_ref();
            let owner = owner(record.and_then(Record::uid), record.and_then(Record::workload));
            backlog.account(owner, line.len());
        }
        let mut notes = Vec::new();
        for first in (0..BLOCKS).filter(|block| note_starts[block / 8] & 1 << (block % 8) != 0) {
            let stored = &backlog.bytes[block_offset(first)..];
            let (length, rest) = stored.split_first_chunk().ok_or_else(damaged)?;
            let note = rest.get(..u16::from_le_bytes(*length).into()).ok_or_else(damaged)?;
            let end = first + (note.len() + 2).div_ceil(BLOCK);
            backlog.is_used.resize(first, false);
            backlog.is_used.resize(end, true);
            notes.push((NoteId(first..end), note.to_vec()));
        }
        Ok((backlog, notes))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Makes all changes since the last call visible to the next daemon, at once.
    pub fn commit(&mut self) {
        let choice = self.bytes[CHOICE] ^ 1;
        let numbers = [self.lines.start, self.lines.end, self.lost].map(u64::to_le_bytes);
        let header = HEADERS[usize::from(choice)];
        self.store(header, numbers.as_flattened());
        self.store(header + NUMBERS_BYTES, &{ self.note_starts });
        // The compiler must move no other store across this one, in either direction.
        fence(Ordering::SeqCst);
        self.bytes[CHOICE] = choice;
        fence(Ordering::SeqCst);
    }

    fn store(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn line_count(&self) -> usize {
        self.lengths.len()
    }

    pub fn bytes(&self) -> usize {
        (self.lines.end - self.lines.start) as usize
    }

    /// Returns false if `owner` has no room. A line that was accepted is never dropped.
    pub fn push(&mut self, owner: Owner, may_use_reserve: bool, line: &[u8]) -> bool {
        let total = if may_use_reserve { CAPACITY } else { CAPACITY - RESERVE };
        self.shares.has_room(owner, line.len(), total) && self.push_beyond_share(owner, line)
    }

    /// Returns false only if the ring is full.
    pub fn push_beyond_share(&mut self, owner: Owner, line: &[u8]) -> bool {
        // The page before the oldest line must stay unused: it is about to become a hole.
        let fits = self.bytes() + line.len() <= RING.len() - PAGE;
        if fits {
            let [first, second] = spans(self.lines.end, line.len());
            self.store(first.start, &line[..first.len()]);
            self.store(second.start, &line[first.len()..]);
            self.lines.end += line.len() as u64;
            self.account(owner, line.len());
        }
        fits
    }

    fn account(&mut self, owner: Owner, length: usize) {
        self.lengths.push_back((owner, length as u32));
        self.shares.add(owner, length);
    }

    /// The oldest whole lines that fit in `limit` bytes.
    pub fn oldest(&self, limit: usize) -> Vec<u8> {
        let spans = spans(self.lines.start, self.bytes().min(limit));
        let mut text = spans.map(|span| &self.bytes[span]).concat();
        text.truncate(memchr::memrchr(b'\n', &text).map_or(text.len(), |last| last + 1));
        text
    }

    /// Removes the oldest lines, commits, and gives unused memory back to the kernel.
    pub fn remove_oldest(&mut self, count: usize) {
        let page_of = |position: u64| position - position % PAGE as u64;
        let hole_start = page_of(self.lines.start);
        for (owner, length) in self.lengths.drain(..count.min(self.lengths.len())) {
            self.lines.start += u64::from(length);
            self.shares.remove(owner, length as usize);
        }
        self.commit();
        for span in spans(hole_start, (page_of(self.lines.start) - hole_start) as usize) {
            self.punch_hole(span);
        }
        let needed = self.is_used.iter().rposition(|&is_used| is_used).map_or(0, |last| last + 1);
        if (self.is_used.len() - needed) * BLOCK > PAGE {
            self.is_used.truncate(needed);
            self.punch_hole(block_offset(needed)..block_offset(BLOCKS));
        }
    }

    fn punch_hole(&mut self, span: Range<usize>) {
        if !span.is_empty() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            _ = fallocate(&self.file, punch, span.start as u64, span.len() as u64);
        }
    }

    /// `None` if there is no room.
    pub fn add_note(&mut self, note: &[u8]) -> Option<NoteId> {
        let bytes = [&u16::try_from(note.len()).ok()?.to_le_bytes(), note].concat();
        let count = bytes.len().div_ceil(BLOCK);
        let gap = self.is_used.windows(count).position(|blocks| !blocks.contains(&true));
        let first = Some(gap.unwrap_or(self.is_used.len())).filter(|at| at + count <= BLOCKS)?;
        self.store(block_offset(first), &bytes);
        self.is_used.resize(self.is_used.len().max(first + count), false);
        self.is_used[first..first + count].fill(true);
        self.note_starts[first / 8] |= 1 << (first % 8);
        Some(NoteId(first..first + count))
    }

    /// Commit before the next [`Self::add_note`], which may overwrite it.
    pub fn remove_note(&mut self, NoteId(blocks): NoteId) {
        self.note_starts[blocks.start / 8] &= !(1 << (blocks.start % 8));
        self.is_used[blocks].fill(false);
    }
}

fn block_offset(block: usize) -> usize {
    RING.end + block * BLOCK
}

/// Where in the file `length` bytes at `position` in the ring lie: up to its end, and from its start.
fn spans(position: u64, length: usize) -> [Range<usize>; 2] {
    let offset = RING.start + (position % RING.len() as u64) as usize;
    let before_end = length.min(RING.end - offset);
    [offset..offset + before_end, RING.start..RING.start + length - before_end]
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn line(number: usize) -> Vec<u8> {
        format!("{number:7000}\n").into_bytes()
    }

    fn after_a_crash(backlog: &Backlog) -> (Backlog, Vec<Vec<u8>>) {
        let (next, notes) = Backlog::open(backlog.file.try_clone().unwrap()).unwrap();
        (next, notes.into_iter().map(|(_, note)| note).collect())
    }

    #[test]
    fn the_next_daemon_finds_all_of_a_change_or_none_of_it() {
        let mut backlog = Backlog::create().unwrap();
        let first = backlog.add_note(&[1; 600]).unwrap();
        backlog.commit();
        assert!(backlog.push(owner(None, None), true, b"line\n"));
        backlog.add_note(b"second").unwrap();
        backlog.remove_note(first);
        backlog.lost = 3;
        let (next, notes) = after_a_crash(&backlog);
        assert_eq!((next.bytes(), next.lost, notes), (0, 0, vec![vec![1; 600]]));

        backlog.commit();
        let (mut next, notes) = after_a_crash(&backlog);
        assert_eq!((next.lost, notes), (3, vec![b"second".to_vec()]));
        assert_eq!(next.oldest(100), b"line\n");
        next.add_note(&[2; 2000]).unwrap();
        next.commit();
        assert_eq!(after_a_crash(&next).1, [b"second".to_vec(), vec![2; 2000]]);
    }

    #[test]
    fn lines_keep_their_order_around_the_ring_and_leave_no_memory_behind() {
        let mut backlog = Backlog::create().unwrap();
        let notes = Vec::from_iter(std::iter::from_fn(|| backlog.add_note(&[0; 30_000])));
        notes.into_iter().for_each(|note| backlog.remove_note(note));
        for number in 0..3000 {
            assert!(backlog.push(owner(None, None), true, &line(number)));
            if number >= 3 {
                assert_eq!(backlog.oldest(10_000), line(number - 3));
                backlog.remove_oldest(1);
            }
        }
        assert!(backlog.file.metadata().unwrap().blocks() * 512 <= 3 * PAGE as u64);
    }

    #[test]
    fn a_flood_leaves_room_for_other_users_and_many_leave_the_reserve() {
        let mut backlog = Backlog::create().unwrap();
        let mut fill = |uid, may_use_reserve| {
            (0..).take_while(|&n| backlog.push(Uid(uid).into(), may_use_reserve, &line(n))).count()
        };
        assert!(fill(1, false) > 500 && fill(2, false) > 100);
        (3..1000).for_each(|uid| _ = fill(uid, false));
        assert!(fill(1000, false) == 0 && fill(65534, true) > 100);
    }

    #[test]
    fn refused_pods_leave_room_for_a_granted_pod_with_their_uid() {
        let mut backlog = Backlog::create().unwrap();
        let mut fill = |pod, is_granted| {
            let owner = Owner::from(Uid::NOBODY).within(pod);
            (0..).take_while(|&n| backlog.push(owner, is_granted, &line(n))).count()
        };
        (1..1000).for_each(|pod| _ = fill(pod, false));
        assert!(fill(1000, false) == 0 && fill(0, true) > 50);
    }
}
