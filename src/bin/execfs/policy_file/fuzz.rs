//! Any bytes are refused with a line and a next step, or read back the same once written out.

use std::path::Path;

use super::to_toml;
use crate::config::accounts::Accounts;
use crate::config::{Config, Flags, parse};
use crate::fuzz::{self, assert_fit_to_show};
use crate::model::{FileKind, Gid, InodePerms, Mode, Perms, Uid};
use crate::policy::Policy;

struct OnlyNobody;

impl Accounts for OnlyNobody {
    fn user(&mut self, name: &str) -> Option<Uid> {
        (name == "nobody").then_some(Uid::NOBODY)
    }

    fn group(&mut self, name: &str) -> Option<Gid> {
        (name == "nogroup").then_some(Gid(65534))
    }
}

#[test]
fn policy_file() {
    let seeds = [
        "version = 1\nname = \"a\"\nsource = \"/a\"\nmountpoint = \"/b/\"\nlog = \"/c\"\n",
        "\u{feff}allow = \"nobody\"\r\nno-passthrough = true\r\nread-only = true\r\ncontext = \"a:b:c:s0:c1,c2\"\r\n",
        "[[grant]]\nname = \"a\\u00e9\"\nusers = [0x10, \"5\"]\npaths = [\"./a~b/*\", \"[!a]?/\"]\n",
        "grant = [{ groups = \"nogroup\", paths = '*/.*', access = \"read\" }]\nallow = [1]\n",
        "[[grant]]\nusers = 1\npaths = '*'\npods = ['a/b-*']\nunits = 'c@[0-9].service'\n",
    ];
    fuzz::run(&seeds, |input| {
        let file = Path::new("file");
        let read = |bytes: &[u8], source: Option<&str>| {
            let config = Some(file.into());
            let source = source.map(Into::into);
            let flags = Flags { config, source, ..Flags::default() };
            parse(file, bytes, &mut OnlyNobody)?.complete(&flags, &mut OnlyNobody)
        };
        match read(input, Some("/source")) {
            Err(error) => {
                assert!(error.is_usage && error.message.starts_with("file:"), "{error:?}");
                assert_fit_to_show(&error.message, 2048);
                assert_fit_to_show(&error.next_step.unwrap(), 256);
            }
            Ok(config) => {
                assert_eq!(read(to_toml(&config).as_bytes(), None).unwrap(), config);
                let json = serde_json::to_string(&config).unwrap();
                assert_eq!(serde_json::from_str::<Config>(&json).unwrap(), config);
                let secret = InodePerms {
                    kind: FileKind::Regular,
                    mode: Mode::new(0o600),
                    owner: Uid(0),
                    group: Gid(0),
                    links: 1,
                    acl: None,
                };
                let policy = Policy::new(config.grants);
                let mut covering = policy.covering(Path::new("a~b/b"), &secret);
                assert!(covering.all(|(_, perms)| perms == Perms::READ));
            }
        }
    });
}
