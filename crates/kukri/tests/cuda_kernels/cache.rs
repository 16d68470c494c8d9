//! Whatever state the kernel cache is in, it costs only time.

use kukri::cuda::{compile, kernels::Kernel};
use libtest_mimic::{Failed, Trial};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant, SystemTime};

const KERNEL: Kernel = Kernel::ReadCeiling;
/// Gives a child the cache to fill.
const ROLE: &str = "KUKRI_TEST_CACHE";

pub fn trials() -> [Trial; 7] {
    [
        Trial::test("cache::intact", intact),
        Trial::test("cache::damaged", || repaired(|file| *file.last_mut().unwrap() ^= 1)),
        Trial::test("cache::truncated", || repaired(|file| file.truncate(file.len() / 2))),
        Trial::test("cache::emptied", || repaired(Vec::clear)),
        Trial::test("cache::damaged_note", damaged_note),
        Trial::test("cache::unwritable", unwritable),
        Trial::test("cache::shared_with_processes_that_are_killed", shared),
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

/// If this process is a child, it rewrites the cache's entry until it is killed, and checks all that it reads.
pub fn act_as_child() {
    let Some(cache) = std::env::var_os(ROLE).map(PathBuf::from) else { return };
    let expected = compile(&KERNEL, None).unwrap().cubin;
    loop {
        assert!(compile(&KERNEL, Some(&cache)).unwrap().cubin == expected);
        let entries = files(&cache).filter(|path| !is_unfinished(path));
        entries.for_each(|entry| drop(fs::remove_file(entry)));
    }
}

fn files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file())
}

fn is_unfinished(path: &Path) -> bool {
    path.file_name().unwrap().to_string_lossy().starts_with(".tmp")
}

/// The children die at the first sight of a file that is being written, or else after a while.
fn shared() -> Result<(), Failed> {
    let cache = tempfile::tempdir()?;
    let spawn = |_| Command::new(std::env::current_exe()?).env(ROLE, cache.path()).spawn();
    let (children, start) = ((0..3).map(spawn).collect::<Result<Vec<Child>, _>>()?, Instant::now());
    std::thread::sleep(Duration::from_secs(1));
    while !files(cache.path()).any(|path| is_unfinished(&path)) && start.elapsed() < Duration::from_secs(5) {}
    let stop = |mut child: Child| (child.try_wait().unwrap(), child.kill(), child.wait()).0;
    assert_eq!(Vec::from_iter(children.into_iter().map(stop)), [None; 3], "a child has failed");
    assert_same_code(cache.path())
}
