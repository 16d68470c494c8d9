//! Whatever state the kernel cache is in, it costs only time.

use kukri::cuda::{compile, kernels::Kernel};
use libtest_mimic::{Failed, Trial};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const KERNEL: Kernel = Kernel::ReadCeiling;

pub fn trials() -> [Trial; 6] {
    [
        Trial::test("cache::intact", intact),
        Trial::test("cache::damaged", || repaired(|file| *file.last_mut().unwrap() ^= 1)),
        Trial::test("cache::truncated", || repaired(|file| file.truncate(file.len() / 2))),
        Trial::test("cache::emptied", || repaired(Vec::clear)),
        Trial::test("cache::damaged_note", damaged_note),
        Trial::test("cache::unwritable", unwritable),
    ]
}

fn assert_same_code(cache: &Path) -> Result<(), Failed> {
    assert!(compile(&KERNEL, Some(cache))?.cubin == compile(&KERNEL, None)?.cubin, "the machine code differs");
    Ok(())
}

/// Fills an empty cache, and returns its one entry.
fn fill(cache: &Path) -> Result<PathBuf, Failed> {
    assert_same_code(cache)?;
    only_file(cache)
}

fn only_file(folder: &Path) -> Result<PathBuf, Failed> {
    let mut entries = fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?;
    entries.retain(|entry| entry.path().is_file());
    assert_eq!(entries.len(), 1, "{entries:?}");
    Ok(entries[0].path())
}

fn intact() -> Result<(), Failed> {
    let cache = tempfile::tempdir()?;
    let entry = fill(cache.path())?;
    fs::File::options().write(true).open(&entry)?.set_modified(SystemTime::UNIX_EPOCH)?;
    assert_same_code(cache.path())?;
    assert_eq!(entry.metadata()?.modified()?, SystemTime::UNIX_EPOCH, "the kernel was compiled again");
    Ok(())
}

fn repaired(damage: fn(&mut Vec<u8>)) -> Result<(), Failed> {
    let cache = tempfile::tempdir()?;
    let entry = fill(cache.path())?;
    let mut damaged = fs::read(&entry)?;
    damage(&mut damaged);
    fs::write(&entry, &damaged)?;
    assert_same_code(cache.path())?;
    assert!(fs::read(&entry)? != damaged, "the entry was left damaged");
    Ok(())
}

/// A note leads from a kernel to its entry, for one build.
fn damaged_note() -> Result<(), Failed> {
    let cache = tempfile::tempdir()?;
    let (entry, note) = (fill(cache.path())?, only_file(&cache.path().join("notes"))?);
    fs::write(&note, "nowhere")?;
    assert_same_code(cache.path())?;
    assert_eq!(cache.path().join(fs::read_to_string(note)?), entry);
    Ok(())
}

/// A folder under a file, since permissions do not stop root.
fn unwritable() -> Result<(), Failed> {
    assert_same_code(&tempfile::NamedTempFile::new()?.path().join("cache"))
}
