//! The flags of `kukri bench ops`.

use super::op::Op;
use crate::bench::{flags::extent, pace::Pace};
use kukri::{DType, DeviceId};

#[derive(clap::Args)]
pub struct Args {
    /// Operations [default: all that suit --n]
    #[arg(long = "op", value_name = "OP", value_delimiter = ',', ignore_case = true)]
    pub ops: Vec<Op>,
    /// Rows: tokens
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "1")]
    pub m: Vec<usize>,
    /// Values in a row
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "4096")]
    pub n: Vec<usize>,
    /// Types of the values: bf16, f16, f32
    #[arg(long, value_delimiter = ',', default_value = "f32")]
    pub dtype: Vec<DType>,
    /// The heads that RoPE cuts a row into
    #[arg(long, value_parser = extent(), default_value = "128")]
    pub head_size: usize,
    /// The values that top-k keeps, and the experts that route and mix use, at most
    #[arg(long, value_parser = extent(), default_value = "8")]
    pub top: usize,
    /// cpu, cuda[:INDEX], metal or vulkan[:INDEX] [default: the first GPU, or else the CPU]
    #[arg(long)]
    pub device: Option<DeviceId>,
    #[command(flatten)]
    pub pace: Pace,
}
