//! Any bytes as a GGUF or safetensors file.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().expect("there is a temporary folder");
    std::fs::write(&file, bytes).expect("it has room");
    kukri_fuzz::read_everything(file.path());
});
