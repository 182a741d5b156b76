//! The ACLs that the owner of a file can set.

use super::*;
use crate::fuzz;
use crate::model::acl::{MAX_ENTRIES, Principal};
use crate::model::{Acl, Credentials, FileKind, Gid, InodePerms, Mode, Perms, Uid};

fn driver(acl: Option<Acl>, mode: Mode) -> InodePerms {
    InodePerms { kind: FileKind::Regular, mode, owner: Uid(0), group: Gid(0), links: 1, acl }
}

#[test]
fn acl_bytes() {
    let named = [
        (Principal::User(Uid(1)), Perms::READ),
        (Principal::User(Uid(2)), Perms::from_bits(7)),
        (Principal::Group(Gid(3)), Perms::EXECUTE),
    ];
    let base = Acl::base(Mode::new(0o750));
    let full = Acl { mask: Some(Perms::READ), named: named.into(), ..base.clone() };
    fuzz::run(&[base.encode(), full.encode()], |input| {
        let Some(acl) = Acl::decode(input) else { return };
        assert!(acl.encode().len() <= input.len());
        assert_eq!(Acl::decode(&acl.encode()).as_ref(), Some(&acl));

        let mode = Mode::new(acl.owner.bits() << 6 | acl.other.bits());
        let disk = driver(Some(acl.clone()), mode.with_group(acl.mask.unwrap_or(acl.group)));
        let (users, paths) = (vec![Uid(1)], vec![Pattern::new("*").unwrap()]);
        let grant = Grant::execute("g".into(), users, paths);
        let policy = Policy::new(vec![grant]);
        for (uid, gid) in [(1, 0), (1, 3), (1, 4), (2, 0), (4, 3)] {
            let caller = Credentials::plain(Uid(uid), Gid(gid));
            let location = Location::new("driver".into(), Vec::new());
            let view = policy.view(&KnownViewer::new(&caller, None), &location, disk.clone());
            let is_granted = uid == 1 && disk.mode.has_execute_bit();
            let granted = if is_granted { Perms::READ_EXECUTE } else { Perms::NONE };
            let [had, has] = [&disk, &view.shown].map(|inode| verdict::allowed(inode, &caller));
            assert!(has == had | granted || acl.entry_count() >= MAX_ENTRIES, "{view:?}");
            assert!(is_granted || view.shown == disk, "{caller:?} in {view:?}");
        }
    });
}
