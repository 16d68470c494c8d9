//! What the operating system says of this machine. Linux is asked; elsewhere the answers are defaults.

use std::fs::read_to_string;

/// A large desktop's: overestimating the cache only makes a benchmark rotate through more weights.
const DEFAULT_CACHE_BYTES: u64 = 64 << 20;

pub fn processor_name() -> String {
    field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned())
}

/// Zero if unknown.
pub fn memory_bytes() -> u64 {
    field("/proc/meminfo", "MemTotal").and_then(|size| kibibytes(&size)).unwrap_or(0)
}

/// Within a container's limit, and counting the files that are cached. Zero if unknown.
pub fn free_bytes() -> u64 {
    let limit = read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|bytes| bytes.trim().parse().ok());
    field("/proc/meminfo", "MemAvailable").and_then(|size| kibibytes(&size)).unwrap_or(0).min(limit.unwrap_or(u64::MAX))
}

/// The largest cache that the first core uses.
pub fn cache_bytes() -> u64 {
    let size = |index| read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size")).ok();
    (0..).map_while(size).filter_map(|size| kibibytes(&size)).max().unwrap_or(DEFAULT_CACHE_BYTES)
}

/// The value of the first `name: value` line in a file.
fn field(path: &str, name: &str) -> Option<String> {
    let text = read_to_string(path).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

/// The bytes in "512K" or "512 kB".
fn kibibytes(text: &str) -> Option<u64> {
    text.trim_end_matches(|c: char| !c.is_ascii_digit()).parse().ok().map(|count: u64| count << 10)
}
