//! From a kernel to machine code, through NVRTC and a cache on disk. This needs no GPU.

use super::Error;
use cudarc::nvrtc::{result, sys};
use kukri_kernels::{Architecture, Kernel};
use std::ffi::{CStr, CString};
use std::hash::{Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// Contraction is off so that a sum's bits do not depend on what the compiler chooses to fuse.
const OPTIONS: [&str; 2] = ["--fmad=false", "--ptxas-options=-v"];
/// A folder in the cache, whose files each hold the name of an entry.
const NOTES: &str = "notes";

/// A kernel's machine code, and the assembler's report on it.
pub struct Compiled {
    /// What the driver loads.
    pub cubin: Vec<u8>,
    /// The assembler's report.
    pub log: String,
}

impl Compiled {
    /// What in the report makes the kernel slower than it was designed to be.
    pub fn flaw(&self) -> Option<&str> {
        let spills = |line: &str| line.contains("bytes spill") && !line.contains(" 0 bytes stack frame");
        // The C75 notes say that wgmmas were serialized, or that a register trade was ignored.
        self.log.lines().find(|line| spills(line) || line.contains("(C75"))
    }

    /// For each thread, if the report says.
    pub fn registers(&self) -> Option<u32> {
        self.log.split_once("Used ")?.1.split_once(" registers")?.0.parse().ok()
    }

    /// A cache file is a checksum of the rest, the report, a zero byte and the machine code.
    fn read(path: &Path) -> Option<Compiled> {
        let file = std::fs::read(path).ok()?;
        let (_, body) = file.split_first_chunk().filter(|(checksum, body)| blake3::hash(body) == **checksum)?;
        let log = CStr::from_bytes_until_nul(body).ok()?.to_str().ok()?;
        Some(Compiled { cubin: body[log.len() + 1..].to_vec(), log: log.to_owned() })
    }

    fn write(&self, path: &Path) -> std::io::Result<()> {
        let body = [self.log.as_bytes(), &[0], &self.cubin].concat();
        write_atomically(path, &[blake3::hash(&body).as_bytes(), &body[..]].concat())
    }
}

pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().ok_or(std::io::ErrorKind::NotFound)?;
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

/// NVRTC's major and minor version.
pub fn nvrtc_version() -> Result<(i32, i32), Error> {
    static VERSION: OnceLock<Option<(i32, i32)>> = OnceLock::new();
    let version = VERSION.get_or_init(|| {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: NVRTC is called only once it is known to load, and writes two integers.
        let found = unsafe { sys::is_culib_present() && sys::nvrtcVersion(&mut major, &mut minor).result().is_ok() };
        found.then_some((major, minor))
    });
    version.ok_or(Error::NoNvrtc)
}

/// `KUKRI_CACHE`, or `kukri` in the user's cache folder.
pub fn cache_folder() -> Option<PathBuf> {
    std::env::var_os("KUKRI_CACHE").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("kukri")))
}

/// [`compile_for`] Hopper.
pub fn compile(kernel: &Kernel, cache: Option<&Path>) -> Result<Compiled, Error> {
    compile_for(Architecture::HOPPER, kernel, cache)
}

/// Compiles a kernel, unless `cache` has it. A damaged or unwritable cache costs only time.
pub fn compile_for(architecture: Architecture, kernel: &Kernel, cache: Option<&Path>) -> Result<Compiled, Error> {
    let (version, shape, target) = (nvrtc_version()?, kernel.shape(), format!("-arch={architecture}"));
    let options = [&[target.as_str()], &OPTIONS[..]].concat();
    let name_for = |identity: &str| {
        format!(
            "{}-{:.32}",
            shape.name,
            blake3::hash(format!("{version:?} {options:?} {identity}").as_bytes()).to_hex()
        )
    };
    // Emitting a source takes tenths of a second, so each build of Kukri notes which entry a kernel led to.
    let note = cache.zip(buildid::build_id());
    let note =
        note.map(|(folder, build)| folder.join(NOTES).join(name_for(&format!("{build:?} {:?}", identity(kernel)))));
    let noted = || Compiled::read(&cache?.join(std::fs::read_to_string(note.as_ref()?).ok()?));
    if let Some(compiled) = noted() {
        return Ok(compiled);
    }

    let source = kernel.cuda_source(architecture);
    let name = name_for(&source);
    // Without its note, an entry is still found by its source.
    let _ = note.map(|note| write_atomically(&note, name.as_bytes()));
    let entry = cache.map(|folder| (folder, folder.join(name)));
    if let Some(compiled) = entry.as_ref().and_then(|(_, path)| Compiled::read(path)) {
        return Ok(compiled);
    }

    tracing::debug!(target: "kukri", "compiling {kernel:?}");
    let compiled = run_nvrtc(source, &options).map_err(|cause| Error::Compile { kernel: shape.name, cause })?;
    if let Some(flaw) = compiled.flaw() {
        tracing::debug!(target: "kukri", "{kernel:?} is slower than it could be: {flaw}");
    }
    if let Some((folder, path)) = &entry
        && let Err(cause) = compiled.write(path)
    {
        tracing::warn!(target: "kukri", "cannot write the kernel cache in {} ({cause}): set KUKRI_CACHE", folder.display());
    }
    Ok(compiled)
}

/// Every field of a kernel, as the bytes that it gives a hasher.
fn identity(kernel: &Kernel) -> Vec<u8> {
    struct Bytes(Vec<u8>);

    impl Hasher for Bytes {
        fn write(&mut self, bytes: &[u8]) {
            self.0.extend(bytes);
        }

        fn finish(&self) -> u64 {
            unreachable!("only the bytes are used")
        }
    }

    let mut bytes = Bytes(Vec::new());
    kernel.hash(&mut bytes);
    bytes.0
}

/// The error is the first complaint in the log.
fn run_nvrtc(source: String, options: &[&str]) -> Result<Compiled, String> {
    let source = CString::new(source).expect("source text holds no zero byte");
    let program = result::create_program(&source, None).map_err(|cause| format!("{cause:?}"))?;
    // SAFETY: the program and its source live until the last line, and the buffer has the size that NVRTC asks for.
    unsafe {
        let status = result::compile_program(program, options);
        let log =
            result::get_program_log(program).map(|log| CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned());
        let log = log.unwrap_or_default();
        let cubin = status.and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        });
        let _ = result::destroy_program(program);
        match cubin {
            Ok(cubin) => Ok(Compiled { cubin, log }),
            Err(cause) => {
                Err(log.lines().find(|line| line.contains("error")).map_or(format!("{cause:?}"), str::to_owned))
            }
        }
    }
}
