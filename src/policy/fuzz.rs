//! The policy file, and the ACLs that the owner of a file can set.

use std::path::Path;

use super::config::{self, Accounts, Flags};
use super::*;
use crate::fuzz::{self, assert_fit_to_show};
use crate::model::{Acl, Mode};

struct OnlyNobody;

impl Accounts for OnlyNobody {
    fn user(&mut self, name: &str) -> Option<Uid> {
        (name == "nobody").then_some(Uid::NOBODY)
    }

    fn group(&mut self, name: &str) -> Option<Gid> {
        (name == "nogroup").then_some(Gid(65534))
    }
}

fn driver(acl: Option<Acl>, mode: Mode) -> Protection {
    Protection { kind: FileKind::Regular, mode, owner: Uid(0), group: Gid(0), links: 1, acl }
}

#[test]
fn policy_file() {
    let seeds = [
        "version = 1\nname = \"a\"\nsource = \"/a\"\nmountpoint = \"/b/\"\nlog = \"/c\"\n",
        "\u{feff}allow = \"nobody\"\r\nno-passthrough = true\r\ncontext = \"a:b:c:s0:c1,c2\"\r\n",
        "[[grant]]\nname = \"a\\u00e9\"\nusers = [0x10, \"5\"]\npaths = [\"./a~b/*\", \"[!a]?/\"]\n",
        "grant = [{ groups = \"nogroup\", paths = '*/.*', access = \"read\" }]\nallow = [1]\n",
    ];
    fuzz::run(&seeds, |input| {
        let file = Path::new("file");
        let read = |bytes: &[u8], source: Option<&str>| {
            let (config, source) = (Some(file.into()), source.map(Into::into));
            let flags = Flags { config, source, ..Flags::default() };
            config::parse(file, bytes, &mut OnlyNobody)?.complete(&flags, &mut OnlyNobody)
        };
        match read(input, Some("/source")) {
            Err(error) => {
                assert!(error.is_usage && error.message.starts_with("file:"), "{error:?}");
                assert_fit_to_show(&error.message, 2048);
                assert_fit_to_show(&error.next_step.unwrap(), 256);
            }
            Ok(config) => {
                assert_eq!(read(config.to_toml().as_bytes(), None).unwrap(), config);
                let json = serde_json::to_string(&config).unwrap();
                assert_eq!(serde_json::from_str::<config::Config>(&json).unwrap(), config);
                let secret = driver(None, Mode::new(0o600));
                let view = Policy::new(config.grants).view(Path::new("a~b/b"), secret);
                assert!(Perms::READ.contains(view.shown.mode.group()));
            }
        }
    });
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
        let grant =
            Grant { name: "g".into(), users, groups: vec![], paths, access: Access::Execute };
        let view = Policy::new(vec![grant]).view(Path::new("driver"), disk);
        for (uid, gid) in [(2, 0), (2, 3), (4, 0), (4, 3), (4, 4)] {
            let bystander = Credentials::plain(Uid(uid), Gid(gid));
            for want in (1..8).map(Perms::from_bits) {
                let may = |inode| verdict::check(inode, &bystander, want).allowed;
                assert_eq!(may(&view.shown), may(&view.disk), "{bystander:?} in {view:?}");
            }
        }
    });
}
