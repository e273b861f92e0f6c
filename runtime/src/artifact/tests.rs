use std::fs;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::fixtures;

fn artifact() -> Artifact {
    Artifact { definition: r#"{"name":"café"}"#.to_owned(), executable: fixtures::executable() }
}

fn parse(source: &[u8]) -> Result<Artifact> {
    Reader { path: Path::new("model.dsc"), source }.artifact()
}

#[test]
fn racing_writers_leave_one_whole_file_with_normal_permissions() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("model.dsc");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                artifact().save(&path).unwrap();
                assert_eq!(Artifact::load(&path).unwrap(), artifact());
            });
        }
    });
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    assert_eq!(fs::read(&path).unwrap(), artifact().to_bytes());
    let ordinary = File::create(dir.path().join("ordinary")).unwrap();
    assert_eq!(path.metadata().unwrap().permissions(), ordinary.metadata().unwrap().permissions());
}

#[test]
fn bad_paths_are_errors() {
    let dir = tempfile::tempdir().unwrap();
    for path in [dir.path(), &dir.path().join("absent/model.dsc")] {
        assert!(matches!(artifact().save(path), Err(Error::Unwritable { .. })));
        assert!(matches!(Artifact::load(path), Err(Error::Unreadable { .. })));
    }
}

#[test]
fn every_truncation_is_called_one() {
    let bytes = artifact().to_bytes();
    for length in 0..bytes.len() {
        assert_eq!(parse(&bytes[..length]).unwrap_err().to_string(), "model.dsc is truncated");
    }
}

#[test]
fn a_change_to_any_byte_is_an_error() {
    let mut random = ChaCha8Rng::seed_from_u64(3);
    let sound = artifact().to_bytes();
    for position in (0..sound.len()).flat_map(|position| [position; 4]) {
        let mut bytes = sound.clone();
        bytes[position] ^= random.random_range(1..=u8::MAX);
        assert!(parse(&bytes).unwrap_err().to_string().starts_with("model.dsc "));
    }
}

#[test]
fn foreign_overlong_and_inconsistent_files_are_told_apart() {
    assert!(matches!(parse(b"[model]\nsource = 'x'\n"), Err(Error::NotAnArtifact { .. })));
    assert!(matches!(parse(&[artifact().to_bytes(), vec![0]].concat()), Err(Error::Damaged { .. })));
    let mut inconsistent = artifact();
    inconsistent.executable.plans[0].launches[0][0].kernel = 1;
    let message = parse(&inconsistent.to_bytes()).unwrap_err().to_string();
    assert_eq!(message, "model.dsc is damaged: in plan 0, kernel 1 is named, and there are 1");
}

#[test]
fn the_definition_outlives_the_version_and_the_body() {
    let mut bytes = artifact().to_bytes();
    bytes[MAGIC.len()] = 200;
    bytes.truncate(bytes.len() - 20);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    assert!(matches!(Artifact::load(file.path()), Err(Error::OtherVersion { found: 200, .. })));
    assert_eq!(Artifact::load_definition(file.path()).unwrap(), artifact().definition);
}
