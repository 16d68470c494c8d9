#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: &Args, _output: crate::table::Output) -> anyhow::Result<()> {
    todo!()
}
