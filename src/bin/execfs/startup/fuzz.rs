//! For any library, loader or `ld.so.cache`, what is read from it is bounded.

use super::cpu_level::CpuLevel;
use super::{dynamic, ld_so};
use crate::exec::format::{Format, identify};
use crate::fuzz;
use crate::model::RawName;

#[test]
fn dynamic_section() {
    // A program with one library, one required version, one defined version and two CPU levels.
    let mut seed = std::fs::read("/bin/sh").unwrap()[..64].to_vec();
    seed[32..40].copy_from_slice(&64u64.to_ne_bytes());
    seed[56..58].copy_from_slice(&3u16.to_ne_bytes());
    let load = [1 | 6 << 32, 0, 0, 0, 420, 420, 8];
    let segments = [load, [2, 232, 232, 0, 80, 80, 8], [0x6474_e553, 368, 368, 0, 32, 32, 8]];
    let section = [5, 400, 1, 0, 29, 2, 0x6fff_fffe, 312, 0x6fff_fffc, 344];
    let versions = [1 | 1 << 16, 16, 0, 2, 1, 20 << 32, 0];
    let note = [4 | 16 << 32, 5 | 0x55_4e47 << 32, 0xc000_8002 | 4 << 32, 3];
    let words = segments.as_flattened().iter().chain(&section).chain(&versions).chain(&note);
    seed.extend(words.flat_map(|word: &u64| word.to_ne_bytes()));
    seed.extend(b"a\0V\0\xff Go buildinf:\nbuild\tGOAMD64=v3\n");

    fn read(file: &[u8]) -> Option<(dynamic::Dynamic, [Option<CpuLevel>; 2])> {
        let Ok(Format::Elf(program)) = identify(file) else { return None };
        let levels = [CpuLevel::in_note(&program, file), CpuLevel::of_go(&program, file)];
        Some((dynamic::parse(&program, file)?, levels))
    }
    let (dynamic, levels) = read(&seed).unwrap();
    assert_eq!(dynamic.required_versions, [(RawName::new("a"), vec![RawName::new("V")])]);
    assert_eq!(levels, [Some(CpuLevel(2)), Some(CpuLevel(3))]);
    fuzz::run(&[seed], |input| {
        let Some((dynamic, _)) = read(input) else { return };
        let required = dynamic.required_versions.iter().flat_map(|(_, versions)| versions);
        let names = dynamic.needed.iter().chain(&dynamic.defined_versions).chain(required);
        assert!(names.clone().count() <= 2048);
        assert!(names.map(RawName::as_bytes).all(|name| name.len() < 256 && !name.contains(&0)));
    });
}

#[test]
fn loader_and_cache() {
    let mut cache = b"glibc-ld.so.cache1.1".to_vec();
    let words: [u32; 13] = [1, 0, 0, 0, 0, 0, 0, 0x303, 75, 72, 0, 0, 0];
    cache.extend(words.iter().flat_map(|word| word.to_ne_bytes()).chain(*b"/l/a\0"));
    assert!(ld_so::cached_paths(&cache, &RawName::new("a")).eq([RawName::new("/l/a")]));
    let seeds = [&cache[..], b"\0/etc/ld.so.cache\0/lib/\0/usr/lib/\0", b"%s/etc/ld-musl-a.path\0"];
    fuzz::run(&seeds, |input| {
        assert!(ld_so::cached_paths(input, &RawName::new("a")).count() <= input.len() / 24);
        if let Some(ld_so::LoaderKind::Glibc { cache, default_directories, .. }) =
            ld_so::LoaderKind::identify(input)
        {
            assert!(
                default_directories.iter().chain([&cache]).all(|path| path.as_path().has_root())
            );
        }
    });
}
