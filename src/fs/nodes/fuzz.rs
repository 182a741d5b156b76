//! Whatever a state log holds, a new daemon refuses it, or gets tables that it can save again.

use super::*;
use crate::fs::handles::{HandleId, Handles, OpenInfo};
use crate::fuzz;
use crate::model::{Device, Gid, Uid};

fn replay(bytes: &[u8]) -> io::Result<NodeTable> {
    let mut table = NodeTable::default();
    state_log::decode(bytes).try_for_each(|record| record.map(|record| table.replay(record)))?;
    Ok(table)
}

fn encode(records: impl IntoIterator<Item = impl serde::Serialize>) -> Vec<u8> {
    records.into_iter().flat_map(|record| postcard::to_stdvec(&record).unwrap()).collect()
}

#[test]
fn node_journal() {
    let (mut table, mut parent) = (NodeTable::default(), NodeId::SOURCE_ROOT);
    for (number, birth) in [(10, 0), (11, 0), (10, 1)] {
        let inode =
            Inode { device: Device { major: 8, minor: 1 }, number, birth, is_directory: true };
        parent = table.add(inode, Name::new(parent, "a"), true);
        table.get_mut(parent).unwrap().lookups = 1;
    }
    fuzz::run(&[encode(table.records())], |input| {
        let Ok(table) = replay(input) else { return };
        let state_log = encode(table.records());
        let replayed = replay(&state_log).unwrap();
        assert_eq!(encode(replayed.records()), state_log);
        for id in table.ids() {
            // Each of these ends, even if the parents form a circle.
            assert_eq!(replayed.location(id).path, table.location(id).path);
            assert_eq!(replayed.subtree(id), table.subtree(id));
        }
    });
}

#[test]
fn handle_journal() {
    let info = OpenInfo { node: NodeId(10), flags: libc::O_RDWR, uid: Uid(1), gid: Gid(2) };
    let open = Some((info, Some(7u32)));
    let elsewhere = Some((OpenInfo { node: NodeId(11), ..info }, None));
    let usual = encode([(2u64, open), (4, open), (2, None)]);
    let one_id_for_two_nodes = encode([(2u64, open), (2, elsewhere)]);
    fuzz::run(&[usual, one_id_for_two_nodes], |input| {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("handles");
        std::fs::write(&path, input).unwrap();
        let resume =
            || Handles::open(&path, true).map(|handles| (handles, path.metadata().unwrap().len()));
        let Ok((_, length)) = resume() else { return };
        let (handles, again) = resume().unwrap();
        assert_eq!(again, length);
        (0..16).for_each(|id| _ = handles.remove(HandleId(id)));
    });
}
